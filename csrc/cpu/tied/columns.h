// Moves columns between a tied layer's arrays and panels, whose lanes run along the rows.
#pragma once

#include "../transpose.h"
#include "kernels.h"
#include "product.h"

namespace kstgp::KSTGP_TARGET {

constexpr Index kMostPanelRows = 256;

// Copies a block of a matrix into a panel. Spare lanes get zeros.
template <class T>
KSTGP_LOOP void pack(const T* source, Index stride, Panel<T> panel, Index lines, Index columns) {
  const Index whole = columns / kLanes<T>, rest = columns % kLanes<T>;
  for (Index line = 0; line < lines; ++line, source += stride) {
    Vec<T>* target = panel[line];
    for (Index v = 0; v < whole; ++v) target[v] = Vec<T>::load(source + v * kLanes<T>);
    if (rest) target[whole] = Vec<T>::load(source + whole * kLanes<T>, rest);
  }
}

// The inverse of `pack`.
template <class T>
KSTGP_LOOP void unpack(Panel<T> panel, T* target, Index stride, Index lines, Index columns) {
  const Index whole = columns / kLanes<T>, rest = columns % kLanes<T>;
  for (Index line = 0; line < lines; ++line, target += stride) {
    const Vec<T>* source = panel[line];
    for (Index v = 0; v < whole; ++v) source[v].store(target + v * kLanes<T>);
    if (rest) source[whole].store(target + whole * kLanes<T>, rest);
  }
}

// At most kMostPanelRows rows of the matrix that a PatchGrid describes. No patch is ever cut out: a
// column is read from the image in runs, one for each line of patches.
template <class T>
class PatchRows {
 public:
  using V = Vec<T>;

  PatchRows(const cpu::PatchGrid& grid, Range rows) : grid_(grid), rows_(rows) {
    if (is_matrix()) return;
    const Index down = grid.down.positions(), across = grid.across.positions();
    for (Index row = rows.begin; row < rows.end; row += runs_[run_count_++].length) {
      const Index line = row / across, place = row % across;
      const Index offset = line / down * grid.channels * grid.pixels() +
                           line % down * grid.down.stride * grid.across.pixels +
                           place * grid.across.stride;
      runs_[run_count_] = {offset, int(smaller(smaller(across - place, rows.end - row), V::kSize))};
    }
  }

  // Fills one line of the panel for each column. Spare lanes get zeros.
  void read(Address array, Range columns, Panel<T> panel) const {
    const Index last = (rows_.size() - 1) / V::kSize;
    for (Index line = 0; line < columns.size(); ++line) panel[line][last] = V(0);
    if (is_matrix()) {
      return transpose<false>(corner(array, columns), grid_.channels, panel.elements(),
                              panel.element_stride(), rows_.size(), columns.size());
    }
    const Index step = grid_.across.stride;
    for_runs(array, columns, panel, [step](const T* pixels, T* lanes, int length) {
      if (step == 1) return V::load(pixels, length).store(lanes, length);
      for (int k = 0; k < length; ++k) lanes[k] = pixels[k * step];
    });
  }

  // The adjoint of `read`.
  void add(Panel<T> panel, Address array, Range columns) const {
    if (is_matrix()) {
      return transpose<true>(panel.elements(), panel.element_stride(), corner(array, columns),
                             grid_.channels, columns.size(), rows_.size());
    }
    const Index step = grid_.across.stride;
    for_runs(array, columns, panel, [step](T* pixels, const T* lanes, int length) {
      if (step == 1)
        return (V::load(pixels, length) + V::load(lanes, length)).store(pixels, length);
      for (int k = 0; k < length; ++k) pixels[k * step] += lanes[k];
    });
  }

 private:
  struct Run {
    Index offset;
    int length;
  };

  bool is_matrix() const { return grid_.pixels() == 1; }

  T* corner(Address array, Range columns) const {
    return pointer<T>(array) + rows_.begin * grid_.channels + columns.begin;
  }

  template <class Move>
  KSTGP_LOOP void for_runs(Address array, Range columns, Panel<T> panel, Move move) const {
    for (Index column = columns.begin; column < columns.end; ++column) {
      const Index tap = column % grid_.taps();
      T* first = pointer<T>(array) + column / grid_.taps() * grid_.pixels() +
                 tap / grid_.across.size * grid_.down.dilation * grid_.across.pixels +
                 tap % grid_.across.size * grid_.across.dilation;
      T* lanes = panel[column - columns.begin]->lanes();
      for (const Run *run = runs_, *end = runs_ + run_count_; run < end; ++run) {
        const int length = run->length;
        move(first + run->offset, lanes, length);
        lanes += length;
      }
    }
  }

  cpu::PatchGrid grid_;
  Range rows_;
  int run_count_ = 0;
  Run runs_[kMostPanelRows];
};

}  // namespace kstgp::KSTGP_TARGET
