// The tied layer's products for rows too few to fill a vector. Lanes run along the features, so
// each output's coefficients, and their gradients, are used where they lie.
#pragma once

#include "../transpose.h"
#include "product.h"

namespace kstgp::KSTGP_TARGET {

// Every Panel argument has one vector for each feature or output, whose lanes are the rows.
// Coefficients are [outputs, features], with `stride` between outputs.
template <class T>
class FewRowProducts {
 public:
  using V = Vec<T>;
  static constexpr Index kMostRows = kLanes<T> / 2;

  FewRowProducts(Index rows, Index outputs, Index stride, Index most_features, Scratch& scratch)
      : rows_(rows),
        outputs_(outputs),
        stride_(stride),
        by_rows_(Panel<T>::take(scratch, kMostRows, most_features)) {}

  // y[o] += sum over k of coefficients[o, k] features[k]
  KSTGP_LOOP void add_outputs(const T* coefficients, Panel<T> features, Index count,
                              Panel<T> y) const {
    turn(features, count);
    for (Index o = 0; o < outputs_; ++o) {
      for (Index r = 0; r < rows_; ++r) {
        y[o]->lanes()[r] += dot(coefficients + o * stride_, row(r), count);
      }
    }
  }

  // grad_features[k] = sum over o of coefficients[o, k] g[o]
  KSTGP_LOOP void feature_gradient(const T* coefficients, Panel<T> g, Index count,
                                   Panel<T> grad_features) const {
    for (Index o = 0; o < outputs_; ++o) {
      for (Index r = 0; r < rows_; ++r) {
        add_multiple(g[o]->lanes()[r], coefficients + o * stride_, count, row(r), o == 0);
      }
    }
    for (Index k = 0; k < count; ++k) *grad_features[k] = V(0);
    transpose<false>(by_rows_.elements(), by_rows_.element_stride(), grad_features.elements(),
                     grad_features.element_stride(), rows_, count);
  }

  // grad_coefficients[o, k] = the sum over the rows of g[o] features[k]
  KSTGP_LOOP void coefficient_gradient(Panel<T> g, Panel<T> features, Index count,
                                       T* grad_coefficients) const {
    turn(features, count);
    for (Index o = 0; o < outputs_; ++o) {
      for (Index r = 0; r < rows_; ++r) {
        add_multiple(g[o]->lanes()[r], row(r), count, grad_coefficients + o * stride_, r == 0);
      }
    }
  }

 private:
  KSTGP_INLINE T* row(Index r) const { return by_rows_[r]->lanes(); }

  void turn(Panel<T> features, Index count) const {
    transpose<false>(features.elements(), features.element_stride(), by_rows_.elements(),
                     by_rows_.element_stride(), count, rows_);
  }

  static KSTGP_INLINE T dot(const T* a, const T* b, Index count) {
    using P = Vec<T, 4>;
    P sums(0);
    Index k = 0;
    for (; k + P::kSize <= count; k += P::kSize) sums += P::load(a + k) * P::load(b + k);
    V sum = sums.sum_parts();
    for (; k < count; k += V::kSize) {
      const int lanes = smaller(count - k, V::kSize);
      sum += V::load(a + k, lanes) * V::load(b + k, lanes);
    }
    return sum_lanes(sum);
  }

  // The first term of a sum sets the target.
  static KSTGP_INLINE void add_multiple(T factor, const T* __restrict source, Index count,
                                        T* __restrict target, bool is_first) {
    for (Index k = 0; is_first && k < count; ++k) target[k] = factor * source[k];
    for (Index k = 0; !is_first && k < count; ++k) target[k] += factor * source[k];
  }

  Index rows_, outputs_, stride_;
  Panel<T> by_rows_;  // Its lanes run along the features.
};

}  // namespace kstgp::KSTGP_TARGET
