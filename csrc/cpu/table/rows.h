// The table method's work per row. Rows are sorted by cell into groups of four, so that a cell's
// cubic is loaded once for a group and every loop has a fixed length.
#pragma once

#include "plan.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kGroup = 4;
constexpr int kCoefficients = 4;
constexpr int kWidestPanel = 9;    // vectors; one more than 8 takes in a ragged end
constexpr Index kBlockRows = 768;  // A block's panel of outputs stays in the level-2 cache.

// One cell's cubic in t, the position from -1/2 to 1/2, for one vector of outputs.
struct Cubic {
  Floats coefficient[kCoefficients];
};

struct Slot {
  std::uint32_t cell_and_row;
  float t;

  KSTGP_INLINE Index cell() const { return cell_and_row >> 16; }
  // Within the block. Spare slots point one past its last row.
  KSTGP_INLINE Index row() const { return cell_and_row & 0xffff; }
};

struct SortedRows {
  const Slot *begin, *end;
  int fullest_cell;  // its number of rows
};

inline Index slot_capacity(Index rows, int cells) {
  return rows + (kGroup - 1) * smaller(rows, cells) + 3 * kGroup;
}

// Sorts a block of a column. Rows that the grid does not serve go to `outliers`, which advances.
KSTGP_LOOP SortedRows sort_rows(const Grid& grid, const float* column, Range block, Slot* slots,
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

  // Both passes read a batch's keys before they store anything: a load may have to wait for the
  // address of every store before it.
  constexpr int kBatch = 4;
  const int padded = ceil_div(rows, kBatch) * kBatch;
  for (int r = rows; r < padded; ++r) cell[r] = grid.cells + 1;
  std::int32_t next[kMaxCells + 2], rank[kBlockRows];
  __builtin_memset(next, 0, (grid.cells + 2) * sizeof *next);
  for (int r = 0; r < padded; r += kBatch) {
    int keys[kBatch];
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) keys[k] = cell[r + k];
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) rank[r + k] = next[keys[k]]++;
  }

  slots += kGroup;  // Room for the spare slots of an empty first cell.
  const Slot spare{std::uint32_t(rows), 0};
  int used = 0, fullest = 0;
  for (int c = 0; c < grid.cells; ++c) {
    const int count = next[c];
    fullest = larger(fullest, count);
    next[c] = used;
    used += (count + kGroup - 1) / kGroup * kGroup;
    for (int k = 1; k <= kGroup; ++k) slots[used - k] = spare;
  }
  const int outlier_count = next[grid.cells];
  next[grid.cells] = used;
  next[grid.cells + 1] = used + outlier_count;
  for (int r = 0; r < padded; ++r) rank[r] += next[cell[r]];
  for (int r = 0; r < padded; ++r) cell[r] = cell[r] << 16 | r;
  for (int r = 0; r < padded; r += kBatch) {
    int places[kBatch];
    Slot filled[kBatch];
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) {
      places[k] = rank[r + k];
      filled[k] = {std::uint32_t(cell[r + k]), position[r + k]};
    }
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) slots[places[k]] = filled[k];
  }
  for (int k = 0; k < outlier_count; ++k) *outliers++ = block.begin + slots[used + k].row();
  return {slots, slots + used, fullest};
}

// Turns a width of 1 to kWidestPanel vectors into a constant, so that the loops over it unroll.
template <int Width = kWidestPanel, class Visit>
KSTGP_INLINE void with_width(int width, Visit visit) {
  if constexpr (Width > 1) {
    if (width < Width) return with_width<Width - 1>(width, visit);
  }
  visit(Count<Width>{});
}

// Four rows of one cell. The panel holds a block's outputs or incoming gradients,
// [rows + 1, Width], where the extra row takes the spare slots. The table is [cells, Width].
template <int Width>
struct Group {
  Cubic* cubics;
  Floats* rows[kGroup];
  Floats t[kGroup];

  KSTGP_INLINE Group(const Slot* slots, Floats* panel, Cubic* table)
      : cubics(table + slots[0].cell() * Width) {
    KSTGP_UNROLL for (int k = 0; k < kGroup; ++k) {
      rows[k] = panel + slots[k].row() * Width;
      t[k] = Floats(slots[k].t);
    }
  }
};

#define KSTGP_EACH_VECTOR(v) _Pragma("GCC unroll 16") for (int v = 0; v < Width; ++v)
#define KSTGP_EACH_ROW(k) KSTGP_UNROLL for (int k = 0; k < kGroup; ++k)

KSTGP_INLINE Floats cubic_at(const Cubic& cubic, Floats t) {
  const Floats* c = cubic.coefficient;
  return ((c[3] * t + c[2]) * t + c[1]) * t + c[0];
}

// y += table(x)
template <int Width>
KSTGP_LOOP void interpolate_values(SortedRows sorted, Floats* y, Cubic* table) {
  for (const Slot* slots = sorted.begin; slots < sorted.end; slots += kGroup) {
    const Group<Width> group(slots, y, table);
    KSTGP_EACH_VECTOR(v) {
      const Cubic cubic = group.cubics[v];
      Floats sums[kGroup];
      KSTGP_EACH_ROW(k) sums[k] = group.rows[k][v] + cubic_at(cubic, group.t[k]);
      KSTGP_EACH_ROW(k) group.rows[k][v] = sums[k];
    }
  }
}

// The adjoint: moments[cell][p] += g t^p
template <int Width>
KSTGP_LOOP void gather_moments(SortedRows sorted, Floats* g, Cubic* moments) {
  for (const Slot* slots = sorted.begin; slots < sorted.end; slots += kGroup) {
    const Group<Width> group(slots, g, moments);
    Floats square[kGroup], cube[kGroup];
    KSTGP_EACH_ROW(k) square[k] = group.t[k] * group.t[k], cube[k] = square[k] * group.t[k];
    KSTGP_EACH_VECTOR(v) {
      Cubic sums = group.cubics[v];
      KSTGP_EACH_ROW(k) {
        const Floats term = group.rows[k][v];
        sums.coefficient[0] += term;
        sums.coefficient[1] += term * group.t[k];
        sums.coefficient[2] += term * square[k];
        sums.coefficient[3] += term * cube[k];
      }
      KSTGP_UNROLL for (int p = 0; p < kCoefficients; ++p) {
        sums.coefficient[p].store(group.cubics[v].coefficient + p);
      }
    }
  }
}

// A plain float32 sum of equal terms errs by about 1e-8 of its size for each term.
constexpr int kLongestPlainSum = 256;

// gather_moments for an input that has many rows in one cell, such as a one-hot column. After each
// stretch of rows the moments move into `totals`, and keep only what that addition rounded away.
template <int Width>
void gather_long_moments(SortedRows sorted, Floats* g, Cubic* moments, Cubic* totals) {
  for_pieces({0, sorted.end - sorted.begin}, kLongestPlainSum, [&](Range stretch) {
    const Slot *begin = sorted.begin + stretch.begin, *end = sorted.begin + stretch.end;
    gather_moments<Width>({begin, end, 0}, g, moments);
    for (Index k = begin->cell() * Width; k < (end[-kGroup].cell() + 1) * Width; ++k) {
      KSTGP_UNROLL for (int p = 0; p < kCoefficients; ++p) {
        const Floats before = totals[k].coefficient[p], term = moments[k].coefficient[p];
        const Floats after = before + term;
        totals[k].coefficient[p] = after;
        moments[k].coefficient[p] = term - (after - before);
      }
    }
  });
}

// grad_x[row] += sum over outputs of g * slopes(x). Spare slots add zero, or NaN where a curve is
// not finite, so `grad_x` has an extra row too.
template <int Width>
KSTGP_LOOP void interpolate_slopes(SortedRows sorted, Floats* g, Cubic* slopes, float* grad_x) {
  for (const Slot* slots = sorted.begin; slots < sorted.end; slots += kGroup) {
    const Group<Width> group(slots, g, slopes);
    Floats sums[kGroup];
    KSTGP_EACH_VECTOR(v) {
      const Cubic cubic = group.cubics[v];
      KSTGP_EACH_ROW(k) {
        const Floats term = group.rows[k][v] * cubic_at(cubic, group.t[k]);
        sums[k] = v ? sums[k] + term : term;
      }
    }
    const Float4 totals = sum_lanes4(sums);
    float* targets[kGroup];
    KSTGP_EACH_ROW(k) targets[k] = grad_x + slots[k].row();
    KSTGP_EACH_ROW(k) * targets[k] += totals[k];
  }
}

}  // namespace kstgp::KSTGP_TARGET
