// Lanes along rows: one curve applied to a strided column. It serves narrow layers, the outputs
// left over after whole vectors, channels that are not innermost, and the table's sharp neurons.
#pragma once

#include "loops.h"

namespace kstgp::KSTGP_TARGET {

// One channel of an array [rows / inner, channels, inner].
template <class T>
class Column {
 public:
  Column(Address array, Index channels, Index channel, Index inner = 1)
      : base_(array ? pointer<T>(array) + channel * inner : nullptr),
        inner_(inner),
        stride_(channels * inner) {}

  bool wanted() const { return base_ != nullptr; }

  // Returns the number of vectors. The last one is filled up with `rest`.
  int read(Range rows, Vec<T>* block, T rest) const {
    const int vectors = ceil_div(rows.size(), kLanes<T>);
    block[vectors - 1] = Vec<T>(rest);
    walk(rows, block->lanes(), [](T& element, T& lane) { lane = element; });
    return vectors;
  }

  void write(Range rows, Vec<T>* block, bool add) const {
    if (add) return walk(rows, block->lanes(), [](T& element, T& lane) { element += lane; });
    walk(rows, block->lanes(), [](T& element, T& lane) { element = lane; });
  }

 private:
  template <class Move>
  KSTGP_INLINE void walk(Range rows, T* __restrict lanes, Move move) const {
    if (inner_ == 1 && stride_ != 1) {
      T* element = base_ + rows.begin * stride_;
      const Index count = rows.size();
      KSTGP_UNROLL for (Index r = 0; r < count; ++r) move(element[r * stride_], lanes[r]);
      return;
    }
    const Index run_length = stride_ == inner_ ? rows.end : inner_;  // One channel is one run.
    T* run = base_ + rows.begin / run_length * stride_;
    Index skip = rows.begin % run_length;
    for (Index left = rows.size(); left > 0; run += stride_, skip = 0) {
      const Index count = smaller(left, run_length - skip);
      for (Index r = 0; r < count; ++r) move(run[skip + r], lanes[r]);
      lanes += count;
      left -= count;
    }
  }

  T* base_;
  Index inner_, stride_;
};

// The columns that one neuron reads and writes.
template <class T>
struct NeuronColumns {
  bool summed;
  Column<T> x, y, grad_x, factors;

  NeuronColumns(const EvaluateArgs& args, Index input, Index output)
      : summed(args.layout == Layout::kSummed),
        x(args.x, summed ? args.inputs : args.outputs, summed ? input : output, args.inner),
        y(args.y, args.outputs, output, args.inner),
        grad_x(args.grad_x, summed ? args.inputs : args.outputs, summed ? input : output,
               args.inner),
        factors(args.row_factors, args.inputs, input) {}

  Lines<T> factor_lines(Range block, Vec<T>* spare) const {
    if (!factors.wanted()) return Loops<T>::ones();
    factors.read(block, spare, 0);
    return spare;
  }
};

template <class T>
void column_forward(const EvaluateArgs& args, Range rows, Index input, Index output) {
  const auto curve = Curve<T>::single(args, input, output);
  const NeuronColumns<T> columns(args, input, output);
  const Loops<T> loops(curve);
  Vec<T> x[kBlock], y[kBlock], v[kBlock];
  for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
    loops.values(x, Output<T>::set(y), columns.x.read(block, x, 0), columns.factor_lines(block, v));
    columns.y.write(block, y, columns.summed);
  });
}

template <class T>
void column_backward(const EvaluateArgs& args, Range rows, Index input, Index output) {
  const auto curve = Curve<T>::single(args, input, output);
  const NeuronColumns<T> columns(args, input, output);
  const Loops<T> loops(curve);
  GradientSum<T> sum(args.points);
  Vec<T> x[kBlock], g[kBlock], grad_x[kBlock], v[kBlock];
  for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
    const int count = columns.x.read(block, x, 0);
    columns.y.read(block, g, 0);
    sum.add([&](Fields<T>& sums) {
      loops.template gradient<RowResult::kGradient>(x, g, Output<T>::set(grad_x), count,
                                                    args.kernel_grads, sums,
                                                    columns.factor_lines(block, v));
    });
    if (columns.grad_x.wanted()) columns.grad_x.write(block, grad_x, columns.summed);
  });
  sum.store_single(args, input, output);
}

}  // namespace kstgp::KSTGP_TARGET
