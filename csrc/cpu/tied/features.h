// One input's features over a panel of rows. The input's cardinal curves share their centres and
// kernel, so each kernel value serves them all:
//   terms = 1, x - centre[0], k(x - centre[0]), ..., k(x - centre[n - 1])
//   feature[j] = sum over m of mix[m, j] terms[m]
// Column j of `mix` is curve j's level, slope and weights. The shared fields are read from the
// first curve, which also takes their gradients. At an order above 0, the terms' derivatives stand
// in for them, times a factor for each row.
#pragma once

#include "../derivative_loops.h"
#include "../transpose.h"
#include "kernels.h"
#include "mixing.h"

namespace kstgp::KSTGP_TARGET {

// An array of curves [inputs, fields, curves], and which features to make of it.
struct Basis {
  Address data;
  int points, curves;
  bool cauchy;
  cpu::FeatureSet set;
  int order = 0;
};

template <class T>
class Features {
 public:
  using V = Vec<T>;

  // With `for_gradient`, each `evaluate` keeps what `backward` needs.
  Features(const Basis& basis, Index most_rows, bool for_gradient, Scratch& scratch)
      : basis_(basis),
        points_(basis.points),
        mixed_(basis.curves - (basis.set == cpu::FeatureSet::kAllButOne)),
        left_out_(mixed_ < basis.curves ? cpu::left_out_curve(basis.curves) : basis.curves),
        for_gradient_(for_gradient),
        mix_(scratch.take<T>(term_count() * mixed_)),
        grad_mix_(scratch.take<V>(term_count() * mixed_ + points_ + 1)),
        own_terms_(Panel<T>::take(scratch, term_count(), most_rows)),
        grad_terms_(Panel<T>::take(scratch, term_count(), most_rows)),
        slopes_(Panel<T>::take(scratch, basis.order ? points_ : 0, most_rows)),
        ones_(scratch.take<V>(ceil_div(most_rows, V::kSize))) {
    for (int v = 0; v < ceil_div(most_rows, V::kSize); ++v)
      own_terms_[0][v] = V(!basis.order), ones_[v] = V(1);
  }

  // An input's gradient is summed in so many doubles: mix, the centres, their common origin, the
  // lengthscale and alpha.
  int sum_count() const { return term_count() * mixed_ + points_ + 3; }

  // The constant that all of an input's features add up to, under the linear mean.
  T total(Index input) const {
    T sum = 0;
    for (int j = 0; !basis_.order && j < basis_.curves; ++j)
      sum += fields_at(basis_.data, input)[j];
    return sum;
  }

  // Makes this input the current one, and fills its lines of `features`, if there are any.
  void evaluate(Index input, const V* x, int vectors, Panel<T> features,
                const V* factors = nullptr) {
    fields_ = fields_at(basis_.data, input);
    x_ = x, factors_ = factors ? factors : ones_, vectors_ = vectors;
    read_fields();
    terms_ = is_mixed() || !features.data ? own_terms_ : features;
    if (features.data && is_plain_cauchy() && mix_cauchy(features)) return;
    basis_.order ? fill_derivatives() : fill_terms();
    if (!is_mixed() || !features.data) return;
    const bool is_done = in_registers(
        [&](auto curves) { mix_terms<curves.kCount>(mix_, vectors, stored_terms(), features); });
    if (!is_done) multiply(mix().transposed(), terms_, features, mixed_, vectors, term_count());
  }

  // Takes the gradient of the current input's features back. It sets grad_x, which leaves the
  // factors out, and adds to any sums.
  void backward(Panel<T> grad_features, V* grad_x, double* sums, bool kernel_grads) const {
    const int mix_size = term_count() * mixed_;
    V* pushes = grad_mix_ + mix_size;
    T unit = 1;
    double* of_kernel = sums && kernel_grads ? sums + mix_size + points_ + 1 : nullptr;
    const bool may_fuse = basis_.order || (is_plain_cauchy() && !of_kernel);
    const bool is_done =
        may_fuse && in_registers([&](auto curves) {
          const auto unmix = [&](const auto terms) {
            unmix_terms<curves.kCount>(mix_, vectors_, terms, grad_features, grad_x, pushes);
            unit = terms.unit;
          };
          basis_.order ? unmix(stored_terms()) : unmix(cauchy_terms<true>());
        });
    if (!is_done) unit = through_panel(grad_features, grad_x, pushes, of_kernel);
    if (!sums) return;
    for (int m = 0; m < points_; ++m) pushes[m] *= V(unit);
    if (!is_mixed()) return add_lane_sums(pushes, points_ + 1, sums + mix_size);
    multiply_lines(terms_, term_count(), grad_features, mixed_, vectors_, grad_mix_);
    add_lane_sums(grad_mix_, mix_size + points_ + 1, sums);
  }

  // Adds an input's finished sums to the gradient of the basis.
  void store(const double* sums, Address grad_basis, Index input) const {
    T* __restrict target = fields_at(grad_basis, input);
    with_sizes(KSTGP_LAMBDA(int points, int curves, int mixed, int left_out) {
      KSTGP_UNROLL for (int m = 0; m < points + 2; ++m, sums += mixed) {
        T* line = target + term_field(m, points) * curves;
        for (int j = 0; j < left_out; ++j) line[j] += T(sums[j]);
        for (int j = left_out; j < mixed; ++j) line[j + 1] += T(sums[j]);
      }
      // Moving a centre moves its term the other way. The first is also the line's origin.
      for (int m = 0; m < points; ++m) {
        target[(kCentres + m) * curves] -= T(m ? sums[m] : sums[0] + sums[points]);
      }
      target[kLengthscale * curves] += T(sums[points + 1]);
      target[kAlpha * curves] += T(sums[points + 2]);
    });
  }

 private:
  int term_count() const { return points_ + 2; }
  static constexpr int term_field(int term, int points) {
    return term < 2 ? term : kCentres + points + term - 2;
  }
  bool is_mixed() const { return basis_.set != cpu::FeatureSet::kTerms; }
  bool is_plain_cauchy() const { return basis_.cauchy && !basis_.order; }
  Factors<T> mix() const { return {mix_, mixed_, 1}; }
  KSTGP_INLINE T field(int index) const { return fields_[index * basis_.curves]; }

  T* fields_at(Address array, Index input) const {
    return pointer<T>(array) + input * field_count(points_) * basis_.curves;
  }

  // Calls visit(Count<the features>) if mixing.h has loops for so many, and tells whether it has.
  template <class Visit>
  KSTGP_INLINE bool in_registers(Visit visit) const {
    if constexpr (sizeof(T) == 4) {
      if (!is_mixed() || points_ != kMixedPoints) return false;
      if (mixed_ == 5) return visit(Count<5>{}), true;
      if (mixed_ == 6) return visit(Count<6>{}), true;
    }
    return false;
  }

  // Calls visit(points, curves, mixed curves, the one left out). With constants the usual loops
  // unroll, which matters where the rows are few.
  template <class Visit>
  KSTGP_INLINE void with_sizes(Visit visit) const {
    if (points_ != 6 || basis_.curves != 6) return visit(points_, basis_.curves, mixed_, left_out_);
    mixed_ == 5 ? visit(6, 6, 5, cpu::left_out_curve(6)) : visit(6, 6, 6, 6);
  }

  void read_fields() {
    const T* __restrict fields = fields_;
    T* __restrict mix = mix_, * __restrict centres = centres_;
    with_sizes(KSTGP_LAMBDA(int points, int curves, int mixed, int left_out) {
      for (int m = 0; m < points; ++m) centres[m] = fields[(kCentres + m) * curves];
      if (!is_mixed()) return;
      KSTGP_UNROLL for (int m = 0; m < points + 2; ++m, mix += mixed) {
        const T* line = fields + term_field(m, points) * curves;
        for (int j = 0; j < left_out; ++j) mix[j] = line[j];
        for (int j = left_out; j < mixed; ++j) mix[j] = line[j + 1];
      }
    });
  }

  template <bool Keep>
  CauchyTerms<T, Keep> cauchy_terms() const {
    const T squared = field(kLengthscale) * field(kLengthscale);
    return {x_, centres_, terms_, 2 * squared, -1 / squared};
  }

  StoredTerms<T> stored_terms() const { return {terms_, slopes_, factors_}; }

  bool mix_cauchy(Panel<T> features) const {
    return in_registers([&](auto curves) {
      const auto run = [&](const auto terms) {
        mix_terms<curves.kCount>(mix_, vectors_, terms, features);
      };
      for_gradient_ ? run(cauchy_terms<true>()) : run(cauchy_terms<false>());
    });
  }

  template <template <class> class Policy>
  KSTGP_INLINE Policy<V> kernel() const {
    return Policy<V>::from(field(kLengthscale), field(kAlpha));
  }

  KSTGP_LOOP void fill_terms() const {
    const V* x = x_;
    const int vectors = vectors_;
    const Panel<T> terms = terms_;
    const V origin = centres_[0];
    for (int v = 0; v < vectors; ++v) terms[0][v] = V(1), terms[1][v] = x[v] - origin;
    if (basis_.cauchy) {
      const auto cauchy = kernel<CauchyKernel>();
      for (int j = 0; j < points_; ++j) {
        const V centre = centres_[j];
        for (int v = 0; v < vectors; ++v) terms[j + 2][v] = cauchy.value(x[v] - centre);
      }
      return;
    }
    with_fitted_policy(kernel<Kernel>(), [&](const auto policy) {
      for (int j = 0; j < points_; ++j) log_bases(policy, V(centres_[j]), x, terms[j + 2], vectors);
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

  KSTGP_LOOP void fill_derivatives() const {
    const V *x = x_, *factors = factors_;
    const int vectors = vectors_, order = basis_.order;
    for (int v = 0; v < vectors; ++v) terms_[1][v] = order == 1 ? factors[v] : V(0);
    const auto fill = [&](const auto policy) {
      for (int j = 0; j < points_; ++j) {
        V *terms = terms_[j + 2], *slopes = slopes_[j];
        const auto value = [=](int v, auto, auto k) __attribute__((always_inline)) {
          (k.upper * decltype(k.upper)::load(factors + v)).store(terms + v);
        };
        const auto both = [=](int v, auto, auto k) __attribute__((always_inline)) {
          (k.lower * decltype(k.lower)::load(factors + v)).store(terms + v);
          k.upper.store(slopes + v);
        };
        const V centre = centres_[j];
        for_gradient_ ? for_kernel_derivatives(policy, centre, x, vectors, order + 1, both)
                      : for_kernel_derivatives(policy, centre, x, vectors, order, value);
      }
    };
    basis_.cauchy ? fill(kernel<CauchyKernel>()) : with_fitted_policy(kernel<Kernel>(), fill);
  }

  // Does what unmix_terms does, for any features, and returns the pushes' unit.
  T through_panel(Panel<T> grad_features, V* grad_x, V* pushes, double* of_kernel) const {
    if (is_mixed()) {
      multiply(mix().from(1), grad_features, grad_terms_.from(1), points_ + 1, vectors_, mixed_);
    }
    const Panel<T> grad_terms = is_mixed() ? grad_terms_ : grad_features;
    for (int v = 0; v < vectors_; ++v) grad_x[v] = V(0);
    if (basis_.order) return through_derivatives(grad_terms, grad_x, pushes), T(1);
    auto through = of_kernel ? &Features::through_terms<true, Kernel>
                             : &Features::through_terms<false, Kernel>;
    if (basis_.cauchy) {
      through = of_kernel ? &Features::through_terms<true, CauchyKernel>
                          : &Features::through_terms<false, CauchyKernel>;
    }
    return (this->*through)(grad_terms, grad_x, pushes, of_kernel);
  }

  KSTGP_LOOP void through_derivatives(Panel<T> grad_terms, V* grad_x, V* pushes) const {
    for (int j = 0; j < points_; ++j) {
      V sum(0);
      for (int v = 0; v < vectors_; ++v) {
        const V push = grad_terms[j + 2][v] * slopes_[j][v];
        grad_x[v] += push, sum += push * factors_[v];
      }
      pushes[j] = sum;
    }
    pushes[points_] = V(0);
  }

  // With push_j = terms~[j + 2] k_j pull_j and unit = -1 / lengthscale^2, the gradients are
  //   x~ = terms~[1] + unit sum_j push_j
  //   lengthscale~ = -unit sum push_j d_j / lengthscale      alpha~ = -sum terms~[j + 2] k_j gap_j
  template <bool KernelGrads, template <class> class Policy>
  KSTGP_LOOP T through_terms(Panel<T> grad_terms, V* grad_x, V* pushes, double* of_kernel) const {
    const auto policy = kernel<Policy>();
    const V* x = x_;
    const int vectors = vectors_;
    const T lengthscale = field(kLengthscale), unit = -1 / (lengthscale * lengthscale);
    V by_origin(0), by_lengthscale(0), by_alpha(0);
    for (int j = 0; j < points_; ++j) {
      const V centre = centres_[j], *values = terms_[j + 2], *grads = grad_terms[j + 2];
      V sum(0);
      for (int v = 0; v < vectors; ++v) {
        const V d = x[v] - centre, pull = policy.pull(d, values[v]);
        const V weighted = grads[v] * values[v], push = weighted * pull;
        grad_x[v] += push;
        sum += push;
        if constexpr (KernelGrads) by_lengthscale -= push * unit * d;
        if constexpr (KernelGrads && !Policy<V>::kIsCauchy) {
          by_alpha -= weighted * policy.gap(d, pull, policy.log_base(d));
        }
      }
      pushes[j] = sum;
    }
    for (int v = 0; v < vectors; ++v) {
      grad_x[v] = grad_terms[1][v] + grad_x[v] * unit;
      by_origin += grad_terms[1][v];
    }
    pushes[points_] = by_origin;
    if constexpr (KernelGrads) {
      of_kernel[0] += sum_lanes(by_lengthscale) / lengthscale;
      of_kernel[1] += sum_lanes(by_alpha);
    }
    return unit;
  }

  const Basis basis_;
  const int points_, mixed_, left_out_;
  const bool for_gradient_;
  T* const mix_;
  V* const grad_mix_;
  const Panel<T> own_terms_, grad_terms_, slopes_;
  V* const ones_;
  // These describe the current input.
  const T* fields_ = nullptr;
  const V *x_ = nullptr, *factors_ = nullptr;
  int vectors_ = 0;
  Panel<T> terms_{};
  T centres_[kMaxPoints];
};

}  // namespace kstgp::KSTGP_TARGET
