// Moves six control points for each lane between memory, [lanes, 6], and six vectors.
#pragma once

#include <utility>

#include "simd.h"

namespace kstgp::KSTGP_TARGET {

// Lane l of the result is element Source::of(l) of a and b in a row.
template <class Source, int... Lane>
KSTGP_INLINE Vec<float> shuffle(Vec<float> a, Vec<float> b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  a.part[0] = __builtin_shufflevector(a.part[0], b.part[0], Source::of(Lane)...);
#else
  a.part[0] = __builtin_shuffle(a.part[0], b.part[0], Native<float>::Signed{Source::of(Lane)...});
#endif
  return a;
}

template <class Source>
KSTGP_INLINE Vec<float> shuffle(Vec<float> a, Vec<float> b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes<float>>{});
}

// Where lane l of vector J comes from, when Ways vectors are split up or woven together.
template <int Ways, int J, bool Weave>
struct Woven {
  static constexpr int kWidth = kLanes<float>;
  static constexpr int of(int lane) {
    const int place = J * kWidth + lane;
    return Weave ? place % Ways * kWidth + place / Ways : lane * Ways + J;
  }
};

// A shuffle of three vectors takes its lanes from the first two, and then those from the third.
template <class Source, bool FromThird>
struct OfThree {
  static constexpr int kWidth = kLanes<float>;
  static constexpr int of(int lane) {
    const int source = Source::of(lane);
    if (FromThird) return source < 2 * kWidth ? lane : source - kWidth;
    return source < 2 * kWidth ? source : lane;
  }
};

template <int J, bool Weave>
KSTGP_INLINE Vec<float> shuffle3(Vec<float> a, Vec<float> b, Vec<float> c) {
  using Source = Woven<3, J, Weave>;
  return shuffle<OfThree<Source, true>>(shuffle<OfThree<Source, false>>(a, b), c);
}

// Splits the even points from the odd ones, and then each of those three ways.
KSTGP_INLINE void deinterleave6(const float* source, Vec<float>* points) {
  using V = Vec<float>;
  V halves[2][3];
  KSTGP_UNROLL for (int k = 0; k < 3; ++k) {
    const V a = V::load(source + 2 * k * V::kSize), b = V::load(source + (2 * k + 1) * V::kSize);
    halves[0][k] = shuffle<Woven<2, 0, false>>(a, b);
    halves[1][k] = shuffle<Woven<2, 1, false>>(a, b);
  }
  KSTGP_UNROLL for (int odd = 0; odd < 2; ++odd) {
    const V* half = halves[odd];
    points[odd] = shuffle3<0, false>(half[0], half[1], half[2]);
    points[2 + odd] = shuffle3<1, false>(half[0], half[1], half[2]);
    points[4 + odd] = shuffle3<2, false>(half[0], half[1], half[2]);
  }
}

// The inverse of deinterleave6.
KSTGP_INLINE void interleave6(const Vec<float>* points, float* target) {
  using V = Vec<float>;
  V halves[2][3];
  KSTGP_UNROLL for (int odd = 0; odd < 2; ++odd) {
    halves[odd][0] = shuffle3<0, true>(points[odd], points[2 + odd], points[4 + odd]);
    halves[odd][1] = shuffle3<1, true>(points[odd], points[2 + odd], points[4 + odd]);
    halves[odd][2] = shuffle3<2, true>(points[odd], points[2 + odd], points[4 + odd]);
  }
  KSTGP_UNROLL for (int k = 0; k < 3; ++k) {
    shuffle<Woven<2, 0, true>>(halves[0][k], halves[1][k]).store(target + 2 * k * V::kSize);
    shuffle<Woven<2, 1, true>>(halves[0][k], halves[1][k]).store(target + (2 * k + 1) * V::kSize);
  }
}

}  // namespace kstgp::KSTGP_TARGET
