// The fixed functions to which an activation may add its curves, with their slopes. In float32
// each is within 1e-6 of the larger of 1 and its size, and near zero within 1e-6 of its size.
#pragma once

#include "../args.h"
#include "target.h"

namespace kstgp::KSTGP_TARGET {

template <class V>
struct BaseResult {
  V value, slope;
};

// GELU, SiLU and ReLU are x gate(x) with gate(-x) = 1 - gate(x). They are computed from the gate
// and its slope at -size, where both are small and nothing cancels.
template <class V>
struct GateTail {
  V size, gate, slope;
};

// exp(-v) for v from 0 to 80.
template <class V>
KSTGP_INLINE V decay(V v) {
  return exp2_product(v, V(Scalar<V>(-1.4426950408889634)));
}

// Each gate holds the size at a limit, beyond which its tail is under 1e-28.
template <class V>
KSTGP_INLINE GateTail<V> normal_tail(V size) {
  using T = Scalar<V>;
  size = at_most(size, V(T(12)));
  const V bell = decay(T(0.5) * size * size), density = bell * T(0.3989422804014327);
  if constexpr (sizeof(T) == 8) {
    return {size, T(0.5) * erfc_in_float64(size * T(0.7071067811865476)), density};
  } else {  // Abramowitz and Stegun's formula 26.2.17 is within 7.5e-8.
    const V t = quotient(V(T(1)), T(1) + T(0.2316419) * size);
    const V higher = T(1.781477937) + t * (T(-1.821255978) + t * T(1.330274429));
    return {size, density * t * (T(0.319381530) + t * (T(-0.356563782) + t * higher)), density};
  }
}

// The gate is the logistic function of linear x + cubic x^3.
template <class V>
KSTGP_INLINE GateTail<V> logistic_tail(V size, double limit, double linear, double cubic) {
  using T = Scalar<V>;
  size = at_most(size, V(T(limit)));
  const V bend = T(cubic) * size * size, odds = decay(size * (T(linear) + bend));
  const V rest = quotient(V(T(1)), T(1) + odds), gate = odds * rest;
  return {size, gate, gate * rest * (T(linear) + T(3) * bend)};
}

template <class V>
KSTGP_INLINE BaseResult<V> gated(V x, GateTail<V> tail) {
  using T = Scalar<V>;
  const V zero(T(0)), slope = tail.gate - tail.size * tail.slope;
  return {select(x < zero, zero, x) - tail.size * tail.gate, select(zero < x, T(1) - slope, slope)};
}

template <class V>
KSTGP_INLINE BaseResult<V> hyperbolic_tangent(V x, V size) {
  using T = Scalar<V>;
  const V odds = decay(T(2) * at_most(size, V(T(40))));
  // 1 - odds cancels near zero, where a Pade fraction takes over.
  const V s = x * x, zero(T(0));
  const auto is_small = size < V(T(sizeof(T) == 4 ? 0.5 : 0.0625));
  const V value = quotient(select(is_small, size * (T(945) + s * (T(105) + s)), T(1) - odds),
                           select(is_small, T(945) + s * (T(420) + s * T(15)), T(1) + odds));
  return {select(x < zero, -value, value), T(1) - value * value};
}

// A curve beside a base takes no part where x is infinite, so that masks work as with the base
// alone.
template <class V>
KSTGP_INLINE auto is_infinite(V x) {
  constexpr double kLargest = sizeof(Scalar<V>) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  return V(Scalar<V>(kLargest)) < magnitude(x);
}

// Calls visit(function), where function(x) is the base's BaseResult. A loop inside `visit` then has
// no branch. A NaN in x may be lost, since the curve that is added keeps it.
template <class V, class Visit>
KSTGP_INLINE void with_base(Base base, Visit visit) {
  using T = Scalar<V>;
  const V zero(T(0)), one(T(1));
  const auto size = [=](V x) { return select(x < zero, -x, x); };
  switch (base) {
    case Base::kNone:
      return;
    case Base::kIdentity:
      return visit([=](V x) { return BaseResult<V>{x, one}; });
    case Base::kRelu:
      return visit([=](V x) { return gated(x, {zero, zero, zero}); });
    case Base::kGelu:
      return visit([=](V x) { return gated(x, normal_tail(size(x))); });
    case Base::kGeluTanh:
      return visit([=](V x) {
        return gated(x, logistic_tail(size(x), 9, 1.5957691216057308, 0.07135481627260025));
      });
    case Base::kSilu:
      return visit([=](V x) { return gated(x, logistic_tail(size(x), 80, 1, 0)); });
    case Base::kTanh:
      return visit([=](V x) { return hyperbolic_tangent(x, size(x)); });
  }
}

}  // namespace kstgp::KSTGP_TARGET
