// The table method's work per row. Rows are sorted by cell into groups of four, so that a cell's
// cubic is loaded once for a group and every loop has a fixed length.
#pragma once

#include "table_plan.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kGroup = 4;
constexpr int kCoefficients = 4;
constexpr Index kBlockRows = 1024;  // A block's panel of outputs stays in the level-2 cache.

// One cell's cubic in t, the position from -1/2 to 1/2, for one vector of outputs.
struct Cubic {
  Floats coefficient[kCoefficients];
};

struct Slot {
  std::uint16_t row;  // within the block; spare slots point one past its last row
  std::uint16_t cell;
  float t;
};

struct SortedRows {
  const Slot* slots;
  int groups;
};

inline Index slot_capacity(Index rows, int cells) {
  return rows + (kGroup - 1) * smaller(rows, cells) + 2 * kGroup;
}

// Sorts a block of a column. Rows that the grid does not serve go to `outliers`, which advances.
inline SortedRows sort_rows(const Grid& grid, const float* column, Range block, Slot* slots,
                            std::int32_t*& outliers) {
  using Signed = Native<float>::Signed;
  const int rows = block.size();
  alignas(64) float position[kBlockRows];
  alignas(64) std::int32_t cell[kBlockRows];
  const float inverse = 1 / grid.spacing;
  for (int r = 0; r < rows; r += kFloatLanes) {
    const Floats x = Floats::load(column + block.begin + r);
    const Floats place = at_most(x * inverse - float(grid.first_cell), float(grid.cells - 1));
    const Floats outside(grid.cells);
    const Floats key =
        select(Floats(grid.low) <= x, select(x <= grid.high, place, outside), outside);
    const Signed index = __builtin_convertvector(key.part[0], Signed);
    Floats left;
    left.part[0] = __builtin_convertvector(index + grid.first_cell, Floats::Real);
    ((x - left * grid.spacing) * inverse - 0.5f).store(position + r);
    __builtin_memcpy(cell + r, &index, sizeof index);
  }

  std::int32_t next[kMaxCells + 1];
  std::uint16_t rank[kBlockRows];
  for (int c = 0; c <= grid.cells; ++c) next[c] = 0;
  KSTGP_UNROLL for (int r = 0; r < rows; ++r) rank[r] = next[cell[r]]++;

  slots += kGroup;  // Room for the spare slots of an empty first cell.
  const Slot spare{std::uint16_t(rows), 0, 0};
  int used = 0;
  for (int c = 0; c < grid.cells; ++c) {
    const int count = next[c];
    next[c] = used;
    used += (count + kGroup - 1) / kGroup * kGroup;
    for (int k = 1; k <= kGroup; ++k) slots[used - k] = spare;
  }
  const int outlier_count = next[grid.cells];
  next[grid.cells] = used;
  KSTGP_UNROLL for (int r = 0; r < rows; ++r) {
    slots[next[cell[r]] + rank[r]] = {std::uint16_t(r), std::uint16_t(cell[r]), position[r]};
  }
  for (int k = 0; k < outlier_count; ++k) *outliers++ = block.begin + slots[used + k].row;
  return {slots, used / kGroup};
}

// A block's outputs or incoming gradients, [rows + 1, width] vectors, and one input's table,
// [cells, width]. The extra row takes the spare slots.
template <class Visit>
KSTGP_INLINE void for_groups(SortedRows sorted, Floats* panel, Cubic* table, int width,
                             Visit visit) {
  const Slot* slots = sorted.slots;
  for (int group = 0; group < sorted.groups; ++group, slots += kGroup) {
    Floats* rows[kGroup];
    Floats t[kGroup];
    KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) {
      rows[k] = panel + Index(slots[k].row) * width;
      t[k] = Floats(slots[k].t);
    }
    visit(slots, table + Index(slots[0].cell) * width, rows, t);
  }
}

#define KSTGP_GROUP_LAMBDA(slots, cubics, rows, t)                            \
  [&](const Slot* slots, Cubic* cubics, Floats* const* rows, const Floats* t) \
      __attribute__((always_inline))

KSTGP_INLINE Floats cubic_at(const Cubic& cubic, Floats t) {
  const Floats* c = cubic.coefficient;
  return ((c[3] * t + c[2]) * t + c[1]) * t + c[0];
}

// y += table(x)
inline void interpolate_values(SortedRows sorted, Floats* y, Cubic* table, int width) {
  for_groups(
      sorted, y, table, width, KSTGP_GROUP_LAMBDA(, cubics, rows, t) {
        for (int v = 0; v < width; ++v) {
          const Cubic cubic = cubics[v];
          Floats sums[kGroup];
          KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) sums[k] =
              rows[k][v] + cubic_at(cubic, t[k]);
          KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) rows[k][v] = sums[k];
        }
      });
}

// The adjoint: moments[cell][p] += g t^p
inline void gather_moments(SortedRows sorted, Floats* g, Cubic* moments, int width) {
  for_groups(
      sorted, g, moments, width, KSTGP_GROUP_LAMBDA(, cubics, rows, t) {
        for (int v = 0; v < width; ++v) {
          Floats terms[kGroup];
          KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) terms[k] = rows[k][v];
          Floats* sums = cubics[v].coefficient;
          sums[0] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
          KSTGP_UNROLL for (int p = 1; p < kCoefficients - 1; ++p) {
            KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) terms[k] *= t[k];
            sums[p] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
          }
          sums[3] += (terms[0] * t[0] + terms[1] * t[1]) + (terms[2] * t[2] + terms[3] * t[3]);
        }
      });
}

// grad_x[row] += sum over outputs of g * slopes(x). Spare slots add zero, or NaN where a curve is
// not finite, so `grad_x` has an extra row too.
inline void interpolate_slopes(SortedRows sorted, Floats* g, Cubic* slopes, int width,
                               float* grad_x) {
  for_groups(
      sorted, g, slopes, width, KSTGP_GROUP_LAMBDA(slots, cubics, rows, t) {
        Floats sums[kGroup] = {0.0f, 0.0f, 0.0f, 0.0f};
        for (int v = 0; v < width; ++v) {
          const Cubic cubic = cubics[v];
          KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) sums[k] +=
              rows[k][v] * cubic_at(cubic, t[k]);
        }
        const Float4 totals = sum_lanes4(sums);
        KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) grad_x[slots[k].row] += totals[k];
      });
}

}  // namespace kstgp::KSTGP_TARGET
