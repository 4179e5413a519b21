// The variable in which a grid's cells widen away from the control points, where curves are smooth.
#pragma once

#include "../loops.h"

namespace kstgp::KSTGP_TARGET {

using Floats = Vec<float>;
constexpr int kFloatLanes = kLanes<float>;

// With y = (x - middle) / reach, the variable is u = y / sqrt(1 + y^2) + kTail asinh(y). Even cells
// in u are nearly even among the points. Farther out they grow faster than the distance to the
// kernel's poles, and in the end each is a fixed share of its distance, which suits the line.
struct Widening {
  static constexpr float kTail = 0.25f;
  // Cells of this width in u interpolate the line to 2e-6.
  static constexpr float kWidestCell = 0.047f;
  static constexpr float kFarthest = 1e6f;  // No grid covers a larger y.

  float middle, reach;  // A reach of 0 stands for even cells in x.
  float edge;           // The outermost control points have this y.

  explicit operator bool() const { return reach > 0; }

  // This is NaN for an x that is too far out, or not finite.
  KSTGP_INLINE Floats variable(Floats x) const {
    const Floats y = (x - middle) * (1 / reach), size = magnitude(y);
    const Floats u = select(size <= kFarthest, of_size(size), __builtin_nanf(""));
    return select(y < 0.0f, -u, u);
  }

  // The inverse of `variable`. Newton's method starts below the root of a concave function, and so
  // climbs straight to it.
  Floats position(Floats u) const {
    const Floats wanted = magnitude(u), excess = at_least(wanted - 1.0f, 0.0f);
    const Floats shrunk = exp2_product(excess, Floats(-1.442695f / kTail));
    Floats y = at_least(wanted * (1 / (1 + kTail)), 0.5f * (1.0f / shrunk - shrunk));
    for (int step = 0; step < 5; ++step) y += (wanted - of_size(y)) / rate(y);
    return middle + reach * select(u < 0.0f, -y, y);
  }

  // The width in u of cells that are nowhere wider than `spacing` among the control points.
  float cell_width(float spacing) const {
    return smaller(spacing / reach * rate(Floats(edge)).lanes()[0], kWidestCell);
  }

 private:
  static KSTGP_INLINE Floats of_size(Floats y) {
    const Floats root = square_root(1.0f + y * y);
    return y / root + (kTail * 0.69314718f) * log2_1p(y + y * y / (1.0f + root));
  }

  // du / dy
  static KSTGP_INLINE Floats rate(Floats y) {
    const Floats base = 1.0f + y * y;
    return (1.0f / base + kTail) / square_root(base);
  }
};

}  // namespace kstgp::KSTGP_TARGET
