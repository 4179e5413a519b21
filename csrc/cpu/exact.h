// The exact method for summed and per-channel layers: lanes along outputs while whole vectors of
// them last, then along rows (column.h).
#pragma once

#include "column.h"
#include "cost.h"

namespace kstgp::KSTGP_TARGET {

// Consecutive rows, or those of a list.
struct Rows {
  Index first, count;
  const std::int32_t* offsets = nullptr;

  // Calls visit(r, element) with a column's element in each row of a block.
  template <class T, class Visit>
  KSTGP_INLINE void walk(Range block, T* column, Index stride, Visit visit) const {
    const int size = block.size();
    if (offsets) {
      const std::int32_t* listed = offsets + block.begin;
      for (int r = 0; r < size; ++r) visit(r, column + (first + listed[r]) * stride);
      return;
    }
    T* element = column + (first + block.begin) * stride;
    _Pragma("GCC unroll 4") for (int r = 0; r < size; ++r) visit(r, element + r * stride);
  }
};

// Passes every lane. The table method has a filter of its own that drops its sharp neurons.
struct AllCurves {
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

  void read_x(Range block, Vec<T>* x) const {
    if (!summed()) return read(args.x, block, x);
    rows.walk(block, pointer<T>(args.x) + input, args.inputs, [=](int r, T* at) { x[r] = *at; });
  }
};

template <class T, class Filter>
void across_forward(const Strip<T> strip, Filter filter) {
  const auto curve = Curve<T>::across(strip.args, strip.input, strip.outputs);
  Vec<T> x[kBlock], y[kBlock];
  for_pieces({0, strip.rows.count}, kBlock, [&](Range block) {
    strip.read_x(block, x);
    curve.evaluate(x, y, block.size());
    if (!strip.summed()) return strip.write(strip.args.y, block, y);
    strip.walk(strip.args.y, block,
               [&](int r, T* at, int lanes) { filter(curve, y[r]).add_to(at, lanes); });
  });
}

template <class T, class Filter>
void across_backward(const Strip<T> strip, Filter filter) {
  const EvaluateArgs& args = strip.args;
  const auto curve = Curve<T>::across(args, strip.input, strip.outputs);
  CurveGradient<T> gradient(args, curve);
  Vec<T> x[kBlock], g[kBlock], slopes[kBlock];
  for_pieces({0, strip.rows.count}, kBlock, [&](Range block) {
    const int count = block.size();
    strip.read_x(block, x);
    strip.read(args.y, block, g);
    for (int r = 0; r < count; ++r) g[r] = filter(curve, g[r]);
    gradient.add(x, g, slopes, count);
    if (!args.grad_x) return;
    for (int r = 0; r < count; ++r) slopes[r] *= g[r];
    if (!strip.summed()) return strip.write(args.grad_x, block, slopes);
    T totals[kBlock];
    sum_lanes_of_each(slopes, count, totals);
    strip.rows.walk(block, pointer<T>(args.grad_x) + strip.input, args.inputs,
                    [&](int r, T* at) { *at += totals[r]; });
  });
  gradient.store_across(strip.input, strip.outputs);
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
KSTGP_INLINE void exact_column(const EvaluateArgs& args, Range rows, Index input, Index output) {
  if constexpr (Backward) column_backward<T>(args, rows, input, output);
  if constexpr (!Backward) column_forward<T>(args, rows, input, output);
  cpu::report_progress(rows.size() * args.points);
}

template <class T, bool Backward>
void exact(const EvaluateArgs& args, Tile tile) {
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
      for (Index output = split; output < tile.outputs.end; ++output) {
        exact_column<T, Backward>(args, slab, input, output);
      }
    }
  });
}

}  // namespace kstgp::KSTGP_TARGET
