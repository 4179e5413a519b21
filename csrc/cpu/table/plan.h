// Plans one input: its window, its cells, the neurons too sharp for them, and whether a table pays.
#pragma once

#include "spacing.h"
#include "window.h"

namespace kstgp::KSTGP_TARGET {

// The variable for cells that widen beyond all of an input's control points, where that is safe.
// They begin to widen at about the distance of the farthest poles, so the steep tails of a large
// alpha have died away by then. Float32 must be able to place the nodes.
inline Widening widening_for(const EvaluateArgs& args, Index input, Range outputs) {
  const float infinity = __builtin_inff();
  Floats first(infinity), last(-infinity), width(0);
  for_pieces(outputs, kFloatLanes, [&](Range vector) {
    const auto curve = Curve<float>::across(args, input, vector);
    for (int j = 0; j < curve.points; ++j) {
      first = at_most(curve.centre[j], first), last = at_least(curve.centre[j], last);
    }
    width = at_least(square(curve.lengthscale) * at_least(curve.alpha, 1.0f), width);
  });
  const float low = least_lane(first), half = (-least_lane(-last) - low) / 2;
  const float reach = 1.2f * half + 2.2f * __builtin_sqrtf(-least_lane(-width));
  const bool safe = reach > 1e-15f && reach < 1e16f && __builtin_fabsf(low + half) <= 2 * reach;
  return safe ? Widening{low + half, reach, half / reach} : Widening{};
}

class Planner {
 public:
  // `column` holds the input's rows, followed by a vector of NaN.
  Planner(const EvaluateArgs& args, Passes passes, const float* column, Index rows, Index input,
          Range outputs, Scratch& scratch)
      : args_(args),
        column_(column),
        rows_(rows),
        input_(input),
        outputs_(outputs),
        // Near a centre, dk/dalpha grows as the fourth power of the distance. A cubic follows that
        // only over a small share of the rows' range, however wide the kernel is.
        fewest_cells_(args.kernel_grads ? 12 : 1),
        spacing_(args, passes, input, outputs, scratch),
        usual_spacing_(__builtin_sqrtf(sampled_median(spacing_.scales(), outputs.size())) / 5 /
                       (1 + kRefinementPerOrder * args.order)),
        all_(extent(column, rows, -__FLT_MAX__, __FLT_MAX__)) {}

  Grid even_grid() {
    const Extent window = choose_window(column_, rows_, outputs_.size(), all_, usual_spacing_);
    if (window.inside) spacing_.sample_sizes(column_, rows_, window.low, window.high);
    return cheapest(window, {});
  }

  // It has no cells where an even grid is likely to be cheaper. Otherwise `widened` gets the rows
  // in its variable.
  Grid widening_grid(float* widened) {
    const float even_cells = (all_.high - all_.low) / usual_spacing_;
    if (args_.kernel_grads || !(even_cells > 5 * args_.points)) return {};
    const Widening widening = widening_for(args_, input_, outputs_);
    if (!widening) return {};
    const float width = widening.cell_width(usual_spacing_);
    const Floats ends = widening.variable(pair(all_.low, all_.high));
    const float cells = (ends.lanes()[1] - ends.lanes()[0]) / width;
    if (node_cost(args_, true) * (cells + kTaps) >= node_cost(args_, false) * (even_cells + kTaps))
      return {};

    for (Index r = 0; r < rows_; r += kFloatLanes)
      widening.variable(Floats::load(column_ + r)).store(widened + r);
    Floats(__builtin_nanf("")).store(widened + rows_);
    const Extent window = choose_window(widened, rows_, outputs_.size(),
                                        extent(widened, rows_, -__FLT_MAX__, __FLT_MAX__), width);
    if (!window.inside) return {};
    const Floats range = widening.position(pair(window.low, window.high));
    spacing_.sample_sizes(column_, rows_, range.lanes()[0], range.lanes()[1]);
    return cheapest(window, widening);
  }

 private:
  static Floats pair(float first, float second) {
    Floats both(first);
    both.lanes()[1] = second;
    return both;
  }

  // Each candidate gives up the sharpest neurons of the one before. The result has no cells if the
  // exact method is cheaper than all of them.
  Grid cheapest(Extent window, Widening widening) const {
    const Index count = outputs_.size();
    Grid best{};
    if (!window.inside) return best;
    best.cost =
        args_.method == Method::kTable ? __builtin_inf() : exact_cost<float>(args_, rows_, count);
    const double least_cost = table_cost(args_, rows_, count, kTaps, bool(widening));
    for (float floor = 0;;) {
      const Extent served = extent(spacing_.scales(), count, floor, __FLT_MAX__);
      const Index sharp = count - served.inside;
      if (!served.inside || least_cost + column_cost<float>(args_, rows_, sharp) >= best.cost)
        return best;
      Grid grid{widening, window.low, window.high,           served.low, 0,
                0,        0,          rows_ - window.inside, sharp,      0};
      const float widest = spacing_.widest(grid.finest, bool(widening));
      if (widening && !widest) return {};  // An even grid may still serve these neurons.
      lay_out(grid, widening ? widening.cell_width(widest) : widest);
      if (grid.cells && grid.cost < best.cost) best = grid;
      floor = grid.finest * 1.3f + 1e-37f;
    }
  }

  // Fills in the cells and the cost, or leaves the cells at zero where float32 or kMaxCells forbid.
  void lay_out(Grid& grid, float widest) const {
    const float reach = larger(__builtin_fabsf(grid.low), __builtin_fabsf(grid.high));
    // Nodes far beyond the rows would round at a size that the rows' own values never have.
    const float share = (grid.high - grid.low) / fewest_cells_;
    float spacing = smaller(widest, larger(share, larger(reach, widest / 32) * 0x1p-15f));
    // A spacing of six significant bits, times an index of 17, makes every node an exact float32.
    std::uint32_t bits;
    __builtin_memcpy(&bits, &spacing, sizeof bits);
    bits &= ~((1u << 18) - 1);
    __builtin_memcpy(&spacing, &bits, sizeof bits);
    if (!(spacing > 1e-15f && spacing < 1e15f && reach < 0x1p17f * spacing)) return;
    const double first = __builtin_floor(grid.low / double(spacing));
    const double last = __builtin_floor(grid.high / double(spacing));
    if (last - first >= kMaxCells) return;
    grid.spacing = spacing;
    grid.first_cell = int(first);
    grid.cells = int(last - first) + 1;
    grid.cost = table_cost(args_, rows_, outputs_.size(), grid.nodes(), bool(grid.widening)) +
                column_cost<float>(args_, rows_, grid.sharp_neurons) +
                (grid.outliers ? across_cost<float>(args_, grid.outliers, outputs_.size()) : 0);
  }

  const EvaluateArgs& args_;
  const float* column_;
  Index rows_, input_;
  Range outputs_;
  int fewest_cells_;
  Spacing spacing_;
  float usual_spacing_;
  Extent all_;
};

// The cheapest grid, or one without cells if the input should stay exact.
KSTGP_LOOP Grid plan_grid(const EvaluateArgs& args, Passes passes, const float* column,
                          float* widened, Index rows, Index input, Range outputs, Scratch scratch) {
  Planner planner(args, passes, column, rows, input, outputs, scratch);
  const Grid grid = planner.widening_grid(widened);
  return grid.cells ? grid : planner.even_grid();
}

}  // namespace kstgp::KSTGP_TARGET
