// Chooses the exact loops for a curve's kernel, and adds up their gradients over blocks of rows.
#pragma once

#include <new>

#include "base_loops.h"
#include "cauchy_loops.h"
#include "derivative_loops.h"

namespace kstgp::KSTGP_TARGET {

// Applies a curve to blocks of at most kBlock vectors of rows. Only a derivative takes factors.
template <class T>
class Loops {
 public:
  // A caller that knows a bound on the magnitude of its rows gets quicker Cauchy loops.
  explicit KSTGP_INLINE Loops(const Curve<T>& curve, Vec<T> largest_row = T(__builtin_inff()))
      : curve_(curve) {
    cauchy_ = curve.cauchy && !curve.order;
    if (cauchy_) cauchy_ = (new (&scale_) CauchyScale<T>(curve, largest_row))->fits;
  }

  void values(Lines<T> x, Output<T> y, int count, Lines<T> factors = ones()) const {
    if (curve_.base == Base::kNone) return curve_values(x, y, count, factors);
    Vec<T> packed_x[kBlock], of_base[kBlock];
    const bool has_infinity = base_values(curve_.base, x, packed_x, of_base, count);
    y.base = of_base;  // Channels set their results, so y has no base of its own.
    curve_values(packed_x, y, count, factors);
    if (has_infinity) keep_base_at_infinity(packed_x, of_base, y.target, count);
  }

  // Sets `sums` to the gradient of the curve's fields, for the rows x and incoming gradients g.
  template <RowResult Result>
  void gradient(Lines<T> x, Lines<T> g, Output<T> out, int count, bool kernel_grads,
                Fields<T>& sums, Lines<T> factors = ones()) const {
    Vec<T> packed_x[kBlock], packed_g[kBlock], of_base[kBlock];
    if (curve_.base != Base::kNone) {
      base_gradient(curve_.base, x, g, packed_x, packed_g, of_base, count);
      x = packed_x, g = packed_g, out.base = of_base;
    }
    if (curve_.order) {
      with_policy([&](const auto& policy) {
        derivative_gradient(policy, curve_, x, factors, g, Result, out, count, sums);
      });
    } else if (cauchy_ && kernel_grads) {
      cauchy_gradient<Result, true>(curve_, scale_, x, g, out, count, sums);
    } else if (cauchy_) {
      cauchy_gradient<Result, false>(curve_, scale_, x, g, out, count, sums);
    } else if (kernel_grads) {
      fitted_gradient<true>(curve_.kernel(), curve_, x, g, Result, out, count, sums);
    } else {
      with_fitted_policy(curve_.kernel(), [&](const auto& policy) {
        fitted_gradient<false>(policy, curve_, x, g, Result, out, count, sums);
      });
    }
    sums.centre[0] -= curve_.slope * sums.level;  // The first centre is also the line's origin.
  }

  static KSTGP_INLINE Lines<T> ones() { return Lines<T>::template constant<1>(); }

  // Calls visit(the policy that the loops for derivatives take).
  template <class Visit>
  KSTGP_INLINE void with_policy(Visit visit) const {
    if (curve_.cauchy) return visit(CauchyKernel<Vec<T>>::from(curve_.lengthscale, curve_.alpha));
    with_fitted_policy(curve_.kernel(), visit);
  }

 private:
  void curve_values(Lines<T> x, Output<T> y, int count, Lines<T> factors) const {
    if (cauchy_) return cauchy_values(curve_, scale_, x, y, count);
    if (curve_.order) {
      return with_policy(
          [&](const auto& policy) { derivative_values(policy, curve_, x, factors, y, count); });
    }
    with_fitted_policy(curve_.kernel(),
                       [&](const auto& policy) { fitted_values(policy, curve_, x, y, count); });
  }

  const Curve<T>& curve_;
  union {
    CauchyScale<T> scale_;  // It is set for the Cauchy kernel alone.
  };
  bool cauchy_;
};

// Adds up the gradient of a curve's fields over blocks, by Kahan's method. The solve multiplies any
// rounding in it by up to 1 / noise.
template <class T>
class GradientSum {
 public:
  using V = Vec<T>;

  explicit KSTGP_INLINE GradientSum(int points) : points_(points) {}

  // Calls fill(sums), which sets them to one block's gradient.
  template <class Fill>
  KSTGP_INLINE void add(Fill fill) {
    fill(blocks_ ? block_ : total);
    if (blocks_) add_block();
    ++blocks_;
  }

  // This is for Curve::across.
  void store_across(const EvaluateArgs& args, Index input, Range outputs) const {
    store(args, input, outputs.begin,
          [&](V grad, T* target) { grad.add_to(target, outputs.size()); });
  }

  // This is for Curve::single.
  void store_single(const EvaluateArgs& args, Index input, Index output) const {
    store(args, input, output, [](V grad, T* target) { *target += sum_lanes(grad); });
  }

  Fields<T> total;

 private:
  void add_block() {
    const bool is_second = blocks_ == 1;
    for_fields(
        points_,
        [=](int, V& sum, V& lost, V term) {
          const V corrected = is_second ? term : term - lost, next = sum + corrected;
          lost = (next - sum) - corrected;
          sum = next;
        },
        total, lost_, block_);
  }

  template <class Add>
  KSTGP_INLINE void store(const EvaluateArgs& args, Index input, Index output, Add add) const {
    if (!args.grad_curves || !blocks_) return;
    T* fields = fields_of<T>(args, args.grad_curves, input, output);
    for_fields(
        points_, [&](int field, V grad) { add(grad, fields + field * args.outputs); }, total);
  }

  int points_;
  Index blocks_ = 0;
  Fields<T> lost_, block_;
};

}  // namespace kstgp::KSTGP_TARGET
