// An activation's base, for a block of rows. The curves' loops then add to its results while the
// block is in the cache. The rows are also copied together, so that memory is read only once.
#pragma once

#include "curve.h"

#include "../math/bases.h"

namespace kstgp::KSTGP_TARGET {

template <class T>
KSTGP_LOOP void base_values(Base base, Lines<T> rows, Vec<T>* x, Vec<T>* values, int count) {
  with_base<Vec<T>>(base, [=](auto function) {
    for (int r = 0; r < count; ++r) {
      rows.prefetch_next_column(r);
      values[r] = function(x[r] = rows.load(r)).value;
    }
  });
}

template <class T>
KSTGP_LOOP void base_gradient(Base base, Lines<T> rows, Lines<T> incoming, Vec<T>* x, Vec<T>* g,
                              Vec<T>* grad_x, int count) {
  with_base<Vec<T>>(base, [=](auto function) {
    for (int r = 0; r < count; ++r) {
      rows.prefetch_next_column(r), incoming.prefetch_next_column(r);
      g[r] = incoming.load(r);
      grad_x[r] = g[r] * function(x[r] = rows.load(r)).slope;
    }
  });
}

}  // namespace kstgp::KSTGP_TARGET
