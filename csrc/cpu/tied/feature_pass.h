// The features alone, for the layout kFeatures, and their gradient.
#pragma once

#include "columns.h"
#include "features.h"

namespace kstgp::KSTGP_TARGET {

template <class T>
class FeaturePass {
 public:
  using V = Vec<T>;

  FeaturePass(const EvaluateArgs& args, bool backward, Scratch scratch)
      : args_(args),
        backward_(backward),
        maker_({args.curves, args.points, int(args.outputs), args.cauchy, cpu::FeatureSet::kAll,
                args.order},
               kMostPanelRows, backward, scratch),
        x_(Panel<T>::take(scratch, kChunkInputs, kMostPanelRows)),
        factors_(Panel<T>::take(scratch, kChunkInputs, kMostPanelRows)),
        grad_x_(Panel<T>::take(scratch, kChunkInputs, kMostPanelRows)),
        features_(Panel<T>::take(scratch, args.outputs, kMostPanelRows)),
        sums_(scratch.take<double>(kChunkInputs * maker_.sum_count())) {}

  // It sets y or x's gradient, and adds to the curves' gradient.
  void run(Tile tile) {
    const Index sum_count = args_.grad_curves ? maker_.sum_count() : 0;
    for_pieces(tile.inputs, kChunkInputs, [&](Range chunk) {
      for (Index k = 0; k < chunk.size() * sum_count; ++k) sums_[k] = 0;
      for_pieces(tile.rows, kMostPanelRows, [&](Range rows) { run_block(rows, chunk); });
      for (Index i = 0; sum_count && i < chunk.size(); ++i) {
        maker_.store(sums_ + i * sum_count, args_.grad_curves, chunk.begin + i);
      }
    });
  }

 private:
  static constexpr Index kChunkInputs = 16;  // They fill a cache line of x.

  void run_block(Range rows, Range chunk) {
    const PatchRows<T> matrix({args_.inputs, {1, 1, 1, 1}, {1, 1, 1, 1}}, rows);
    const int vectors = ceil_div(rows.size(), V::kSize);
    matrix.read(args_.x, chunk, x_);
    if (args_.row_factors) matrix.read(args_.row_factors, chunk, factors_);
    for (Index i = 0; i < chunk.size(); ++i) {
      const Index input = chunk.begin + i;
      T* y = pointer<T>(args_.y) + input * args_.outputs * args_.rows + rows.begin;
      const V* factors = args_.row_factors ? factors_[i] : nullptr;
      // Whole, aligned vectors are used where they lie.
      const bool in_place =
          (Address(y) | args_.rows * sizeof(T) | rows.size() * sizeof(T)) % sizeof(V) == 0;
      const Panel<T> features =
          in_place ? Panel<T>{reinterpret_cast<V*>(y), args_.rows / V::kSize} : features_;
      maker_.evaluate(input, x_[i], vectors, backward_ ? Panel<T>{} : features, factors);
      if (!backward_ && !in_place) unpack(features, y, args_.rows, args_.outputs, rows.size());
      if (!backward_) continue;
      if (!in_place) pack(y, args_.rows, features, args_.outputs, rows.size());
      double* sums = args_.grad_curves ? sums_ + i * maker_.sum_count() : nullptr;
      maker_.backward(features, grad_x_[i], sums, args_.kernel_grads);
    }
    if (args_.grad_x) {
      transpose<false>(grad_x_.elements(), grad_x_.element_stride(),
                       pointer<T>(args_.grad_x) + rows.begin * args_.inputs + chunk.begin,
                       args_.inputs, chunk.size(), rows.size());
    }
    cpu::report_progress(rows.size() * chunk.size() * args_.points);
  }

  const EvaluateArgs& args_;
  const bool backward_;
  Features<T> maker_;
  const Panel<T> x_, factors_, grad_x_, features_;
  double* const sums_;
};

}  // namespace kstgp::KSTGP_TARGET
