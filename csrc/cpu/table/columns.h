// Copies a chunk of x or its factors into contiguous columns, and the columns of x's gradient back.
#pragma once

#include "../transpose.h"
#include "grid.h"

namespace kstgp::KSTGP_TARGET {

// Each column is followed by a vector of NaN.
class Columns {
 public:
  Columns(const EvaluateArgs& args, Tile chunk, Scratch& scratch)
      : args_(args),
        chunk_(chunk),
        stride_((ceil_div(chunk.rows.size(), 16) + 1) * 16),
        data_(scratch.take<float>(stride_ * chunk.inputs.size())) {}

  float* of(Index input) const { return data_ + (input - chunk_.inputs.begin) * stride_; }

  void read(Address array) const {
    transpose<false>(corner(array), args_.inputs, data_, stride_, chunk_.rows.size(),
                     chunk_.inputs.size());
    for (Index input = chunk_.inputs.begin; input < chunk_.inputs.end; ++input) {
      Floats(__builtin_nanf("")).store(of(input) + chunk_.rows.size());
    }
  }

  void add_to_grad_x() const {
    transpose<true>(data_, stride_, corner(args_.grad_x), args_.inputs, chunk_.inputs.size(),
                    chunk_.rows.size());
  }

 private:
  float* corner(Address array) const {
    return pointer<float>(array) + chunk_.rows.begin * args_.inputs + chunk_.inputs.begin;
  }

  const EvaluateArgs& args_;
  Tile chunk_;
  Index stride_;
  float* data_;
};

}  // namespace kstgp::KSTGP_TARGET
