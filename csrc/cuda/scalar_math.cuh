// This file makes the GPU a target of math/, where a lane is one thread's float or double.
#pragma once

#include "hardware.cuh"

#define KSTGP_TARGET gpu
#include "../math/target.h"

namespace kstgp::gpu {

template <class V>
using Scalar = V;

template <class T>
KSTGP_INLINE T select(bool mask, T a, T b) {
  return mask ? a : b;
}

KSTGP_INLINE bool any(bool mask) { return mask; }

KSTGP_INLINE float magnitude(float v) { return fabsf(v); }
KSTGP_INLINE double magnitude(double v) { return fabs(v); }

KSTGP_INLINE float at_most(float v, float limit) { return fminf(v, limit); }
KSTGP_INLINE double at_most(double v, double limit) { return fmin(v, limit); }

KSTGP_INLINE float quotient(float a, float b) { return a * hardware::reciprocal(b); }

KSTGP_INLINE float residual_in_float64(double y, double level, double slope, double x,
                                       double origin) {
  return float(y - level - slope * (x - origin));
}

// The kernel multiplies the hardware logarithm's absolute error by alpha k. Above z = 1/4 that
// factor is under 1.7 for every alpha. Below, a Chebyshev fit (mpmath.chebyfit) takes over, within
// 2e-7 of the result. Both always run: the polynomial fills slots that wait for the hardware.
KSTGP_INLINE float log2_1p(float z) {
  const float large = hardware::log2(z + 1.0f);
  const float ratio =
      1.44269476f + z * (-0.72129132f + z * (0.47905994f + z * (-0.33905703f + z * 0.17848319f)));
  return z < 0.25f ? z * ratio : large;
}
KSTGP_INLINE double log2_1p(double z) { return log1p(z) * 1.4426950408889634; }

KSTGP_INLINE double erfc_in_float64(double v) { return erfc(v); }

// These take any exponent, -infinity included.
KSTGP_INLINE float exp2_product(float a, float b) { return hardware::exp2(a * b); }
KSTGP_INLINE double exp2_product(double a, double b) { return exp2(a * b); }

}  // namespace kstgp::gpu

#include "../math/kernel.h"

namespace kstgp::gpu {

// Computes k(d) in software, within about an ulp. It serves wherever large weights of either sign
// multiply the error: in the solve, the tied layer's features and the few curves that need it.
KSTGP_INLINE float precise_value(const Kernel<float>& kernel, float d) {
  const float exponent = fmaxf(kernel.minus_alpha * log1pf(d * kernel.scale * d), -86.0f);
  const float twos = rintf(exponent * 1.44269504f);
  const float rest =
      fmaf(twos, 1.90465430e-9f, fmaf(twos, -0.693147182f, exponent));  // ln 2, split
  float series = 1.0f / 5040;
  series = ((series * rest + 1.0f / 720) * rest + 1.0f / 120) * rest + 1.0f / 24;
  series = (((series * rest + 1.0f / 6) * rest + 0.5f) * rest + 1.0f) * rest + 1.0f;
  return series * __int_as_float((int(twos) + 127) << 23);
}

}  // namespace kstgp::gpu

#include "../math/bases.h"
#include "../math/derivatives.h"
#include "../math/solve.h"
