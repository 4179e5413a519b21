// Chooses the range of an input's rows that its grid covers. The other rows stay exact.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

// The middle of a few evenly spread finite values, which outliers cannot drag away.
inline float sampled_median(const float* values, Index count) {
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

// counts[1 + b] is bin b; the two ends collect what lies outside, and NaN.
inline void histogram(const float* column, Index rows, float origin, float width, int bins,
                      int* counts) {
  for (int bin = 0; bin < bins + 2; ++bin) counts[bin] = 0;
  for (Index r = 0; r < rows; r += kFloatLanes) {
    const Floats place = (Floats::load(column + r) - origin) * (1 / width) + 1.0f;
    const Floats clamped = at_least(at_most(place, float(bins + 1)), 0.0f);
    const auto bin = __builtin_convertvector(clamped.part[0], Native<float>::Signed);
    for (int lane = 0; lane < kFloatLanes; ++lane) ++counts[bin[lane]];
  }
}

// A cell costs about as much as an exact row, so the window is the stretch in which the rows
// outweigh the cells by the most. `all` is the extent of the finite rows, and `spacing` is a guess
// at the grid's.
KSTGP_LOOP Extent choose_window(const float* column, Index rows, Index outputs, Extent all,
                                float spacing) {
  const float cells = (all.high - all.low) / spacing;
  // The histogram costs as much as dropping half of so many cells would save.
  const float worth = rows / (24.0f * ceil_div(outputs, kFloatLanes));
  if (!all.inside || !(spacing > 1e-18f && spacing < 1e18f) ||
      cells <= smaller(4 * kTaps + worth, kMaxCells / 2)) {
    return all;
  }
  constexpr int kCellsPerBin = 4, kBins = kMaxCells / 2 / kCellsPerBin;
  const float width = kCellsPerBin * spacing;
  const float origin = larger(all.low, sampled_median(column, rows) - (kBins / 2) * width);
  const int bins = int(larger(1.0f, smaller((all.high - origin) / width + 1, kBins)));
  int counts[kBins + 2];
  histogram(column, rows, origin, width, bins, counts);
  int best_gain = -kCellsPerBin - 1, gain = 0, start = 0, first = 0, last = 0;
  for (int bin = 0; bin < bins; ++bin) {
    if (gain <= 0) gain = 0, start = bin;
    gain += counts[bin + 1] - kCellsPerBin;
    if (gain > best_gain) best_gain = gain, first = start, last = bin;
  }
  const Extent dense = extent(column, rows, origin + first * width, origin + (last + 1) * width);
  // The first row that is left out also costs a pass over the curves, or about this many cells.
  constexpr int kFirstOutlierCells = 6;
  const float saved_cells = cells - (dense.high - dense.low) / spacing;
  return saved_cells < kFirstOutlierCells + (all.inside - dense.inside) ? all : dense;
}

}  // namespace kstgp::KSTGP_TARGET
