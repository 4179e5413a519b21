// The exact method for summed and per-channel layers: lanes along outputs while whole vectors of
// them last, then along rows (column.h).
#pragma once

#include "column.h"

namespace kstgp::KSTGP_TARGET {

// Consecutive rows, or those of a list.
struct Rows {
  Index first, count;
  const std::int32_t* offsets = nullptr;

  KSTGP_INLINE Index operator[](Index r) const { return first + (offsets ? offsets[r] : r); }
};

// Passes every lane. The table method has a filter of its own that drops its sharp neurons.
struct AllCurves {
  template <class T>
  KSTGP_INLINE Vec<T> operator()(const Curve<T>&, Vec<T> lanes) const {
    return lanes;
  }
};

template <class T>
KSTGP_INLINE void read_inputs(const EvaluateArgs& args, Rows rows, Range block, Index input,
                              Range outputs, Vec<T>* x) {
  const T* source = pointer<const T>(args.x);
  for (Index r = 0; r < block.size(); ++r) {
    const Index row = rows[block.begin + r];
    x[r] = args.layout == Layout::kSummed
               ? Vec<T>(source[row * args.inputs + input])
               : Vec<T>::load(source + row * args.outputs + outputs.begin, outputs.size());
  }
}

// `outputs` is at most one vector wide.
template <class T, class Filter>
void across_forward(const EvaluateArgs& args, Rows rows, Index input, Range outputs,
                    Filter filter) {
  const auto curve = Curve<T>::across(args, input, outputs);
  Vec<T> x[kBlock], y[kBlock];
  for_pieces({0, rows.count}, kBlock, [&](Range block) {
    read_inputs(args, rows, block, input, outputs, x);
    curve.evaluate(x, y, block.size());
    for (Index r = 0; r < block.size(); ++r) {
      T* target = pointer<T>(args.y) + rows[block.begin + r] * args.outputs + outputs.begin;
      if (args.layout == Layout::kSummed) {
        filter(curve, y[r]).add_to(target, outputs.size());
      } else {
        y[r].store(target, outputs.size());
      }
    }
  });
}

template <class T, class Filter>
void across_backward(const EvaluateArgs& args, Rows rows, Index input, Range outputs,
                     Filter filter) {
  const auto curve = Curve<T>::across(args, input, outputs);
  CurveGradient<T> gradient(args, curve);
  T* grad_x = pointer<T>(args.grad_x);
  Vec<T> x[kBlock], g[kBlock], slopes[kBlock];
  for_pieces({0, rows.count}, kBlock, [&](Range block) {
    read_inputs(args, rows, block, input, outputs, x);
    for (Index r = 0; r < block.size(); ++r) {
      const T* source = pointer<T>(args.y) + rows[block.begin + r] * args.outputs + outputs.begin;
      g[r] = filter(curve, Vec<T>::load(source, outputs.size()));
    }
    gradient.add(x, g, slopes, block.size());
    for (Index r = 0; grad_x && r < block.size(); ++r) {
      const Index row = rows[block.begin + r];
      if (args.layout == Layout::kSummed) {
        grad_x[row * args.inputs + input] += sum_lanes(g[r] * slopes[r]);
      } else {
        (g[r] * slopes[r]).store(grad_x + row * args.outputs + outputs.begin, outputs.size());
      }
    }
  });
  gradient.store_across(input, outputs);
}

template <class T, bool Backward, class Filter = AllCurves>
KSTGP_INLINE void exact_across(const EvaluateArgs& args, Rows rows, Index input, Range outputs,
                               Filter filter = {}) {
  for_pieces(outputs, kLanes<T>, [&](Range vector) {
    if constexpr (Backward) across_backward<T>(args, rows, input, vector, filter);
    if constexpr (!Backward) across_forward<T>(args, rows, input, vector, filter);
  });
}

template <class T, bool Backward>
KSTGP_INLINE void exact_column(const EvaluateArgs& args, Range rows, Index input, Index output) {
  if constexpr (Backward) column_backward<T>(args, rows, input, output);
  if constexpr (!Backward) column_forward<T>(args, rows, input, output);
}

// Costs count vectors of kernel values; the constants are each loop's measured overhead.
template <class T>
double across_cost(double rows, Index outputs, int points) {
  return ceil_div(outputs, kLanes<T>) * (rows + 3) * (points + 0.4);
}

template <class T>
double column_cost(Index rows, Index outputs, int points) {
  return outputs * (ceil_div(rows, kLanes<T>) + 5.0) * (points + 0.2 * kLanes<T>);
}

// How many of the last outputs are better served along rows.
template <class T>
Index column_count(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.inner > 1) return outputs;
  const Index rest = outputs % kLanes<T>;
  return column_cost<T>(rows, rest, args.points) < across_cost<T>(rows, rest, args.points) ? rest
                                                                                           : 0;
}

template <class T>
double exact_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  const Index columns = column_count<T>(args, rows, outputs);
  return across_cost<T>(rows, outputs - columns, args.points) +
         column_cost<T>(rows, columns, args.points);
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
