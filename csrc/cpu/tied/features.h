// One input's features over a panel of rows. The input's cardinal curves share their centres and
// kernel, so each kernel value serves them all:
//   terms = 1, x - centre[0], k(x - centre[0]), ..., k(x - centre[n - 1])
//   feature[j] = sum over m of mix[m, j] terms[m]
// Column j of `mix` is curve j's level, slope and weights. The shared fields are read from the
// first curve, which also takes their gradients.
#pragma once

#include "../fitted_loops.h"
#include "../transpose.h"
#include "kernels.h"
#include "product.h"

namespace kstgp::KSTGP_TARGET {

template <class T>
class Features {
 public:
  using V = Vec<T>;

  Features(const cpu::TiedShape& shape, Address basis, Index most_rows, Scratch& scratch)
      : basis_(pointer<T>(basis)),
        points_(shape.points),
        cauchy_(shape.cauchy),
        cardinal_(shape.cardinal),
        mix_(scratch.take<T>(term_count() * points_)),
        grad_mix_(scratch.take<V>(term_count() * points_)),
        own_terms_(Panel<T>::take(scratch, term_count(), most_rows)),
        grad_terms_(Panel<T>::take(scratch, term_count(), most_rows)) {}

  // An input's gradient is summed in so many doubles: mix, the centres, lengthscale and alpha.
  int sum_count() const { return term_count() * points_ + points_ + 2; }

  // Makes this input the current one, and fills its lines of `features`, if there are any.
  void evaluate(Index input, const V* x, int vectors, Panel<T> features) {
    fields_ = basis_ + input * field_count(points_) * points_;
    x_ = x, vectors_ = vectors;
    terms_ = cardinal_ || !features.data ? own_terms_ : features;
    fill_terms();
    if (!cardinal_) return;
    __builtin_memcpy(mix_, fields_ + kLevel * points_, 2 * points_ * sizeof(T));
    __builtin_memcpy(mix_ + 2 * points_, fields_ + (kCentres + points_) * points_,
                     points_ * points_ * sizeof(T));
    if (!features.data) return;
    multiply(mix().transposed(), terms_, features, points_, vectors, term_count());
  }

  // Takes the gradient of the current input's features back. It sets grad_x, and adds to any sums.
  void backward(Panel<T> grad_features, V* grad_x, double* sums, bool kernel_grads) const {
    if (cardinal_) {
      if (sums) {
        multiply_lines(terms_, term_count(), grad_features, points_, vectors_, grad_mix_);
        add_lane_sums(grad_mix_, term_count() * points_, sums);
      }
      multiply(mix().from(1), grad_features, grad_terms_.from(1), points_ + 1, vectors_, points_);
    }
    const Panel<T> grad_terms = cardinal_ ? grad_terms_ : grad_features;
    double* shared = sums ? sums + term_count() * points_ : nullptr;
    if (cauchy_ && kernel_grads) {
      through_terms<true, CauchyKernel>(grad_terms, grad_x, shared);
    } else if (cauchy_) {
      through_terms<false, CauchyKernel>(grad_terms, grad_x, shared);
    } else if (kernel_grads) {
      through_terms<true, Kernel>(grad_terms, grad_x, shared);
    } else {
      through_terms<false, Kernel>(grad_terms, grad_x, shared);
    }
  }

  // Adds an input's finished sums to the gradient of the basis.
  void store(const double* sums, Address grad_basis, Index input) const {
    T* target = pointer<T>(grad_basis) + input * field_count(points_) * points_;
    T* weights = target + (kCentres + points_) * points_;
    for (int k = 0; k < 2 * points_; ++k) target[kLevel * points_ + k] += T(*sums++);
    for (int k = 0; k < points_ * points_; ++k) weights[k] += T(*sums++);
    for (int j = 0; j < points_; ++j) target[(kCentres + j) * points_] += T(*sums++);
    target[kLengthscale * points_] += T(sums[0]);
    target[kAlpha * points_] += T(sums[1]);
  }

 private:
  int term_count() const { return points_ + 2; }
  Factors<T> mix() const { return {mix_, points_, 1}; }
  KSTGP_INLINE T field(int index) const { return fields_[index * points_]; }

  template <template <class> class Policy>
  KSTGP_INLINE Policy<V> kernel() const {
    return Policy<V>::from(field(kLengthscale), field(kAlpha));
  }

  KSTGP_LOOP void fill_terms() const {
    const V* x = x_;
    const int vectors = vectors_;
    const Panel<T> terms = terms_;
    const V origin = field(kCentres);
    for (int v = 0; v < vectors; ++v) terms[0][v] = V(1), terms[1][v] = x[v] - origin;
    if (cauchy_) {
      const auto cauchy = kernel<CauchyKernel>();
      for (int j = 0; j < points_; ++j) {
        const V centre = field(kCentres + j);
        for (int v = 0; v < vectors; ++v) terms[j + 2][v] = cauchy.value(x[v] - centre);
      }
      return;
    }
    with_fitted_policy(kernel<Kernel>(), [&](const auto policy) {
      for (int j = 0; j < points_; ++j) {
        log_bases(policy, V(field(kCentres + j)), x, terms[j + 2], vectors);
      }
      for (int j = 0; j < points_; ++j) {
        V* line = terms[j + 2];
        for_packs(
            vectors, KSTGP_PACK_LAMBDA(v, parts) {
              using P = Vec<T, parts.kCount>;
              repeat<parts.kCount>(policy).from_log(P::load(line + v)).store(line + v);
            });
      }
    });
  }

  // With push_j = terms~[j + 2] k_j pull_j / lengthscale^2, the gradients are
  //   x~ = terms~[1] - sum_j push_j          centre[j]~ = sum over the rows of push_j
  //   lengthscale~ = sum push_j d_j / lengthscale      alpha~ = -sum terms~[j + 2] k_j gap_j
  // The first centre is also the line's origin.
  template <bool KernelGrads, template <class> class Policy>
  KSTGP_LOOP void through_terms(Panel<T> grad_terms, V* grad_x, double* sums) const {
    const auto policy = kernel<Policy>();
    const V* x = x_;
    const int vectors = vectors_;
    const T lengthscale = field(kLengthscale), inverse_square = 1 / (lengthscale * lengthscale);
    V by_centre[kMaxPoints], by_origin(0), by_lengthscale(0), by_alpha(0);
    for (int v = 0; v < vectors; ++v) grad_x[v] = V(0);
    for (int j = 0; j < points_; ++j) {
      const V centre = field(kCentres + j), *values = terms_[j + 2], *grads = grad_terms[j + 2];
      V pushes(0);
      for (int v = 0; v < vectors; ++v) {
        const V d = x[v] - centre, pull = policy.pull(d, values[v]);
        const V weighted = grads[v] * values[v], push = weighted * pull;
        grad_x[v] += push;
        pushes += push;
        if constexpr (KernelGrads) by_lengthscale += push * inverse_square * d;
        if constexpr (KernelGrads && !Policy<V>::kIsCauchy) {
          by_alpha -= weighted * policy.gap(d, pull, policy.log_base(d));
        }
      }
      by_centre[j] = pushes * inverse_square;
    }
    for (int v = 0; v < vectors; ++v) {
      grad_x[v] = grad_terms[1][v] - grad_x[v] * inverse_square;
      by_origin += grad_terms[1][v];
    }
    if (!sums) return;
    add_lane_sums(by_centre, points_, sums);
    sums[0] -= sum_lanes(by_origin);
    if constexpr (KernelGrads) {
      sums[points_] += sum_lanes(by_lengthscale) / lengthscale;
      sums[points_ + 1] += sum_lanes(by_alpha);
    }
  }

  const T* basis_;
  int points_;
  bool cauchy_, cardinal_;
  T* mix_;
  V* grad_mix_;
  Panel<T> own_terms_, grad_terms_;
  // These describe the current input.
  const T* fields_ = nullptr;
  const V* x_ = nullptr;
  int vectors_ = 0;
  Panel<T> terms_{};
};

}  // namespace kstgp::KSTGP_TARGET
