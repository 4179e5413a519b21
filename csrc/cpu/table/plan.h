// Plans one input: its window, its spacing, the neurons too sharp for it, and whether a table pays.
#pragma once

#include "runs.h"
#include "spacing.h"
#include "window.h"

namespace kstgp::KSTGP_TARGET {

// Fills in the cells and the cost, or leaves the cells at zero where float32 or kMaxCells forbid.
inline void lay_out(Grid& grid, float widest, int fewest_cells, Index rows, Index outputs,
                    int points) {
  const float reach = larger(__builtin_fabsf(grid.low), __builtin_fabsf(grid.high));
  // Nodes far beyond the rows would round at a size that the rows' own values never have.
  const float share = (grid.high - grid.low) / fewest_cells;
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
  grid.cost = table_cost(rows, outputs, points, grid.nodes()) +
              column_cost<float>(rows, grid.sharp_neurons, points) +
              (grid.outliers ? across_cost<float>(grid.outliers, outputs, points) : 0);
}

// The cheapest grid, or one without cells if the input should stay exact. `column` holds its rows,
// followed by a vector of NaN.
KSTGP_LOOP Grid plan_grid(const EvaluateArgs& args, bool backward, const float* column, Index rows,
                          Index input, Range outputs, Scratch scratch) {
  const Index count = outputs.size();
  Spacing spacing(args, backward, input, outputs, scratch);
  const float typical_scale = __builtin_sqrtf(sampled_median(spacing.scales(), count));
  const Extent window = choose_window(column, rows, typical_scale / 6);
  Grid best{};
  if (!window.inside) return best;
  spacing.sample_sizes(column, rows, window);
  best.cost =
      args.method == Method::kTable ? __builtin_inf() : exact_cost<float>(args, rows, count);
  const double least_cost = table_cost(rows, count, args.points, kTaps);
  // Near a centre, dk/dalpha grows as the fourth power of the distance. A cubic follows that only
  // over a small share of the rows' range, however wide the kernel is.
  const int fewest_cells = backward && args.kernel_grads ? 12 : 1;
  // Each candidate gives up the sharpest neurons of the one before.
  for (float floor = 0;;) {
    const Extent served = extent(spacing.scales(), count, floor, __FLT_MAX__);
    Grid grid{window.low,           window.high,           served.low, 0, 0, 0,
              rows - window.inside, count - served.inside, 0};
    if (!served.inside ||
        least_cost + column_cost<float>(rows, grid.sharp_neurons, args.points) >= best.cost) {
      return best;
    }
    lay_out(grid, spacing.widest(grid.finest), fewest_cells, rows, count, args.points);
    if (grid.cells && grid.cost < best.cost) best = grid;
    floor = grid.finest * 1.3f + 1e-37f;
  }
}

}  // namespace kstgp::KSTGP_TARGET
