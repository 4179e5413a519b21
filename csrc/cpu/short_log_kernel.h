// The rational quadratic kernel for a small alpha, on AVX-512. It takes the logarithm of 1 + z
// after rounding it, which alpha magnifies, and reads both functions from tables that fit in
// registers. A value is within 5e-7 for alpha up to kLargestShortLogAlpha.
#pragma once

#include "vector_math.h"

#include "../math/kernel.h"

namespace kstgp::KSTGP_TARGET {

#if defined(__AVX512F__)
constexpr bool kHasShortLog = true;
#else
constexpr bool kHasShortLog = false;
#endif
constexpr float kLargestShortLogAlpha = 3;

// It has the members of Kernel that need no gradient of alpha.
template <class V>
struct ShortLogKernel;

#if defined(__AVX512F__)
// For the sixteenths of [1, 2): the inverse of each one's middle, and minus that inverse's log2.
alignas(64) constexpr float kInverseMiddles[16] = {
    0.969697f,  0.9142857f,  0.8648649f,  0.82051283f, 0.7804878f, 0.74418604f,
    0.7111111f, 0.68085104f, 0.6530612f,  0.627451f,   0.6037736f, 0.58181816f,
    0.5614035f, 0.5423729f,  0.52459013f, 0.50793654f};
alignas(64) constexpr float kLogMiddles[16] = {0.044394076f, 0.12928301f, 0.20945333f, 0.2854022f,
                                               0.35755205f,  0.42626476f, 0.49185306f, 0.5545889f,
                                               0.61470985f,  0.67242527f, 0.7279204f,  0.78135973f,
                                               0.83289f,     0.88264304f, 0.93073744f, 0.97727984f};
// These are 2^(k / 32).
alignas(64) constexpr float kPowersOfTwo[32] = {
    1.0f,       1.0218972f, 1.0442737f, 1.0671405f, 1.0905077f, 1.1143868f, 1.1387886f, 1.1637249f,
    1.1892071f, 1.2152474f, 1.2418578f, 1.269051f,  1.2968396f, 1.3252367f, 1.3542556f, 1.38391f,
    1.4142135f, 1.4451808f, 1.4768262f, 1.5091645f, 1.5422108f, 1.5759809f, 1.6104903f, 1.6457555f,
    1.6817929f, 1.7186193f, 1.7562522f, 1.7947091f, 1.8340081f, 1.8741677f, 1.9152066f, 1.9571441f};

template <int K>
struct ShortLogKernel<Vec<float, K>> : Kernel<Vec<float, K>> {
  using V = Vec<float, K>;
  // The masked intrinsics stand in for those that GCC 12 wrongly reports as uninitialised.
  static constexpr __mmask16 kAll = 0xffff;

  // Returns log2(1 + z), which is infinite where z overflowed.
  KSTGP_INLINE V log_base(V d) const {
    const V base = d * this->scale * d + 1.0f;
    V mantissa, inverse, whole, part;
    KSTGP_EACH_PART(k) {
      const __m512i sixteenth =
          _mm512_maskz_srli_epi32(kAll, _mm512_castps_si512(base.part[k]), 19);
      mantissa.part[k] =
          _mm512_maskz_getmant_ps(kAll, base.part[k], _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero);
      whole.part[k] = _mm512_maskz_getexp_ps(kAll, base.part[k]);
      inverse.part[k] =
          _mm512_maskz_permutexvar_ps(kAll, sixteenth, _mm512_load_ps(kInverseMiddles));
      part.part[k] = _mm512_maskz_permutexvar_ps(kAll, sixteenth, _mm512_load_ps(kLogMiddles));
    }
    const V rest = mantissa * inverse - 1.0f;
    return ((rest * 0.48127335f - 0.72162205f) * rest + 1.4426949f) * rest + (whole + part);
  }

  // Returns 2^(-alpha log). For an exponent of -infinity, scalef gives 0 whatever it scales.
  KSTGP_INLINE V from_log(V log) const {
    constexpr float kRounder = 0x1.8p18f;  // Adding it leaves whole 32nds in the low bits.
    const V rounded = this->minus_alpha * log + kRounder, exponent = rounded - kRounder;
    const V rest = this->minus_alpha * log - exponent;
    V power;
    KSTGP_EACH_PART(k) {
      power.part[k] =
          _mm512_permutex2var_ps(_mm512_load_ps(kPowersOfTwo), _mm512_castps_si512(rounded.part[k]),
                                 _mm512_load_ps(kPowersOfTwo + 16));
    }
    power += (power * rest) * (rest * 0.24022868f + 0.6931573f);
    KSTGP_EACH_PART(k)
    power.part[k] = _mm512_maskz_scalef_ps(kAll, power.part[k], exponent.part[k]);
    return power;
  }
};
#endif

// Calls visit(policy) with the quickest policy that is accurate for every lane's alpha.
template <class T, class Visit>
KSTGP_INLINE void with_fitted_policy(const Kernel<Vec<T>>& kernel, Visit visit) {
  if constexpr (kHasShortLog && sizeof(T) == 4) {
    if (!any(kernel.minus_alpha < T(-kLargestShortLogAlpha))) {
      return visit(ShortLogKernel<Vec<T>>{kernel});
    }
  }
  visit(kernel);
}

// The same policy for a pack of K vectors.
template <int K, template <class> class Policy, class T>
KSTGP_INLINE Policy<Vec<T, K>> repeat(const Policy<Vec<T>>& kernel) {
  using P = Vec<T, K>;
  return {Kernel<P>{P::repeat(kernel.scale), P::repeat(kernel.minus_alpha),
                    P::repeat(kernel.log_limit)}};
}

}  // namespace kstgp::KSTGP_TARGET
