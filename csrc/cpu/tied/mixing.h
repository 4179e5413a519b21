// The loops that mix six points' terms into five or six features, and take their gradient back. So
// few features stay in registers, which lets the kernel's divisions run beside the multiply-adds.
#pragma once

#include "../fitted_loops.h"
#include "product.h"

namespace kstgp::KSTGP_TARGET {

// Two vectors of rows share each factor that is loaded.
constexpr int kMixedVectors = 2;
constexpr int kMixedPoints = 6;

// features[j] = sum over m of mix[m, j] term(m), where term(m, first vector, Count<K>) gives a
// pack.
template <int Curves, class T, class Term>
KSTGP_PRODUCT_LOOP void mix_terms(const T* mix, int vectors, const Term term, Panel<T> features) {
  for_packs<kMixedVectors>(
      vectors, KSTGP_PACK_LAMBDA(v, parts) {
        using P = Vec<T, parts.kCount>;
        P sums[Curves];
        term.start(mix, sums, v);
        const T* weights = mix + 2 * Curves;
        KSTGP_UNROLL for (int m = 0; m < kMixedPoints; ++m, weights += Curves) {
          const P value = term.template value<P>(m, v);
          KSTGP_UNROLL for (int j = 0; j < Curves; ++j) sums[j] += P(weights[j]) * value;
        }
        KSTGP_UNROLL for (int j = 0; j < Curves; ++j) sums[j].store(features[j] + v);
      });
}

// With push_m = (sum over j of mix[m + 2, j] grad_features[j]) term.slope(m), it sets
//   grad_x = term.unit() * sum_m push_m, and the line's part if the terms have one
//   pushes[m] = the sum over the rows of push_m, times the rows' factors
// pushes[kMixedPoints] is the like sum of the line's part.
template <int Curves, class T, class Term>
KSTGP_PRODUCT_LOOP void unmix_terms(const T* mix, int vectors, const Term term,
                                    Panel<T> grad_features, Vec<T>* grad_x, Vec<T>* pushes) {
  for (int m = 0; m <= kMixedPoints; ++m) pushes[m] = Vec<T>(0);
  for_packs<kMixedVectors>(
      vectors, KSTGP_PACK_LAMBDA(v, parts) {
        using P = Vec<T, parts.kCount>;
        P grads[Curves], total(0);
        KSTGP_UNROLL for (int j = 0; j < Curves; ++j) grads[j] = P::load(grad_features[j] + v);
        const auto of_term = KSTGP_LAMBDA(const T* factors) {
          P sum = P(factors[0]) * grads[0];
          KSTGP_UNROLL for (int j = 1; j < Curves; ++j) sum += P(factors[j]) * grads[j];
          return sum;
        };
        KSTGP_UNROLL for (int m = 0; m < kMixedPoints; ++m) {
          const P push = of_term(mix + (m + 2) * Curves) * term.template slope<P>(m, v);
          total += push;
          pushes[m] += term.weighted_sum(push, v);
        }
        total *= P(term.unit);
        if constexpr (Term::kHasLine) {
          const P line = of_term(mix + Curves);
          total += line, pushes[kMixedPoints] += line.sum_parts();
        }
        total.store(grad_x + v);
      });
}

// The Cauchy kernel's terms at order 0, which are made as they are mixed. With `Keep`, their values
// are left in `terms` for the gradient.
template <class T, bool Keep = true>
struct CauchyTerms {
  static constexpr bool kHasLine = true;
  const Vec<T>* x;
  const T* centres;
  Panel<T> terms;
  T width, unit;  // 2 lengthscale^2, and -1 / lengthscale^2

  template <int Curves, class P>
  KSTGP_INLINE void start(const T* mix, P (&sums)[Curves], int v) const {
    const P offset = P::load(x + v) - centres[0];
    if (Keep) offset.store(terms[1] + v);
    KSTGP_UNROLL for (int j = 0; j < Curves; ++j) sums[j] = mix[j] + P(mix[Curves + j]) * offset;
  }

  template <class P>
  KSTGP_INLINE P value(int m, int v) const {
    const P k = width / (square(P::load(x + v) - centres[m]) + width);
    if (Keep) k.store(terms[m + 2] + v);
    return k;
  }

  template <class P>
  KSTGP_INLINE P slope(int m, int v) const {
    const P k = P::load(terms[m + 2] + v);
    return (P::load(x + v) - centres[m]) * k * k;
  }

  template <class P>
  KSTGP_INLINE Vec<T> weighted_sum(P push, int) const {
    return push.sum_parts();
  }
};

// Terms that lie in a panel already. Only a derivative's have `slopes` and `factors`.
template <class T>
struct StoredTerms {
  static constexpr bool kHasLine = false;
  static constexpr T unit = 1;
  Panel<T> terms, slopes;
  const Vec<T>* factors;

  template <int Curves, class P>
  KSTGP_INLINE void start(const T* mix, P (&sums)[Curves], int v) const {
    const P one = P::load(terms[0] + v), offset = P::load(terms[1] + v);
    KSTGP_UNROLL for (int j = 0; j < Curves; ++j) sums[j] = mix[j] * one + mix[Curves + j] * offset;
  }

  template <class P>
  KSTGP_INLINE P value(int m, int v) const {
    return P::load(terms[m + 2] + v);
  }

  template <class P>
  KSTGP_INLINE P slope(int m, int v) const {
    return P::load(slopes[m] + v);
  }

  template <class P>
  KSTGP_INLINE Vec<T> weighted_sum(P push, int v) const {
    return dot_parts(push, P::load(factors + v));
  }
};

}  // namespace kstgp::KSTGP_TARGET
