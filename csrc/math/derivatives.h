// The kernel's derivatives of any order in the distance d. With s = scale and q = 1 + s d^2,
//   k^(m+1) = -(s / q) (2 (alpha + m) d k^(m) + m (2 alpha + m - 1) k^(m-1)).
#pragma once

#include "kernel.h"

namespace kstgp::KSTGP_TARGET {

// k^(order - 1) and k^(order). A backward pass needs both.
template <class V>
struct KernelDerivatives {
  V lower, upper;
};

// `k` is the kernel's value at d, `inverse` is 1 / q, and the order is at least 1.
template <class V>
KSTGP_INLINE KernelDerivatives<V> kernel_derivatives(V scale, V alpha, V d, V k, V inverse,
                                                     int order) {
  using T = Scalar<V>;
  const V damping = -scale * inverse, pull = damping * d;
  // These are the recurrence's factors 2 (alpha + m) and m (2 alpha + m - 1), kept by addition.
  V first = T(2) * alpha, second = first;
  KernelDerivatives<V> pair{k, first * pull * k};
  KSTGP_GPU_ROLLED for (int m = 1; m < order; ++m) {
    first += T(2);
    pair = {pair.upper, (first * pull) * pair.upper + (second * damping) * pair.lower};
    second += first;
  }
  return pair;
}

// Kernel::log_base stops k just above the smallest number. The recurrence would magnify that floor.
template <class V>
KSTGP_INLINE V zero_if_underflowed(const Kernel<V>& kernel, V log, V k) {
  return select(log < kernel.log_limit, k, V(Scalar<V>(0)));
}

}  // namespace kstgp::KSTGP_TARGET
