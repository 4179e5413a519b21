// The exact loops for the Cauchy kernel, k = a / q with q = a + d^2 and a = 2 lengthscale^2. They
// hold a group of control points in registers, and in the forward three points share one division.
#pragma once

#include "curve.h"

namespace kstgp::KSTGP_TARGET {

// A curve in units of about its lengthscale, where products of several q neither overflow nor
// vanish. The unit is a power of two, so the change of units rounds nothing.
template <class T>
struct CauchyScale {
  using V = Vec<T>;
  // Rows farther out than this count as lying here, where a bump has under 1e-12 of its height.
  static constexpr T kReach = sizeof(T) == 4 ? 1.5e6 : 1e40;
  // x's own unit serves as well while rows and points are at most kModerateX in size, and the
  // lengthscale is within a factor of kModerateLengthscale of 1.
  static constexpr T kModerateX = 1e4, kModerateLengthscale = 64;

  V per_unit, a, lowest, highest;
  // This is false for points or weights so large that the products would overflow after all.
  bool fits;
  // This says that the unit is 1 and no row is out of reach, which saves a tenth of a loop's time.
  bool is_moderate;

  // No row is larger in magnitude than `largest_row`.
  KSTGP_INLINE CauchyScale(const Curve<T>& curve, V largest_row) {
    V largest_centre(0), largest_weight(0);
    for (int j = 0; j < curve.points; ++j) {
      largest_centre = at_least(magnitude(curve.centre[j]), largest_centre);
      largest_weight = at_least(magnitude(curve.weight[j]), largest_weight);
    }
    per_unit = inverse_power_of_two(curve.lengthscale);
    const V excess = at_least(largest_centre * per_unit * (10 / kReach), largest_weight * T(1e-11));
    fits = !any(V(1) < excess) && !any(per_unit < T(1e-30));
    is_moderate = !any(V(kModerateX) < at_least(largest_row, largest_centre)) &&
                  !any(V(kModerateLengthscale) < at_least(per_unit, curve.lengthscale));
    if (is_moderate) per_unit = T(1);
    const V width = curve.lengthscale * per_unit, origin = curve.centre[0] * per_unit;
    a = T(2) * width * width;
    lowest = origin - kReach, highest = origin + kReach;
  }

  // In this order of the operands a NaN comes through.
  template <bool Moderate>
  KSTGP_INLINE V scaled(V x) const {
    return Moderate ? x : at_least(lowest, at_most(highest, x * per_unit));
  }
};

// N of a curve's points from `first` on. Those beyond its last have no weight.
template <class T, int N>
struct CauchyGroup {
  Vec<T> centre[N], weight[N];

  KSTGP_INLINE CauchyGroup(const Curve<T>& curve, const CauchyScale<T>& scale, int first,
                           Vec<T> weight_factor) {
    KSTGP_UNROLL for (int j = 0; j < N; ++j) {
      const bool exists = first + j < curve.points;
      centre[j] = curve.centre[exists ? first + j : first] * scale.per_unit;
      weight[j] = exists ? curve.weight[first + j] * weight_factor : Vec<T>(0);
    }
  }
};

// Calls visit(first, Count<N>, Count<Moderate>) for groups that cover the points. Only the usual
// groups have a loop for moderate sizes, since the other loop is right for those too.
template <bool IsUsual, class T, class Visit>
KSTGP_INLINE void for_cauchy_groups(int points, const CauchyScale<T>& scale, Visit visit) {
  constexpr bool kHasModerate = IsUsual && sizeof(T) == 4;
  int first = 0;
  if (kHasModerate && points > 2 && scale.is_moderate) {
    visit(0, Count<6>{}, Count<kHasModerate>{}), first = 6;
  }
  for (; first + 2 < points; first += 6) visit(first, Count<6>{}, Count<false>{});
  if (first < points) visit(first, Count<2>{}, Count<false>{});
}

// y[r] = sum over a group of weight[j] a / q_j, and the line if it is the first group. Three points
// make one fraction.
template <int N, bool Moderate, class T>
KSTGP_LOOP void cauchy_group_values(const Curve<T>& curve, const CauchyScale<T>& shared, int first,
                                    Lines<T> x, Output<T> y, int count) {
  using V = Vec<T>;
  constexpr int kShare = N % 3 ? 2 : 3;
  const CauchyScale<T> scale = shared;
  const CauchyGroup<T, N> group(curve, scale, first, scale.a);
  const V level = first ? V(0) : curve.level, slope = first ? V(0) : curve.slope;
  const V origin = Moderate ? group.centre[0] : curve.centre[0];
  for (int r = 0; r < count; ++r) {
    x.prefetch_next_column(r), y.target.prefetch_next_column(r);
    const V at = x.load(r), scaled = scale.template scaled<Moderate>(at);
    V sum = level + slope * (at - origin);
    KSTGP_UNROLL for (int j = 0; j < N; j += kShare) {
      V numerator = group.weight[j], denominator = scale.a + square(scaled - group.centre[j]);
      KSTGP_UNROLL for (int other = j + 1; other < j + kShare; ++other) {
        const V q = scale.a + square(scaled - group.centre[other]);
        numerator = numerator * q + group.weight[other] * denominator;
        denominator *= q;
      }
      sum += numerator / denominator;
    }
    y.target.store(r, y.base.load(r) + sum);
  }
}

template <class T>
KSTGP_INLINE void cauchy_values(const Curve<T>& curve, const CauchyScale<T>& scale, Lines<T> x,
                                Output<T> y, int count) {
  for_cauchy_groups<true>(curve.points, scale, [&](int first, auto size, auto moderate) {
    cauchy_group_values<size.kCount, moderate.kCount>(curve, scale, first, x, y, count);
    y.base = y.target;
  });
}

// A group's part of the gradient over a block of rows. With p_j = g d_j / q_j^2 and
// steepness_j = 2 a weight[j] per_unit, the sums over the rows are
//   weight[j]~ = a sum g / q_j     centre[j]~ = steepness_j sum p_j
//   lengthscale~ = sum steepness_j p_j d_j / (lengthscale per_unit)
// and a row's gradient is g slope - sum_j steepness_j p_j.
template <int N, bool Moderate, RowResult Result, bool KernelGrads, class T>
KSTGP_LOOP void cauchy_group_gradient(const Curve<T>& curve, const CauchyScale<T>& shared,
                                      int first, Lines<T> x, Lines<T> incoming, Output<T> out,
                                      int count, Fields<T>& sums) {
  using V = Vec<T>;
  constexpr bool kWeighted = Result == RowResult::kGradient;
  const CauchyScale<T> scale = shared;
  const CauchyGroup<T, N> group(curve, scale, first, T(2) * scale.a * scale.per_unit);
  const V slope = first ? V(0) : curve.slope, origin = Moderate ? group.centre[0] : curve.centre[0];
  V by_level(0), by_slope(0), by_lengthscale(0), by_weight[N], by_centre[N];
  KSTGP_UNROLL for (int j = 0; j < N; ++j) by_weight[j] = by_centre[j] = V(0);
  // The divisions of a row begin one iteration early, since the rest has to wait for them.
  V bump[N], reach[N];
  const auto divide = [&](V scaled, int j) __attribute__((always_inline)) {
    const V d = scaled - group.centre[j], q = scale.a + square(d);
    bump[j] = j % 2 ? reciprocal_without_divider(q) : T(1) / q;
    reach[j] = bump[j] * d;
  };
  KSTGP_UNROLL for (int j = 0; j < N; ++j) divide(scale.template scaled<Moderate>(x.load(0)), j);
  for (int r = 0; r < count; ++r) {
    x.prefetch_next_column(r), incoming.prefetch_next_column(r), out.target.prefetch_next_column(r);
    const V g = incoming.load(r),
            next = scale.template scaled<Moderate>(x.load(smaller(r + 1, count - 1)));
    by_level += g;
    by_slope += g * (x.load(r) - origin);
    V row = out.base.load(r) + (kWeighted ? g * slope : slope);
    KSTGP_UNROLL for (int j = 0; j < N; ++j) {
      // The barriers keep sums off the multiply-add units, which are the bottleneck.
      const V weighted = kWeighted ? unfused(g * bump[j]) : g * bump[j];
      const V pull = kWeighted ? unfused(weighted * reach[j]) : bump[j] * reach[j];
      by_weight[j] += weighted;
      by_centre[j] += kWeighted ? pull : g * pull;
      row -= group.weight[j] * pull;
      if (KernelGrads) by_lengthscale += group.weight[j] * g * square(reach[j]);
      divide(next, j);
    }
    out.target.store(r, row);
  }
  if (!first) sums.level = by_level, sums.slope = by_slope, sums.lengthscale = sums.alpha = V(0);
  if (KernelGrads) sums.lengthscale += by_lengthscale / (curve.lengthscale * scale.per_unit);
  KSTGP_UNROLL for (int j = 0; j < N; ++j) {
    if (first + j >= curve.points) break;
    // An infinite row was moved within reach, and only by_slope tells of it.
    sums.weight[first + j] = by_weight[j] * scale.a + T(0) * by_slope;
    sums.centre[first + j] = by_centre[j] * group.weight[j];
  }
}

template <RowResult Result, bool KernelGrads, class T>
KSTGP_INLINE void cauchy_gradient(const Curve<T>& curve, const CauchyScale<T>& scale, Lines<T> x,
                                  Lines<T> g, Output<T> out, int count, Fields<T>& sums) {
  for_cauchy_groups<!KernelGrads>(curve.points, scale, [&](int first, auto size, auto moderate) {
    cauchy_group_gradient<size.kCount, moderate.kCount, Result, KernelGrads>(curve, scale, first, x,
                                                                             g, out, count, sums);
    out.base = out.target;
  });
}

}  // namespace kstgp::KSTGP_TARGET
