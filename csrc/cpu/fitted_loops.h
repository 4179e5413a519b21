// The exact loops for the rational quadratic kernel. They take one control point at a time, and
// split its logarithm from its exponential, which halves the dependency chains.
#pragma once

#include "curve.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kInterleave = 4;  // So many dependency chains are in flight.

// Calls visit(first, Count<K>) over [0, count), Most vectors at a time where it can.
template <int Most = kInterleave, class Visit>
KSTGP_INLINE void for_packs(int count, Visit visit) {
  int first = 0;
  for (; first + Most <= count; first += Most) visit(first, Count<Most>{});
  for (; first < count; ++first) visit(first, Count<1>{});
}

#define KSTGP_LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#define KSTGP_PACK_LAMBDA(first, parts) KSTGP_LAMBDA(int first, auto parts)

// log[r] = log2(1 + z) between x[r] and a centre.
template <class Policy, class T>
void log_bases(const Policy& kernel, Vec<T> centre, const Vec<T>* x, Vec<T>* log, int count) {
  const Policy local = kernel;
  for_packs(
      count, KSTGP_PACK_LAMBDA(r, parts) {
        using P = Vec<T, parts.kCount>;
        repeat<parts.kCount>(local).log_base(P::load(x + r) - P::repeat(centre)).store(log + r);
      });
}

// k[r] = kernel(d[r]). Both arrays have room for whole packs, and d is defined throughout.
template <class T>
KSTGP_LOOP void kernel_values(const Kernel<Vec<T>>& kernel, const Vec<T>* d, Vec<T>* k, int count) {
  using P = Vec<T, kInterleave>;
  with_fitted_policy(kernel, [&](const auto& policy) {
    const auto local = repeat<kInterleave>(policy);
    for (int r = 0; r < count; r += kInterleave) local.log_base(P::load(d + r)).store(k + r);
    for (int r = 0; r < count; r += kInterleave) local.from_log(P::load(k + r)).store(k + r);
  });
}

// y[r] = level + slope (x[r] - centre[0]) + sum_j weight[j] k(x[r] - centre[j])
template <class Policy, class T>
KSTGP_LOOP void fitted_values(const Policy kernel, const Curve<T>& curve, Lines<T> rows,
                              Output<T> y, int count) {
  Vec<T> x[kBlock], log[kBlock], sums[kBlock];
  for (int r = 0; r < count; ++r) {
    rows.prefetch_next_column(r);
    x[r] = rows.load(r);
    sums[r] = curve.line(x[r]);
  }
  for (int j = 0; j < curve.points; ++j) {
    log_bases(kernel, curve.centre[j], x, log, count);
    const Vec<T> weight = curve.weight[j];
    for_packs(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          using P = Vec<T, parts.kCount>;
          const P k = repeat<parts.kCount>(kernel).from_log(P::load(log + r));
          (P::load(sums + r) + P::repeat(weight) * k).store(sums + r);
        });
  }
  for (int r = 0; r < count; ++r) y.target.store(r, y.base.load(r) + sums[r]);
}

// Starts a block's gradient with the line's terms, and each row's slope with the line's.
template <class T>
KSTGP_INLINE void line_gradient(const Curve<T>& curve, const Vec<T>* x, const Vec<T>* g,
                                Vec<T>* slopes, int count, Fields<T>& sums) {
  Vec<T> level(0), slope(0);
  for (int r = 0; r < count; ++r) {
    level += g[r];
    slope += g[r] * (x[r] - curve.centre[0]);
    slopes[r] = curve.slope;
  }
  sums.level = level, sums.slope = slope;
  sums.lengthscale = sums.alpha = Vec<T>(0);
}

// Sets `sums` to the gradient of the curve's fields over a block of rows, but for the line's
// origin. docs/architecture.md has the formulas.
template <bool KernelGrads, class Policy, class T>
KSTGP_LOOP void fitted_gradient(const Policy kernel, const Curve<T>& curve, Lines<T> rows,
                                Lines<T> incoming, RowResult result, Output<T> out, int count,
                                Fields<T>& sums) {
  using V = Vec<T>;
  V x[kBlock], g[kBlock], log[kBlock], slopes[kBlock];
  for (int r = 0; r < count; ++r) {
    rows.prefetch_next_column(r), incoming.prefetch_next_column(r);
    x[r] = rows.load(r), g[r] = incoming.load(r);
  }
  line_gradient(curve, x, g, slopes, count, sums);
  const V inverse_square = T(1) / (curve.lengthscale * curve.lengthscale);
  for (int j = 0; j < curve.points; ++j) {
    const V centre = curve.centre[j], steepness = curve.weight[j] * inverse_square;
    log_bases(kernel, centre, x, log, count);
    V by_weight(0), by_centre(0), by_lengthscale(0), by_alpha(0);
    for_packs(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          using P = Vec<T, parts.kCount>;
          const auto local = repeat<parts.kCount>(kernel);
          const P d = P::load(x + r) - P::repeat(centre), k = local.from_log(P::load(log + r));
          const P pull = local.pull(d, k), weighted = P::load(g + r), pulled = pull * k;
          (P::load(slopes + r) - P::repeat(steepness) * pulled).store(slopes + r);
          by_weight += dot_parts(weighted, k);
          by_centre += dot_parts(weighted, pulled);
          if constexpr (KernelGrads) {
            by_lengthscale += dot_parts(weighted, pulled * d);
            by_alpha += dot_parts(weighted, k * local.gap(d, pull, P::load(log + r)));
          }
        });
    sums.centre[j] = by_centre * steepness;
    sums.weight[j] = by_weight;
    if constexpr (KernelGrads) {
      sums.lengthscale += by_lengthscale * steepness / curve.lengthscale;
      sums.alpha -= by_alpha * curve.weight[j];
    }
  }
  for (int r = 0; r < count; ++r) {
    const V factor = result == RowResult::kGradient ? g[r] : V(1);
    out.target.store(r, out.base.load(r) + factor * slopes[r]);
  }
}

}  // namespace kstgp::KSTGP_TARGET
