// From the values at eight nodes to the cubic of the cell in their middle, and the adjoint.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kCoefficients = 4;

// weight[p][k] is what node k of a cell's eight adds to the cubic's coefficient of t^p. The cubic
// is the Lagrange polynomial through the nodes less its Chebyshev terms above the third, which
// has a twentieth of the error of a cubic through four nodes.
struct Stencil {
  float weight[kCoefficients][kTaps];
};

constexpr Stencil make_stencil() {
  double chebyshev[kTaps][kTaps] = {{1}, {0, 2}};  // T_m(2 t), by powers of t
  for (int m = 2; m < kTaps; ++m) {
    for (int p = 0; p <= m; ++p) {
      chebyshev[m][p] = (p ? 4 * chebyshev[m - 1][p - 1] : 0) - chebyshev[m - 2][p];
    }
  }
  Stencil stencil{};
  for (int node = 0; node < kTaps; ++node) {
    double powers[kTaps] = {1};
    for (int other = 0; other < kTaps; ++other) {
      if (other == node) continue;
      const double root = other - (kTaps - 1) / 2.0;
      for (int p = kTaps - 1; p >= 0; --p) {
        powers[p] = ((p ? powers[p - 1] : 0) - root * powers[p]) / (node - other);
      }
    }
    for (int m = kTaps - 1; m >= kCoefficients; --m) {
      const double share = powers[m] / chebyshev[m][m];
      for (int p = 0; p <= m; ++p) powers[p] -= share * chebyshev[m][p];
    }
    for (int p = 0; p < kCoefficients; ++p) stencil.weight[p][node] = float(powers[p]);
  }
  return stencil;
}

constexpr Stencil kStencil = make_stencil();

#define KSTGP_EACH_POWER(p) KSTGP_UNROLL for (int p = 0; p < kCoefficients; ++p)

// One cell's cubic in t, the position from -1/2 to 1/2, for one vector of outputs. The backward
// also keeps a cell's moments, the sums of g t^p, in this form.
struct Cubic {
  Floats coefficient[kCoefficients];

  // Even powers weigh mirrored nodes alike and odd powers oppositely, which halves the products.
  static KSTGP_INLINE Cubic through(const Floats* nodes) {
    Cubic cubic;
    KSTGP_UNROLL for (int k = 0; k < kTaps / 2; ++k) {
      const Floats mirrored[2] = {nodes[k] + nodes[kTaps - 1 - k], nodes[k] - nodes[kTaps - 1 - k]};
      KSTGP_EACH_POWER(p) {
        const Floats term = mirrored[p % 2] * kStencil.weight[p][k];
        cubic.coefficient[p] = k ? cubic.coefficient[p] + term : term;
      }
    }
    return cubic;
  }

  // The adjoint of `through`.
  KSTGP_INLINE void spread_onto(Floats* nodes) const {
    const Floats* m = coefficient;
    KSTGP_UNROLL for (int k = 0; k < kTaps / 2; ++k) {
      const Floats even = m[0] * kStencil.weight[0][k] + m[2] * kStencil.weight[2][k];
      const Floats odd = m[1] * kStencil.weight[1][k] + m[3] * kStencil.weight[3][k];
      nodes[k] += even + odd;
      nodes[kTaps - 1 - k] += even - odd;
    }
  }

  KSTGP_INLINE Floats at(Floats t) const {
    const Floats* c = coefficient;
    return ((c[3] * t + c[2]) * t + c[1]) * t + c[0];
  }
};

}  // namespace kstgp::KSTGP_TARGET
