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

  // This is a contiguous copy, or with null no column.
  explicit Column(T* copy) : base_(copy), inner_(1), stride_(1) {}

  bool wanted() const { return base_ != nullptr; }

  // Gives the rows as vectors, of which the last is filled up with zeros.
  Lines<T> read(Range rows, Vec<T>* spare) const {
    if (is_in_place(rows)) return {base_ + rows.begin, kLanes<T>};
    spare[ceil_div(rows.size(), kLanes<T>) - 1] = Vec<T>(0);
    walk(rows, spare->lanes(), [](T& element, T& lane) { lane = element; });
    return spare;
  }

  // Calls fill(Output), and sets the rows to its result or adds that to them.
  template <class Fill>
  KSTGP_INLINE void write(Range rows, Vec<T>* spare, bool add, Fill fill) const {
    const bool in_place = wanted() && is_in_place(rows);
    const Lines<T> lines = in_place ? Lines<T>(base_ + rows.begin, kLanes<T>) : Lines<T>(spare);
    fill(in_place && add ? Output<T>::add(lines) : Output<T>::set(lines));
    if (in_place || !wanted()) return;
    if (add) return walk(rows, spare->lanes(), [](T& element, T& lane) { element += lane; });
    walk(rows, spare->lanes(), [](T& element, T& lane) { element = lane; });
  }

 private:
  bool is_in_place(Range rows) const { return stride_ == inner_ && rows.size() % kLanes<T> == 0; }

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

  // These are contiguous copies of a summed layer's columns.
  NeuronColumns(T* of_x, T* of_y, T* of_grad_x, T* of_factors)
      : summed(true), x(of_x), y(of_y), grad_x(of_grad_x), factors(of_factors) {}

  Lines<T> factor_lines(Range block, Vec<T>* spare) const {
    return factors.wanted() ? factors.read(block, spare) : Loops<T>::ones();
  }
};

template <class T>
void column_forward(const EvaluateArgs& args, const NeuronColumns<T>& columns, Range rows,
                    Index input, Index output) {
  const auto curve = Curve<T>::single(args, input, output);
  const Loops<T> loops(curve);
  Vec<T> x[kBlock], y[kBlock], v[kBlock];
  for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
    columns.y.write(block, y, columns.summed, [&](Output<T> out) {
      loops.values(columns.x.read(block, x), out, ceil_div(block.size(), kLanes<T>),
                   columns.factor_lines(block, v));
    });
  });
}

template <class T>
void column_backward(const EvaluateArgs& args, const NeuronColumns<T>& columns, Range rows,
                     Index input, Index output) {
  const auto curve = Curve<T>::single(args, input, output);
  const Loops<T> loops(curve);
  GradientSum<T> sum(args.points);
  Vec<T> x[kBlock], g[kBlock], grad_x[kBlock], v[kBlock];
  for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
    columns.grad_x.write(block, grad_x, columns.summed, [&](Output<T> out) {
      sum.add([&](Fields<T>& sums) {
        loops.template gradient<RowResult::kGradient>(
            columns.x.read(block, x), columns.y.read(block, g), out,
            ceil_div(block.size(), kLanes<T>), args.kernel_grads, sums,
            columns.factor_lines(block, v));
      });
    });
  });
  sum.store_single(args, input, output);
}

}  // namespace kstgp::KSTGP_TARGET
