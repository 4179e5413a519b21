// Copies a chunk of x or its factors into contiguous columns, and the columns of x's gradient back.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

// target[c][r] = source[r][c], or += .
template <bool Add>
void transpose(const float* source, Index source_stride, Index rows, Index columns, float* target,
               Index target_stride) {
  const auto one = [&](Index r, Index c) {
    float& element = target[c * target_stride + r];
    element = Add ? element + source[r * source_stride + c] : source[r * source_stride + c];
  };
  // 16 x 16 tiles use whole cache lines on both sides.
  for_pieces({0, rows}, 16, [&](Range tile_rows) {
    for_pieces({0, columns}, 16, [&](Range tile_columns) {
      Index r = tile_rows.begin;
      for (; r + 4 <= tile_rows.end; r += 4) {
        Index c = tile_columns.begin;
        for (; c + 4 <= tile_columns.end; c += 4) {
          Float4 quad[4];
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) {
            quad[k] = load4(source + (r + k) * source_stride + c);
          }
          transpose4(quad);
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) {
            float* place = target + (c + k) * target_stride + r;
            store4(place, Add ? load4(place) + quad[k] : quad[k]);
          }
        }
        for (; c < tile_columns.end; ++c) {
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) one(r + k, c);
        }
      }
      for (; r < tile_rows.end; ++r) {
        for (Index c = tile_columns.begin; c < tile_columns.end; ++c) one(r, c);
      }
    });
  });
}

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
    transpose<false>(corner(array), args_.inputs, chunk_.rows.size(), chunk_.inputs.size(), data_,
                     stride_);
    for (Index input = chunk_.inputs.begin; input < chunk_.inputs.end; ++input) {
      Floats(__builtin_nanf("")).store(of(input) + chunk_.rows.size());
    }
  }

  void add_to_grad_x() const {
    transpose<true>(data_, stride_, chunk_.inputs.size(), chunk_.rows.size(), corner(args_.grad_x),
                    args_.inputs);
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
