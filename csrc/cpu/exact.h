// The exact method for summed and per-channel layers: lanes along outputs while whole vectors of
// them last, then along rows (column.h).
#pragma once

#include "column.h"
#include "column_copies.h"
#include "cost.h"

namespace kstgp::KSTGP_TARGET {

// Consecutive rows, or those of a list.
struct Rows {
  Index first, count;
  const std::uint16_t* offsets = nullptr;

  // Calls visit(r, element) with a column's element in each row of a block.
  template <class T, class Visit>
  KSTGP_INLINE void walk(Range block, T* column, Index stride, Visit visit) const {
    const int size = block.size();
    if (offsets) {
      const std::uint16_t* listed = offsets + block.begin;
      for (int r = 0; r < size; ++r) visit(r, column + (first + listed[r]) * stride);
      return;
    }
    T* element = column + (first + block.begin) * stride;
    _Pragma("GCC unroll 4") for (int r = 0; r < size; ++r) visit(r, element + r * stride);
  }
};

// Passes every lane. The table method has a filter of its own that drops its sharp neurons.
struct AllCurves {
  static constexpr bool kPassesAll = true;

  template <class T>
  KSTGP_INLINE Vec<T> operator()(const Curve<T>&, Vec<T> lanes) const {
    return lanes;
  }
};

// The columns of at most one vector of outputs, in an array [rows, outputs].
template <class T>
struct Strip {
  const EvaluateArgs& args;
  Rows rows;
  Index input;
  Range outputs;

  KSTGP_INLINE bool summed() const { return args.layout == Layout::kSummed; }

  // Calls visit(r, first element, lanes); whole vectors get a loop of their own.
  template <class Visit>
  KSTGP_INLINE void walk(Address array, Range block, Visit visit) const {
    T* column = pointer<T>(array) + outputs.begin;
    const int lanes = outputs.size();
    if (lanes == kLanes<T>) {
      rows.walk(block, column, args.outputs, [&](int r, T* at) { visit(r, at, kLanes<T>); });
    } else {
      rows.walk(block, column, args.outputs, [&](int r, T* at) { visit(r, at, lanes); });
    }
  }

  void read(Address array, Range block, Vec<T>* target) const {
    walk(array, block, [=](int r, const T* at, int lanes) { target[r] = Vec<T>::load(at, lanes); });
  }

  void write(Address array, Range block, const Vec<T>* source) const {
    walk(array, block, [=](int r, T* at, int lanes) { source[r].store(at, lanes); });
  }

  // Whether the strip is whole vectors in consecutive rows, which the loops can use in place.
  KSTGP_INLINE bool is_whole() const { return !rows.offsets && outputs.size() == kLanes<T>; }

  KSTGP_INLINE Lines<T> lines(Address array, Range block) const {
    return {pointer<T>(array) + (rows.first + block.begin) * args.outputs + outputs.begin,
            args.outputs};
  }

  // The block's values of x, which are copied to `spare` unless they can be used in place.
  Lines<T> x_lines(Range block, Vec<T>* spare) const {
    if (!summed() && is_whole()) return lines(args.x, block);
    if (summed()) return input_lines(args.x, block, spare);
    read(args.x, block, spare);
    return spare;
  }

  Lines<T> factor_lines(Range block, Vec<T>* spare) const {
    return args.row_factors ? input_lines(args.row_factors, block, spare) : Loops<T>::ones();
  }

  // Fills every lane with this input's element of an array [rows, inputs].
  KSTGP_INLINE Lines<T> input_lines(Address array, Range block, Vec<T>* spare) const {
    rows.walk(block, pointer<T>(array) + input, args.inputs, [=](int r, T* at) { spare[r] = *at; });
    return spare;
  }
};

template <class T, class Filter>
void across_forward(const Strip<T> strip, Filter filter) {
  const EvaluateArgs& args = strip.args;
  const auto curve = Curve<T>::across(args, strip.input, strip.outputs);
  const Loops<T> loops(curve);
  const bool in_place = Filter::kPassesAll && strip.is_whole();
  Vec<T> x[kBlock], y[kBlock], v[kBlock];
  for_pieces({0, strip.rows.count}, kBlock, [&](Range block) {
    const Lines<T> rows = strip.x_lines(block, x), factors = strip.factor_lines(block, v);
    if (in_place) {
      const Lines<T> own = strip.lines(args.y, block);
      return loops.values(rows, strip.summed() ? Output<T>::add(own) : Output<T>::set(own),
                          block.size(), factors);
    }
    loops.values(rows, Output<T>::set(y), block.size(), factors);
    if (!strip.summed()) return strip.write(args.y, block, y);
    strip.walk(args.y, block,
               [&](int r, T* at, int lanes) { filter(curve, y[r]).add_to(at, lanes); });
  });
}

template <class T, class Filter>
void across_backward(const Strip<T> strip, Filter filter) {
  const EvaluateArgs& args = strip.args;
  const auto curve = Curve<T>::across(args, strip.input, strip.outputs);
  const Loops<T> loops(curve);
  const bool in_place = Filter::kPassesAll && strip.is_whole();
  const bool writes_in_place = in_place && !strip.summed() && args.grad_x;
  GradientSum<T> sum(args.points);
  Vec<T> x[kBlock], g[kBlock], grad_x[kBlock], v[kBlock];
  for_pieces({0, strip.rows.count}, kBlock, [&](Range block) {
    const int count = block.size();
    if (!in_place) {
      strip.read(args.y, block, g);
      for (int r = 0; r < count; ++r) g[r] = filter(curve, g[r]);
    }
    sum.add([&](Fields<T>& sums) {
      loops.template gradient<RowResult::kGradient>(
          strip.x_lines(block, x), in_place ? strip.lines(args.y, block) : g,
          Output<T>::set(writes_in_place ? strip.lines(args.grad_x, block) : grad_x), count,
          args.kernel_grads, sums, strip.factor_lines(block, v));
    });
    if (!args.grad_x || writes_in_place) return;
    if (!strip.summed()) return strip.write(args.grad_x, block, grad_x);
    T totals[kBlock];
    sum_lanes_of_each(grad_x, count, totals);
    strip.rows.walk(block, pointer<T>(args.grad_x) + strip.input, args.inputs,
                    [&](int r, T* at) { *at += totals[r]; });
  });
  sum.store_across(args, strip.input, strip.outputs);
}

template <class T, bool Backward, class Filter = AllCurves>
KSTGP_INLINE void exact_across(const EvaluateArgs& args, Rows rows, Index input, Range outputs,
                               Filter filter = {}) {
  for_pieces(outputs, kLanes<T>, [&](Range vector) {
    if constexpr (Backward) across_backward<T>({args, rows, input, vector}, filter);
    if constexpr (!Backward) across_forward<T>({args, rows, input, vector}, filter);
    cpu::report_progress((rows.count + 4) * kLanes<T> * args.points);
  });
}

template <class T, bool Backward>
KSTGP_INLINE void exact_column(const EvaluateArgs& args, const NeuronColumns<T>& columns,
                               Range rows, Index input, Index output) {
  if constexpr (Backward) column_backward<T>(args, columns, rows, input, output);
  if constexpr (!Backward) column_forward<T>(args, columns, rows, input, output);
  cpu::report_progress(rows.size() * args.points);
}

// Serves a tile with lanes along the rows. Picking a column out of a matrix takes longer than the
// arithmetic, so a summed layer, whose neurons share their columns, copies each of them once.
template <class T, bool Backward>
void exact_columns(const EvaluateArgs& args, Tile tile, Scratch scratch) {
  const auto for_neurons = [&](Range inputs, auto visit) {
    for (Index input = inputs.begin; input < inputs.end; ++input) {
      for (Index output = tile.outputs.begin; output < tile.outputs.end; ++output)
        visit(input, output);
    }
  };
  const Index column_bytes = ColumnCopies<T>::stride(tile.rows) * sizeof(T) + 128;
  const Index chunk = smaller((scratch.left() / column_bytes - tile.outputs.size()) / 3, kLanes<T>);
  if (args.layout != Layout::kSummed || chunk < 1 || !tile.outputs.size()) {
    return for_neurons(tile.inputs, [&](Index input, Index output) {
      exact_column<T, Backward>(args, {args, input, output}, tile.rows, input, output);
    });
  }
  const ColumnCopies<T> y(tile.rows, tile.outputs, args.outputs, scratch);
  Backward ? y.read(args.y) : y.clear();
  for_pieces(tile.inputs, chunk, [&](Range inputs) {
    Scratch spare = scratch;
    const auto copies = [&] { return ColumnCopies<T>(tile.rows, inputs, args.inputs, spare); };
    const ColumnCopies<T> x = copies(), grad_x = copies(), factors = copies();
    x.read(args.x);
    if (args.row_factors) factors.read(args.row_factors);
    if (args.grad_x) grad_x.clear();
    for_neurons(inputs, [&](Index input, Index output) {
      const NeuronColumns<T> columns(x.of(input), y.of(output),
                                     args.grad_x ? grad_x.of(input) : nullptr,
                                     args.row_factors ? factors.of(input) : nullptr);
      exact_column<T, Backward>(args, columns, {0, tile.rows.size()}, input, output);
    });
    if (args.grad_x) grad_x.add_to(args.grad_x);
  });
  if (!Backward) y.add_to(args.y);
}

template <class T, bool Backward>
void exact(const EvaluateArgs& args, Tile tile, Scratch scratch) {
  // A slab of rows stays in cache across the inputs and outputs. The backward adds each slab's
  // gradient in plain arithmetic, so it keeps their number small.
  const Index slab_inner = args.inner > 1 ? 64 * kBlock * kLanes<T> : 0;
  const Index slab_cached = args.outputs < kLanes<T> ? 4096 : args.outputs <= 256 ? 256 : kBlock;
  const Index slab_size =
      larger(larger(slab_cached, slab_inner), Backward ? ceil_div(tile.rows.size(), 256) : 0);
  for_pieces(tile.rows, slab_size, [&](Range slab) {
    const Index split = tile.outputs.end - column_count<T>(args, slab.size(), tile.outputs.size());
    for (Index input = tile.inputs.begin; input < tile.inputs.end; ++input) {
      exact_across<T, Backward>(args, {slab.begin, slab.size()}, input,
                                {tile.outputs.begin, split});
    }
    exact_columns<T, Backward>(args, {slab, tile.inputs, {split, tile.outputs.end}}, scratch);
  });
}

}  // namespace kstgp::KSTGP_TARGET
