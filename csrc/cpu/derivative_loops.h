// The exact loops for a curve's derivatives of order 1 and above, with either kernel.
#pragma once

#include "fitted_loops.h"

#include "../math/derivatives.h"

namespace kstgp::KSTGP_TARGET {

// Calls visit(first row, Count<K>, the kernel's derivatives) for packs of rows, at one centre.
template <class Policy, class T, class Visit>
KSTGP_INLINE void for_kernel_derivatives(const Policy& kernel, Vec<T> centre, const Vec<T>* x,
                                         int count, int order, Visit visit) {
  Vec<T> values[kBlock];
  if constexpr (!Policy::kIsCauchy) {
    log_bases(kernel, centre, x, values, count);
    for_packs(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          const auto local = repeat<parts.kCount>(kernel);
          const auto log = Vec<T, parts.kCount>::load(values + r);
          zero_if_underflowed(local, log, local.from_log(log)).store(values + r);
        });
  }
  const auto run = KSTGP_LAMBDA(int own_order) {
    // The recurrence holds four vectors for each row.
    for_packs<kVectorRegisters / 8>(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          using P = Vec<T, parts.kCount>;
          const P scale = P::repeat(kernel.scale), d = P::load(x + r) - P::repeat(centre);
          const P inverse = T(1) / (d * scale * d + T(1));
          if constexpr (Policy::kIsCauchy) {
            visit(r, parts, kernel_derivatives(scale, P(1), d, inverse, inverse, own_order));
          } else {
            const P alpha = P::repeat(-kernel.minus_alpha), k = P::load(values + r);
            visit(r, parts, kernel_derivatives(scale, alpha, d, k, inverse, own_order));
          }
        });
  };
  if constexpr (Policy::kIsCauchy && sizeof(T) == 4) {  // A constant order unrolls the recurrence.
    if (order == 1) return run(1);
    if (order == 2) return run(2);
    if (order == 3) return run(3);
  }
  run(order);
}

// y[r] = factors[r] (the line's derivative + sum_j weight[j] k^(order)(x[r] - centre[j]))
template <class Policy, class T>
KSTGP_LOOP void derivative_values(const Policy kernel, const Curve<T>& curve, Lines<T> rows,
                                  Lines<T> factors, Output<T> y, int count) {
  Vec<T> x[kBlock], sums[kBlock];
  // A broken neuron is marked by a level of NaN, which its derivatives must show too.
  const Vec<T> line = (curve.order == 1 ? curve.slope : Vec<T>(0)) + T(0) * curve.level;
  for (int r = 0; r < count; ++r) {
    rows.prefetch_next_column(r);
    x[r] = rows.load(r), sums[r] = line;
  }
  for (int j = 0; j < curve.points; ++j) {
    const Vec<T> weight = curve.weight[j];
    for_kernel_derivatives(
        kernel, curve.centre[j], x, count, curve.order, KSTGP_LAMBDA(int r, auto parts, auto k) {
          using P = Vec<T, parts.kCount>;
          (P::load(sums + r) + P::repeat(weight) * k.upper).store(sums + r);
        });
  }
  for (int r = 0; r < count; ++r) y.target.store(r, y.base.load(r) + factors.load(r) * sums[r]);
}

// Sets `sums` to the gradient of the curve's fields for derivative_values. A row's result comes
// from the next derivative, and leaves the factors out.
template <class Policy, class T>
KSTGP_LOOP void derivative_gradient(const Policy kernel, const Curve<T>& curve, Lines<T> rows,
                                    Lines<T> factors, Lines<T> incoming, RowResult result,
                                    Output<T> out, int count, Fields<T>& sums) {
  using V = Vec<T>;
  V x[kBlock], g[kBlock], next[kBlock], total(0);
  for (int r = 0; r < count; ++r) {
    rows.prefetch_next_column(r), incoming.prefetch_next_column(r);
    x[r] = rows.load(r), g[r] = incoming.load(r) * factors.load(r), next[r] = V(0);
    total += g[r];
  }
  sums.level = sums.lengthscale = sums.alpha = V(0);
  sums.slope = curve.order == 1 ? total : V(0);
  for (int j = 0; j < curve.points; ++j) {
    const V weight = curve.weight[j];
    V by_weight(0), by_centre(0);
    for_kernel_derivatives(
        kernel, curve.centre[j], x, count, curve.order + 1,
        KSTGP_LAMBDA(int r, auto parts, auto k) {
          using P = Vec<T, parts.kCount>;
          (P::load(next + r) + P::repeat(weight) * k.upper).store(next + r);
          by_weight += dot_parts(P::load(g + r), k.lower);
          by_centre += dot_parts(P::load(g + r), k.upper);
        });
    sums.weight[j] = by_weight, sums.centre[j] = -weight * by_centre;
  }
  for (int r = 0; r < count; ++r) {
    const V factor = result == RowResult::kGradient ? incoming.load(r) : V(1);
    out.target.store(r, out.base.load(r) + factor * next[r]);
  }
}

// Calls visit(r, sums) with the gradient of the curve's fields but the kernel's, for each row on
// its own, and adds to the rows' gradients. The kernel's values are found for all the rows at once,
// since a single row's would wait on one another.
template <int MostPoints, class Policy, class T, class Visit>
KSTGP_INLINE void for_row_gradients(const Policy kernel, const Curve<T>& curve, const Vec<T>* x,
                                    const Vec<T>* g, Vec<T>* grad_x, int count, Visit visit) {
  using V = Vec<T>;
  V values[MostPoints][kBlock + 1], slopes[MostPoints][kBlock + 1];
  for (int j = 0; j < curve.points; ++j) {
    for_kernel_derivatives(
        kernel, curve.centre[j], x, count, 1, KSTGP_LAMBDA(int r, auto, auto k) {
          k.lower.store(values[j] + r), k.upper.store(slopes[j] + r);
        });
  }
  for (int r = 0; r < count; ++r) {
    CurveFields<V, MostPoints> sums;
    sums.level = g[r], sums.slope = g[r] * (x[r] - curve.centre[0]);
    sums.lengthscale = sums.alpha = V(0);
    V row = g[r] * curve.slope;
    for (int j = 0; j < smaller(curve.points, MostPoints); ++j) {
      sums.weight[j] = g[r] * values[j][r];
      sums.centre[j] = -g[r] * curve.weight[j] * slopes[j][r];
      row -= sums.centre[j];
    }
    sums.centre[0] -= curve.slope * g[r];
    grad_x[r] += row;
    visit(r, sums);
  }
}

}  // namespace kstgp::KSTGP_TARGET
