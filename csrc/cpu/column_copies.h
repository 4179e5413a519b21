// Copies some columns of a matrix into contiguous memory, and adds such copies back.
#pragma once

#include "transpose.h"

namespace kstgp::KSTGP_TARGET {

// It holds these rows and columns of an array [rows, width]. Each has room for one more vector.
template <class T>
class ColumnCopies {
 public:
  ColumnCopies(Range rows, Range columns, Index width, Scratch& scratch)
      : rows_(rows),
        columns_(columns),
        width_(width),
        stride_(stride(rows)),
        data_(scratch.take<T>(stride_ * columns.size())) {}

  static Index stride(Range rows) { return (ceil_div(rows.size(), 16) + 1) * 16; }

  T* of(Index column) const { return data_ + (column - columns_.begin) * stride_; }

  // Each column is then followed by a vector of NaN.
  void read(Address array) const {
    transpose<false>(corner(array), width_, data_, stride_, rows_.size(), columns_.size());
    for (Index column = columns_.begin; column < columns_.end; ++column) {
      Vec<T>(T(__builtin_nanf(""))).store(of(column) + rows_.size());
    }
  }

  void clear() const { __builtin_memset(data_, 0, stride_ * columns_.size() * sizeof(T)); }

  void add_to(Address array) const {
    transpose<true>(data_, stride_, corner(array), width_, columns_.size(), rows_.size());
  }

 private:
  T* corner(Address array) const {
    return pointer<T>(array) + rows_.begin * width_ + columns_.begin;
  }

  Range rows_, columns_;
  Index width_, stride_;
  T* data_;
};

}  // namespace kstgp::KSTGP_TARGET
