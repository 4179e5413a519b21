// One input's grid, and the scale that decides which neurons it can serve.
#pragma once

#include "../exact.h"
#include "widening.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kMaxCells = 1024;
constexpr int kPadeRun = 8;  // pade.h computes nodes in runs of this length.

// The square of the shortest distance over which a curve changes: the lengthscale, or the distance
// to the kernel's complex poles (small alpha), or the decay length of its tails (large alpha; they
// underflow before they get shorter than the floor). No sum appears, so no fused multiply-add can
// make two call sites disagree about a neuron.
KSTGP_INLINE Floats squared_scale(Floats lengthscale, Floats alpha) {
  const Floats tails = at_least(12.5f / alpha, Floats(1.0f / 32));
  return lengthscale * lengthscale * at_most(at_most(alpha, tails), Floats(1));
}

struct Grid {
  Widening widening;  // It gives the variable in which the cells are even, which is otherwise x.
  float low, high;    // It serves the rows in this range of that variable.
  float finest;       // The neurons that it serves have at least this squared scale.
  float spacing;      // Cell c spans [first_cell + c, first_cell + c + 1] * spacing.
  int first_cell;
  int cells;  // Without any, the whole input stays exact.
  Index outliers, sharp_neurons;
  double cost;

  int nodes() const { return cells + kTaps - 1; }
  int room() const { return ceil_div(nodes(), kPadeRun) * kPadeRun; }

  // Gives the x of room() nodes, and of more up to a whole vector.
  void place_nodes(float* positions) const {
    for (int first = 0; first < room(); first += kFloatLanes) {
      Floats even;
      for (int lane = 0; lane < kFloatLanes; ++lane) {
        even.lanes()[lane] = float(first_cell + first + lane - (kTaps / 2 - 1)) * spacing;
      }
      (widening ? widening.position(even) : even).store(positions + first);
    }
  }

  static constexpr bool kPassesAll = false;

  // As a filter of exact.h: zero in the lanes of sharp neurons.
  KSTGP_INLINE Floats operator()(const Curve<float>& curve, Floats lanes) const {
    return select(Floats(finest) <= squared_scale(curve.lengthscale, curve.alpha), lanes, 0.0f);
  }
};

// `target` needs room for whole vectors.
inline void squared_scales(const EvaluateArgs& args, Index input, Range outputs, float* target) {
  for_pieces(outputs, kFloatLanes, [&](Range vector) {
    const float* fields = fields_of<float>(args, args.curves, input, vector.begin);
    squared_scale(Floats::load(fields + kLengthscale * args.outputs, vector.size(), 1),
                  Floats::load(fields + kAlpha * args.outputs, vector.size(), 1))
        .store(target + (vector.begin - outputs.begin));
  });
}

KSTGP_INLINE float least_lane(Floats v) {
  float least = v.lanes()[0];
  for (int lane = 1; lane < kFloatLanes; ++lane) least = smaller(least, v.lanes()[lane]);
  return least;
}

struct Extent {
  float low, high;
  Index inside;
};

// The range and number of the values in [low, high]. NaN fills them up to whole vectors.
inline Extent extent(const float* values, Index count, float low, float high) {
  const float infinity = __builtin_inff();
  Floats least(infinity), most(-infinity), inside(0);
  for (Index k = 0; k < count; k += kFloatLanes) {
    const Floats value = Floats::load(values + k);
    const auto kept = (Floats(low) <= value) & (value <= high);
    least = at_most(select(kept, value, infinity), least);
    most = at_least(select(kept, value, -infinity), most);
    inside += select(kept, Floats(1), 0.0f);
  }
  return {least_lane(least), -least_lane(-most), Index(sum_lanes(inside))};
}

}  // namespace kstgp::KSTGP_TARGET
