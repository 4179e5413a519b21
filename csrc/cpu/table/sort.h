// Sorts a block of rows by cell, so that a cell's cubic is built once and stays in registers.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

// CPUs without AVX-512 mostly have smaller level-2 caches, which a block's panel must fit.
constexpr Index kBlockRows = kVectorBytes == 64 ? 4096 : 2048;
// A float32 sum of equal terms errs by about 1e-8 of its size for each term, so a cell with many
// rows, as in a one-hot column, is cut into runs of at most this many.
constexpr int kLongestRun = 256;

// Consecutive sorted rows that lie in one cell.
struct Run {
  std::uint16_t cell, rows;
};

// The arrays lie right behind this header, so that it can be kept at any address.
struct alignas(64) SortedRows {
  int rows, served, run_count;  // The rows after the served ones are the grid's outliers.

  static constexpr Index bytes(Index rows, int cells) {
    const Index runs = smaller(rows, cells + rows / kLongestRun);
    return sizeof(SortedRows) + ceil_div(6 * padded(rows) + runs * sizeof(Run), 64) * 64;
  }

  // Each row's position in its cell, from -1/2 to 1/2.
  KSTGP_INLINE float* t() { return reinterpret_cast<float*>(this + 1); }
  // Each row's number in the block.
  KSTGP_INLINE std::uint16_t* row() { return reinterpret_cast<std::uint16_t*>(t() + padded(rows)); }
  KSTGP_INLINE Run* runs() { return reinterpret_cast<Run*>(row() + padded(rows)); }

 private:
  static constexpr Index padded(Index rows) { return (rows + 1) / 2 * 2; }
};

// `values` holds the block's rows in the grid's variable, and may be read to a whole vector.
KSTGP_LOOP void sort_rows(const Grid& grid, const float* values, int rows, SortedRows& sorted) {
  using Signed = Native<float>::Signed;
  typedef std::uint16_t Keys __attribute__((vector_size(2 * kFloatLanes)));
  alignas(64) float position[kBlockRows];
  alignas(64) std::uint16_t cell[kBlockRows + kFloatLanes], rank[kBlockRows + kFloatLanes];
  sorted.rows = rows;
  float* __restrict t = sorted.t();
  std::uint16_t* __restrict row = sorted.row();
  const float inverse = 1 / grid.spacing;
  for (int r = 0; r < rows; r += kFloatLanes) {
    const Floats x = Floats::load(values + r);
    const Floats place = at_most(x * inverse - float(grid.first_cell), float(grid.cells - 1));
    const Floats outside(grid.cells);
    const Floats key =
        select(Floats(grid.low) <= x, select(x <= grid.high, place, outside), outside);
    const Signed index = __builtin_convertvector(key.part[0], Signed);
    Floats left;
    left.part[0] = __builtin_convertvector(index + grid.first_cell, Floats::Real);
    ((x - left * grid.spacing) * inverse - 0.5f).store(position + r);
    const Keys keys = __builtin_convertvector(index, Keys);
    __builtin_memcpy(cell + r, &keys, sizeof keys);
    // The last loop writes to these all over the place, where the hardware cannot foresee it.
    __builtin_prefetch(t + r, 1), __builtin_prefetch(row + r, 1);
  }

  // A batch's keys are read before anything is stored, since a load may have to wait for the
  // address of every store before it.
  constexpr int kBatch = 4;
  const int padded = ceil_div(rows, kBatch) * kBatch;
  for (int r = rows; r < padded; ++r) cell[r] = grid.cells + 1;
  std::int32_t next[kMaxCells + 2];
  __builtin_memset(next, 0, (grid.cells + 2) * sizeof *next);
  for (int r = 0; r < padded; r += kBatch) {
    int keys[kBatch];
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) keys[k] = cell[r + k];
    KSTGP_UNROLL for (int k = 0; k < kBatch; ++k) rank[r + k] = next[keys[k]]++;
  }

  Run* run = sorted.runs();
  int used = 0;
  for (int c = 0; c < grid.cells; ++c) {
    const int count = next[c];
    next[c] = used;
    used += count;
    for (int left = count; left > 0; left -= kLongestRun) {
      *run++ = {std::uint16_t(c), std::uint16_t(smaller(left, kLongestRun))};
    }
  }
  sorted.served = next[grid.cells] = used;
  sorted.run_count = run - sorted.runs();
  KSTGP_UNROLL for (int r = 0; r < rows; ++r) {
    const int place = next[cell[r]] + rank[r];
    t[place] = position[r], row[place] = r;
  }
}

}  // namespace kstgp::KSTGP_TARGET
