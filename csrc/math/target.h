// The headers under math/ are templates over a lane type V: a SIMD vector or one GPU thread's
// scalar. V has arithmetic and comparisons with itself and with scalars, and its target declares,
// before it includes them:
//
//   Scalar<V>               float or double
//   select(mask, a, b), any(mask)
//   at_most(v, limit)       the minimum; limit where v is NaN
//   log2_1p(z)              log2(1 + z) for z >= 0, accurate relative to the result
//   exp2_product(a, b)      2^(a b) for a b in [-kExponentRange, 0]
//   residual_in_float64(y, level, slope, x, origin)
//                           y - level - slope (x - origin) for floats, rounded once
//   erfc_in_float64(v)      the complementary error function, for doubles
//   quotient(a, b)          optional: a cheaper a / b for b >= 1
//
// Each target compiles them into a namespace of its own, so that the linker can never hand one
// instruction set another's copy of a function.
#pragma once

#ifndef KSTGP_TARGET
#error "KSTGP_TARGET must name the namespace of this instruction set or device"
#endif

#ifdef __CUDACC__
#define KSTGP_INLINE __device__ __forceinline__
#define KSTGP_UNROLL
#define KSTGP_GPU_ROLLED _Pragma("unroll 1")
// An array stays in a GPU's registers only if every loop over it unrolls.
#define KSTGP_GPU_UNROLL _Pragma("unroll")
#else
#define KSTGP_INLINE inline __attribute__((always_inline))
#define KSTGP_UNROLL _Pragma("GCC unroll 8")
#define KSTGP_GPU_ROLLED
#define KSTGP_GPU_UNROLL
#endif

namespace kstgp::KSTGP_TARGET {

template <class V>
KSTGP_INLINE V quotient(V a, V b) {
  return a / b;
}

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float kEpsilon = 0x1p-23f;
  static constexpr float kExponentRange = 125;
  static constexpr float kSmallestSpread = 1e-30f;
  static constexpr float kSeriesBelow = 1.0f / 16;
};

template <>
struct Limits<double> {
  static constexpr double kEpsilon = 0x1p-52;
  static constexpr double kExponentRange = 1021;
  static constexpr double kSmallestSpread = 1e-280;
  static constexpr double kSeriesBelow = 1.0 / 1024;
};

}  // namespace kstgp::KSTGP_TARGET
