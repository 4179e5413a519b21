// Chooses one input's grid: its window from the rows, its spacing from the neurons, and whether a
// table pays at all. Rows outside the window and neurons too sharp for the spacing stay exact.
#pragma once

#include "exact.h"

namespace kstgp::KSTGP_TARGET {

using Floats = Vec<float>;
constexpr int kFloatLanes = kLanes<float>;

constexpr int kTaps = 8;  // nodes that shape one cell's cubic
constexpr int kMaxCells = 1024;
constexpr Index kFewestTableRows = 16;

// Cells per finest scale. The forward's error then stays near float32's own rounding for any
// weights. The backward has tolerances ten times as wide, and interpolates exact derivatives.
constexpr float cells_per_scale(bool backward) { return backward ? 5.5f : 8.0f; }

// The square of the shortest distance over which a curve changes: the lengthscale, or the distance
// to the kernel's complex poles (small alpha), or the decay length of its tails (large alpha; they
// underflow before they get shorter than the floor). No sum appears, so no fused multiply-add can
// make two call sites disagree about a neuron.
KSTGP_INLINE Floats squared_scale(Floats lengthscale, Floats alpha) {
  const Floats tails = at_least(12.5f / alpha, Floats(1.0f / 32));
  return lengthscale * lengthscale * at_most(at_most(2.0f * alpha, tails), Floats(1));
}

struct Grid {
  float low, high;  // the rows it serves
  float finest;     // the neurons it serves have at least this squared scale
  float spacing;    // cell c spans [first_cell + c, first_cell + c + 1] * spacing
  int first_cell;
  int cells;  // 0: the whole input stays exact
  Index outliers, sharp_neurons;
  double cost;

  int nodes() const { return cells + kTaps - 1; }
  float node(int index) const { return float(first_cell + index - (kTaps / 2 - 1)) * spacing; }

  // As a filter of exact.h: zero in the lanes of sharp neurons.
  KSTGP_INLINE Floats operator()(const Curve<float>& curve, Floats lanes) const {
    return select(Floats(finest) <= squared_scale(curve.lengthscale, curve.alpha), lanes, 0.0f);
  }
};

// `target` needs room for whole vectors.
inline void squared_scales(const EvaluateArgs& args, Index input, Range outputs, float* target) {
  for_pieces(outputs, kFloatLanes, [&](Range vector) {
    const float* fields = fields_of<float>(args, args.curves, input, vector.begin);
    squared_scale(Floats::load(fields + kLengthscale * args.outputs, vector.size(), 1),
                  Floats::load(fields + kAlpha * args.outputs, vector.size(), 1))
        .store(target + (vector.begin - outputs.begin));
  });
}

class GridPlanner {
 public:
  // `column` holds the input's rows, filled up to whole vectors with NaN.
  GridPlanner(const EvaluateArgs& args, bool backward, const float* column, Index rows, Index input,
              Range outputs, Scratch scratch)
      : args_(args),
        density_(cells_per_scale(backward)),
        column_(column),
        rows_(rows),
        outputs_(outputs.size()),
        scales_(scratch.take<float>(outputs_ + kFloatLanes)) {
    squared_scales(args, input, outputs, scales_);
    Floats(__builtin_nanf("")).store(scales_ + outputs_);
  }

  // The cheapest grid, or one without cells where none can serve.
  Grid best_grid() const {
    Grid window = choose_window();
    Grid best{};
    if (!(window.low <= window.high)) return best;
    // Each candidate gives up the sharpest neurons of the one before.
    for (float floor = 0; window.sharp_neurons < outputs_; floor = window.finest * 1.15f + 1e-37f) {
      window.finest = smallest_scale_from(floor, window.sharp_neurons);
      if (best.cells && sharp_cost(window.sharp_neurons) + row_cost() >= best.cost) break;
      const Grid candidate = lay_out(window);
      if (candidate.cells && (!best.cells || candidate.cost < best.cost)) best = candidate;
    }
    return best;
  }

  // What the table costs besides its nodes and what it leaves to the exact kernel.
  static double row_cost(Index rows, Index outputs) {
    return 60 + rows * (0.75 + 0.25 * ceil_div(outputs, kFloatLanes));
  }

  // A node costs its kernel values and its share of the stencil.
  static double node_cost(double nodes, Index outputs, int points) {
    return across_cost<float>(nodes, outputs, points + 2);
  }

 private:
  double row_cost() const { return row_cost(rows_, outputs_); }
  double sharp_cost(Index neurons) const {
    return column_cost<float>(rows_, neurons, args_.points);
  }

  struct Extent {
    float low, high;
    Index inside;
  };

  // The range and number of the values in [low, high].
  static Extent extent(const float* values, Index count, float low, float high) {
    const float infinity = __builtin_inff();
    Floats least(infinity), most(-infinity), inside(0);
    for (Index k = 0; k < count; k += kFloatLanes) {
      const Floats value = Floats::load(values + k);
      const Floats kept =
          select(value <= high, select(Floats(low) <= value, value, infinity), infinity);
      const auto is_kept = kept < infinity;
      least = at_most(kept, least);
      most = at_least(select(is_kept, kept, -infinity), most);
      inside += select(is_kept, Floats(1), 0.0f);
    }
    Extent result{infinity, -infinity, Index(sum_lanes(inside))};
    for (int lane = 0; lane < kFloatLanes; ++lane) {
      result.low = smaller(result.low, least.lanes()[lane]);
      result.high = larger(result.high, most.lanes()[lane]);
    }
    return result;
  }

  float smallest_scale_from(float floor, Index& below) const {
    const Extent served = extent(scales_, outputs_, floor, __FLT_MAX__);
    below = outputs_ - served.inside;
    return served.low;
  }

  // The middle of a few evenly spread finite values, which outliers cannot drag away.
  static float sampled_median(const float* values, Index count) {
    constexpr int kSample = 9;
    float sample[kSample];
    int size = 0;
    for (int k = 0; k < kSample; ++k) {
      const float value = values[k * count / kSample];
      if (__builtin_isfinite(value)) sample[size++] = value;
    }
    for (int k = 0; k < size; ++k) {
      int below = 0, equal = 0;
      for (int other = 0; other < size; ++other) {
        below += sample[other] < sample[k];
        equal += sample[other] == sample[k];
      }
      if (below <= size / 2 && size / 2 < below + equal) return sample[k];
    }
    return 0;
  }

  // A node costs about as much as an exact row, so the window is the stretch in which the rows
  // outnumber the nodes by the most.
  Grid choose_window() const {
    Extent window = extent(column_, rows_, -__FLT_MAX__, __FLT_MAX__);
    const float scale = 0.75f * __builtin_sqrtf(sampled_median(scales_, outputs_));
    const float cells = (window.high - window.low) * density_ / scale;
    if (window.inside && scale > 0 && !(cells <= smaller(rows_ / 24.0f, kMaxCells / 2))) {
      constexpr int kCellsPerBin = 4, kBins = kMaxCells / 2 * 3 / 2 / kCellsPerBin;
      const float width = kCellsPerBin * scale / density_;
      const float middle = sampled_median(column_, rows_);
      const float origin = larger(window.low, middle - (kBins / 2) * width);
      const int bins = int(smaller((window.high - origin) / width + 1, kBins));
      int counts[kBins + 2];
      histogram(origin, width, larger(bins, 1), counts);
      int best_gain = -kCellsPerBin, gain = 0, start = 0, first = 0, last = 0;
      for (int bin = 0; bin < bins; ++bin) {
        if (gain <= 0) gain = 0, start = bin;
        gain += counts[bin + 1] - kCellsPerBin;
        if (gain > best_gain) best_gain = gain, first = start, last = bin;
      }
      window = extent(column_, rows_, origin + first * width, origin + (last + 1) * width);
    }
    Grid grid{};
    grid.low = window.low;
    grid.high = window.high;
    grid.outliers = rows_ - window.inside;
    return grid;
  }

  // counts[1 + b] is bin b; the two ends collect what lies outside, and NaN.
  void histogram(float origin, float width, int bins, int* counts) const {
    for (int bin = 0; bin < bins + 2; ++bin) counts[bin] = 0;
    for (Index r = 0; r < rows_; r += kFloatLanes) {
      const Floats place = (Floats::load(column_ + r) - origin) * (1 / width) + 1.0f;
      const Floats clamped = at_least(at_most(place, float(bins + 1)), 0.0f);
      const auto bin = __builtin_convertvector(clamped.part[0], Native<float>::Signed);
      for (int lane = 0; lane < kFloatLanes; ++lane) ++counts[bin[lane]];
    }
  }

  Grid lay_out(Grid grid) const {
    const float reach = larger(__builtin_fabsf(grid.low), __builtin_fabsf(grid.high));
    const float widest = __builtin_sqrtf(grid.finest) / density_;
    // Nodes far beyond the rows would round at a size that the rows' own values never have.
    float spacing =
        smaller(widest, larger(grid.high - grid.low, larger(reach, widest / 32) * 0x1p-15f));
    // A spacing of six significant bits, times an index of 17, makes every node an exact float32.
    std::uint32_t bits;
    __builtin_memcpy(&bits, &spacing, sizeof bits);
    bits &= ~((1u << 18) - 1);
    __builtin_memcpy(&spacing, &bits, sizeof bits);
    const double first = __builtin_floor(grid.low / double(spacing));
    const double last = __builtin_floor(grid.high / double(spacing));
    if (!(spacing > 1e-18f && spacing < 1e18f && reach < 0x1p17f * spacing &&
          last - first < kMaxCells)) {
      return Grid{};
    }
    grid.spacing = spacing;
    grid.first_cell = int(first);
    grid.cells = int(last - first) + 1;
    grid.cost = row_cost() + node_cost(grid.nodes(), outputs_, args_.points) +
                sharp_cost(grid.sharp_neurons) +
                (grid.outliers ? across_cost<float>(grid.outliers, outputs_, args_.points) : 0);
    return grid;
  }

  const EvaluateArgs& args_;
  float density_;
  const float* column_;
  Index rows_, outputs_;
  float* scales_;
};

// False where the shapes alone rule a table out, which saves looking at the data.
inline bool table_may_serve(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.method == Method::kExact || args.dtype != Dtype::kFloat32 || rows < kFewestTableRows) {
    return false;
  }
  const double least = GridPlanner::row_cost(rows, outputs) +
                       GridPlanner::node_cost(2 * kTaps, outputs, args.points);
  return args.method == Method::kTable || least < exact_cost<float>(args, rows, outputs);
}

inline bool table_serves(const EvaluateArgs& args, const Grid& grid, Index rows, Index outputs) {
  return grid.cells &&
         (args.method == Method::kTable || grid.cost < exact_cost<float>(args, rows, outputs));
}

}  // namespace kstgp::KSTGP_TARGET
