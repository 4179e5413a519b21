// log2 and exp2 on vectors. The coefficients are Chebyshev fits (mpmath.chebyfit).
// tests/backends/cpu holds the kernel built from them to the errors stated here.
#pragma once

#include "simd.h"

namespace kstgp::KSTGP_TARGET {

template <class T>
struct Format;

template <>
struct Format<float> {
  static constexpr int kMantissaBits = 23;
  static constexpr float kBias = 127;
  static constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  static constexpr std::uint32_t kExponentMask = 0x7f800000;
  static constexpr std::uint32_t kRootTwoToTwo = 0x40000000 - 0x3fb504f3;
  static constexpr float kLog[] = {2.8853900817779268f, 0.9617969590715302f, 0.5769161211888456f,
                                   0.42674995834640456f};
  static constexpr float kExp[] = {1.0f,
                                   0.6931471880262288f,
                                   0.24022650760568126f,
                                   0.05550357114219078f,
                                   0.009618082557277852f,
                                   0.0013390863364671234f,
                                   0.0001545316294512069f};
};

template <>
struct Format<double> {
  static constexpr int kMantissaBits = 52;
  static constexpr double kBias = 1023;
  static constexpr double kRounder = 0x1.8p52;
  static constexpr std::uint64_t kExponentMask = 0x7ff0000000000000;
  static constexpr std::uint64_t kRootTwoToTwo = 0x4000000000000000 - 0x3ff6a09e667f3bcd;
  static constexpr double kLog[] = {2.8853900817779268,  0.961796693925976,  0.5770780163541346,
                                    0.41219858389847885, 0.3205987379521345, 0.2623236444673447,
                                    0.22118982877237345, 0.21087275307216716};
  static constexpr double kExp[] = {1.0,
                                    0.6931471805599453,
                                    0.24022650695910097,
                                    0.0555041086648216,
                                    0.009618129107606888,
                                    0.0013333558146416936,
                                    0.0001540353044173605,
                                    1.525273382983612e-05,
                                    1.321544258792169e-06,
                                    1.0178062445845774e-07,
                                    7.072585949269223e-09,
                                    4.4549605981865186e-10};
};

template <class T, int K, int N>
KSTGP_INLINE Vec<T, K> polynomial(Vec<T, K> x, const T (&coefficients)[N]) {
  Vec<T, K> sum(coefficients[N - 1]);
  _Pragma("GCC unroll 16") for (int i = N - 2; i >= 0; --i) sum = sum * x + coefficients[i];
  return sum;
}

template <int K>
KSTGP_INLINE Vec<float, K> residual_in_float64(Vec<float, K> y, Vec<float, K> level,
                                               Vec<float, K> slope, Vec<float, K> x,
                                               Vec<float, K> origin) {
  typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
#define KSTGP_WIDE(v) __builtin_convertvector(v.part[k], Wide)
  KSTGP_EACH_PART(k) {
    const Wide residual = KSTGP_WIDE(y) - KSTGP_WIDE(level) -
                          KSTGP_WIDE(slope) * (KSTGP_WIDE(x) - KSTGP_WIDE(origin));
    y.part[k] = __builtin_convertvector(residual, Native<float>::Real);
  }
#undef KSTGP_WIDE
  return y;
}

KSTGP_INLINE Vec<double> erfc_in_float64(Vec<double> v) {
  for (int lane = 0; lane < kLanes<double>; ++lane)
    v.part[0][lane] = __builtin_erfc(v.part[0][lane]);
  return v;
}

// The inverse of the largest power of two that is at most v, for a positive v.
template <class T>
KSTGP_INLINE Vec<T> inverse_power_of_two(Vec<T> v) {
  using Bits = typename Native<T>::Bits;
  constexpr auto kMask = Format<T>::kExponentMask;
  constexpr auto kTwiceBias = kMask - (decltype(kMask){1} << Format<T>::kMantissaBits);
  v.part[0] = typename Native<T>::Real(kTwiceBias - (Bits(v.part[0]) & kMask));
  return v;
}

// For z >= 0, within 3 ulp; NaN once 1 + z overflows. With p the power of two nearest to 1 + z,
// it is log2(p) + 2 atanh(s) / ln 2 at s = (1 + z - p) / (1 + z + p). The numerator never
// rounds 1 + z, which keeps small z (large alpha) accurate.
template <class T, int K>
KSTGP_INLINE Vec<T, K> log2_1p(Vec<T, K> z) {
  using F = Format<T>;
  using N = Native<T>;
  using Real = typename N::Real;
  using Bits = typename N::Bits;
  const Vec<T, K> base = z + T(1);
  Vec<T, K> power, exponent;
  KSTGP_EACH_PART(k) {
    const Bits bits = (Bits(base.part[k]) + F::kRootTwoToTwo) & F::kExponentMask;
    power.part[k] = Real(bits);
    if constexpr (sizeof(T) == 4) {
      const auto unbiased = typename N::Signed(bits >> F::kMantissaBits) - int(F::kBias);
      exponent.part[k] = __builtin_convertvector(unbiased, Real);
    } else {  // Only AVX-512 and NEON convert 64-bit integers.
      const Bits rounder = Bits(F::kRounder - Real{});
      exponent.part[k] = Real((bits >> F::kMantissaBits) | rounder) - (F::kRounder + F::kBias);
    }
  }
  const Vec<T, K> s = (z + (T(1) - power)) / (base + power);
  return s * polynomial(s * s, F::kLog) + exponent;
}

// 2^(a b) for a b in [-kExponentRange, 0], within 1 ulp where multiply-adds are fused.
template <class T, int K>
KSTGP_INLINE Vec<T, K> exp2_product(Vec<T, K> a, Vec<T, K> b) {
  using F = Format<T>;
  using Real = typename Native<T>::Real;
  using Bits = typename Native<T>::Bits;
  const Vec<T, K> rounded = a * b + F::kRounder;
  Vec<T, K> result = polynomial(a * b - (rounded - F::kRounder), F::kExp);
  KSTGP_EACH_PART(k) {
    result.part[k] = Real(Bits(result.part[k]) + (Bits(rounded.part[k]) << F::kMantissaBits));
  }
  return result;
}

}  // namespace kstgp::KSTGP_TARGET
