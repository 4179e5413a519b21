// An activation's base, for a block of rows. The curves' loops then add to its results while the
// block is in the cache. The rows are also copied together, so that memory is read only once.
#pragma once

#include "curve.h"

#include "../math/bases.h"

namespace kstgp::KSTGP_TARGET {

// Returns whether any row is infinite.
template <class T>
KSTGP_LOOP bool base_values(Base base, Lines<T> rows, Vec<T>* x, Vec<T>* values, int count) {
  Vec<T> infinite(0);
  with_base<Vec<T>>(base, [=, &infinite](auto function) {
    Vec<T> found(0);
    for (int r = 0; r < count; ++r) {
      rows.prefetch_next_column(r);
      const Vec<T> row = x[r] = rows.load(r);
      values[r] = function(row).value;
      found = select(is_infinite(row), Vec<T>(1), found);
    }
    infinite = found;
  });
  return any(Vec<T>(0) < infinite);
}

template <class T>
KSTGP_LOOP void keep_base_at_infinity(const Vec<T>* x, const Vec<T>* values, Lines<T> y,
                                      int count) {
  for (int r = 0; r < count; ++r) y.store(r, select(is_infinite(x[r]), values[r], y.load(r)));
}

// The curves get an infinite row as a zero, with an incoming gradient of zero.
template <class T>
KSTGP_LOOP void base_gradient(Base base, Lines<T> rows, Lines<T> incoming, Vec<T>* x, Vec<T>* g,
                              Vec<T>* grad_x, int count) {
  with_base<Vec<T>>(base, [=](auto function) {
    for (int r = 0; r < count; ++r) {
      rows.prefetch_next_column(r), incoming.prefetch_next_column(r);
      const Vec<T> row = rows.load(r), grad = incoming.load(r), zero(0);
      grad_x[r] = grad * function(row).slope;
      x[r] = select(is_infinite(row), zero, row);
      g[r] = select(is_infinite(row), zero, grad);
    }
  });
}

}  // namespace kstgp::KSTGP_TARGET
