// The tied layer's features: the curves of one input share their centres and kernel, so each
// kernel value is computed once for all of them. Lanes run along rows. The shared fields are read
// from the first curve, which also takes their gradients.
#pragma once

#include "column.h"

namespace kstgp::KSTGP_TARGET {

template <class T>
class FeatureBlock {
 public:
  using V = Vec<T>;
  static constexpr int kVectors = 16;

  FeatureBlock(const EvaluateArgs& args, Index input, Scratch& scratch)
      : args_(args),
        input_(input),
        shared_(Curve<T>::single(args, input, 0)),
        kernel_(shared_.kernel()),
        fields_(fields_of<T>(args, args.curves, input, 0)),
        terms_(scratch.take<Row>(args.points + 2)) {}

  void forward(Range rows) {
    load(rows);
    for (Index output = 0; output < args_.outputs; ++output) {
      Row feature;
      for_packs(
          count_, KSTGP_PACK_LAMBDA(r, parts) {
            using P = Vec<T, parts.kCount>;
            P sum(0);
            for (int term = 0; term < term_count(); ++term) {
              sum += P(fields_[coefficient(term, output)]) * P::load(terms_[term] + r);
            }
            sum.store(feature + r);
          });
      feature_column(output).write(rows, feature, false);
    }
  }

  void backward(Range all_rows, Scratch scratch) {
    const Index size = field_count(args_.points) * args_.outputs;
    double* sums = scratch.take<double>(size);
    for (Index k = 0; k < size; ++k) sums[k] = 0;
    Row* g = scratch.take<Row>(args_.outputs);
    for_pieces(all_rows, kVectors * kLanes<T>, [&](Range rows) {
      load(rows);
      for (Index output = 0; output < args_.outputs; ++output) {
        feature_column(output).read(rows, g[output], 0);
        if (args_.grad_curves) add_coefficient_gradients(g[output], output, sums);
      }
      Row grad_x;
      through_shared_fields(g, sums, grad_x);
      if (args_.grad_x) Column<T>(args_.grad_x, args_.inputs, input_).write(rows, grad_x, false);
    });
    if (!args_.grad_curves) return;
    T* target = fields_of<T>(args_, args_.grad_curves, input_, 0);
    for (Index k = 0; k < size; ++k) target[k] += T(sums[k]);
  }

 private:
  using Row = V[kVectors];

  // A feature is a weighted sum of terms: 1, x - centre[0], then the kernel values.
  int term_count() const { return args_.points + 2; }

  Index coefficient(int term, Index output) const {
    return (term < 2 ? kLevel + term : kCentres + args_.points + term - 2) * args_.outputs + output;
  }

  Column<T> feature_column(Index output) const {
    const T* row = pointer<T>(args_.y) + (input_ * args_.outputs + output) * args_.rows;
    return Column<T>(reinterpret_cast<Address>(row), 1, 0);
  }

  void load(Range rows) {
    count_ = Column<T>(args_.x, args_.inputs, input_).read(rows, x_, 0);
    for (int r = 0; r < count_; ++r) {
      terms_[0][r] = V(1);
      terms_[1][r] = x_[r] - shared_.centre[0];
    }
    for (int j = 0; j < args_.points; ++j)
      log_bases(kernel_, shared_.centre[j], x_, terms_[j + 2], count_);
    for (int j = 0; j < args_.points; ++j) {
      for_packs(
          count_, KSTGP_PACK_LAMBDA(r, parts) {
            using P = Vec<T, parts.kCount>;
            repeat<parts.kCount>(kernel_)
                .from_log(P::load(terms_[j + 2] + r))
                .store(terms_[j + 2] + r);
          });
    }
  }

  void add_coefficient_gradients(const V* g, Index output, double* sums) const {
    V products[kMaxPoints + 2];
    for_packs(
        term_count(), KSTGP_PACK_LAMBDA(first, parts) {
          using P = Vec<T, parts.kCount>;
          P sum(0), terms;
          for (int r = 0; r < count_; ++r) {
            for (int k = 0; k < parts.kCount; ++k) terms.part[k] = terms_[first + k][r].part[0];
            sum += P::repeat(g[r]) * terms;
          }
          sum.store(products + first);
        });
    T totals[kMaxPoints + 2];
    sum_lanes_of_each(products, term_count(), totals);
    for (int term = 0; term < term_count(); ++term) sums[coefficient(term, output)] += totals[term];
  }

  template <class P>
  KSTGP_INLINE P term_gradient(const Row* g, int term, int r) const {
    P sum(0);
    for (Index output = 0; output < args_.outputs; ++output) {
      sum += P(fields_[coefficient(term, output)]) * P::load(g[output] + r);
    }
    return sum;
  }

  // The gradients of x, the centres and the kernel.
  void through_shared_fields(const Row* g, double* sums, V* grad_x) const {
    const auto add = [&](int field, V grad) { sums[field * args_.outputs] += sum_lanes(grad); };
    V by_origin(0);
    for_packs(
        count_, KSTGP_PACK_LAMBDA(r, parts) {
          const auto by_line = term_gradient<Vec<T, parts.kCount>>(g, 1, r);
          by_line.store(grad_x + r);
          by_origin -= by_line.sum_parts();
        });
    add(kCentres, by_origin);
    const V inverse_square = T(1) / (shared_.lengthscale * shared_.lengthscale);
    for (int j = 0; j < args_.points; ++j) {
      V by_centre(0), by_lengthscale(0), by_alpha(0);
      for_packs(
          count_, KSTGP_PACK_LAMBDA(r, parts) {
            using P = Vec<T, parts.kCount>;
            const Kernel<P> kernel = repeat<parts.kCount>(kernel_);
            const P d = P::load(x_ + r) - P::repeat(shared_.centre[j]);
            const P pull = kernel.pull(d);
            const P gk = term_gradient<P>(g, j + 2, r) * P::load(terms_[j + 2] + r);
            const P push = gk * pull * P::repeat(inverse_square);
            (P::load(grad_x + r) - push).store(grad_x + r);
            by_centre += push.sum_parts();
            if (args_.kernel_grads) {
              by_lengthscale += (push * d).sum_parts();
              by_alpha -= (gk * kernel.gap(d, pull, kernel.log_base(d))).sum_parts();
            }
          });
      add(kCentres + j, by_centre);
      if (!args_.kernel_grads) continue;
      add(kLengthscale, by_lengthscale / shared_.lengthscale);
      add(kAlpha, by_alpha);
    }
  }

  const EvaluateArgs& args_;
  Index input_;
  Curve<T> shared_;
  Kernel<V> kernel_;
  const T* fields_;
  Row* terms_;
  Row x_;
  int count_ = 0;
};

template <class T, bool Backward>
void features(const EvaluateArgs& args, Tile tile, Scratch all_scratch) {
  for (Index input = tile.inputs.begin; input < tile.inputs.end; ++input) {
    Scratch scratch = all_scratch;
    FeatureBlock<T> block(args, input, scratch);
    if constexpr (Backward) {
      block.backward(tile.rows, scratch);
    } else {
      for_pieces(tile.rows, block.kVectors * kLanes<T>, [&](Range rows) { block.forward(rows); });
    }
  }
}

}  // namespace kstgp::KSTGP_TARGET
