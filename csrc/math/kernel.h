// The rational quadratic kernel k(d) = (1 + z)^-alpha, z = d^2 / (2 alpha lengthscale^2), and its
// derivatives. Factors that are constant for a neuron are applied once, to the finished sums.
#pragma once

#include "target.h"

namespace kstgp::KSTGP_TARGET {

template <class V>
struct Kernel {
  using T = Scalar<V>;
  static constexpr bool kIsCauchy = false;
  V scale;  // z / d^2
  V minus_alpha;
  V log_limit;  // where k underflows

  static KSTGP_INLINE Kernel from(V lengthscale, V alpha) {
    return {T(0.5) / (alpha * lengthscale * lengthscale), -alpha,
            Limits<T>::kExponentRange / alpha};
  }

  // log2(1 + z), for a target whose exp2_product takes any exponent.
  KSTGP_INLINE V unlimited_log_base(V d) const { return log2_1p(d * scale * d); }

  // log2(1 + z). The limit also absorbs a z that overflowed.
  KSTGP_INLINE V log_base(V d) const { return at_most(unlimited_log_base(d), log_limit); }

  KSTGP_INLINE V from_log(V log) const { return exp2_product(minus_alpha, log); }

  KSTGP_INLINE V value(V d) const { return from_log(log_base(d)); }

  // d / (1 + z), so that  dk/dd = -k pull / lengthscale^2  and
  //                       dk/dlengthscale = k pull d / lengthscale^3.
  KSTGP_INLINE V pull(V d) const { return quotient(d, d * scale * d + T(1)); }

  // Every policy has this form, since some find the pull more quickly from k.
  KSTGP_INLINE V pull(V d, V) const { return pull(d); }

  // ln(1 + z) - z / (1 + z), so that dk/dalpha = -k gap. The two terms cancel when alpha is large,
  // hence the series.
  KSTGP_INLINE V gap(V d, V pull, V log) const {
    const V v = at_most(d * scale * pull, V(T(1)));
    const V series =
        v * v * (T(1) / 2 + v * (T(1) / 3 + v * (T(1) / 4 + v * (T(1) / 5 + v * (T(1) / 6)))));
    return select(v < V(Limits<T>::kSeriesBelow), series, log * T(0.6931471805599453) - v);
  }
};

// The policy for alpha = 1, where k = 1 / (1 + z) needs no logarithm and no exponential.
template <class V>
struct CauchyKernel {
  using T = Scalar<V>;
  static constexpr bool kIsCauchy = true;
  V scale;

  static KSTGP_INLINE CauchyKernel from(V lengthscale, V) {
    return {T(0.5) / (lengthscale * lengthscale)};
  }

  KSTGP_INLINE V value(V d) const { return T(1) / (d * scale * d + T(1)); }

  KSTGP_INLINE V pull(V d, V k) const { return d * k; }
};

// For values that are few and whose error counts. A target that has a rough kernel overloads it.
template <template <class> class Policy, class V>
KSTGP_INLINE V precise_value(const Policy<V>& kernel, V d) {
  return kernel.value(d);
}

}  // namespace kstgp::KSTGP_TARGET
