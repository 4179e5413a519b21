// Transposes blocks of matrices, through squares of registers where they fit.
#pragma once

#include "interleave.h"
#include "scratch.h"

namespace kstgp::KSTGP_TARGET {

// One of the two results of trading blocks of lanes between two vectors: the first gets the even
// blocks of both, and the second the odd ones.
template <int Block, bool Second>
struct TradedBlocks {
  static constexpr int of(int lane) {
    const int first = lane & Block ? kLanes<float> + lane - Block : lane;
    return Second ? first + Block : first;
  }
};

template <int Block = 1>
KSTGP_INLINE void transpose_square(Vec<float>* lines) {
  _Pragma("GCC unroll 16") for (int k = 0; k < kLanes<float>; ++k) {
    if (k & Block) continue;
    const Vec<float> a = lines[k], b = lines[k + Block];
    lines[k] = shuffle<TradedBlocks<Block, false>>(a, b);
    lines[k + Block] = shuffle<TradedBlocks<Block, true>>(a, b);
  }
  if constexpr (2 * Block < kLanes<float>) transpose_square<2 * Block>(lines);
}

// Lane k of the result is the sum of the lanes of lines[k]. It overwrites the lines.
template <int Block = 1>
KSTGP_INLINE Vec<float> sum_square(Vec<float>* lines) {
  _Pragma("GCC unroll 16") for (int k = 0; k < kLanes<float>; k += 2 * Block) {
    const Vec<float> a = lines[k], b = lines[k + Block];
    lines[k] = shuffle<TradedBlocks<Block, false>>(a, b) + shuffle<TradedBlocks<Block, true>>(a, b);
  }
  if constexpr (2 * Block < kLanes<float>) return sum_square<2 * Block>(lines);
  return lines[0];
}

// totals[k] += the sum of the lanes of lines[k]
template <class T>
KSTGP_INLINE void add_lane_sums(const Vec<T>* lines, int count, double* totals) {
  int first = 0;
  if constexpr (sizeof(T) == 4) {
    // The last square overlaps the one before it, and adds only its new lines.
    for (; count >= kLanes<T> && first < count; first += kLanes<T>) {
      const int start = smaller(first, count - kLanes<T>);
      Vec<T> square[kLanes<T>];
      _Pragma("GCC unroll 16") for (int k = 0; k < kLanes<T>; ++k) square[k] = lines[start + k];
      const Vec<T> sums = sum_square(square);
      if (start < first) {
        for (int k = first; k < count; ++k) totals[k] += sums.lanes()[k - start];
        return;
      }
      for (int k = 0; k < kLanes<T>; ++k) totals[first + k] += sums.lanes()[k];
    }
  }
  for (; first < count; ++first) totals[first] += sum_lanes(lines[first]);
}

// Transposes the first lines and columns of one square.
template <bool Add>
KSTGP_INLINE void move_square(const float* from, Index source_stride, float* to,
                              Index target_stride, int lines, int columns) {
  using V = Vec<float>;
  V square[V::kSize];
  _Pragma("GCC unroll 16") for (int k = 0; k < V::kSize; ++k, from += source_stride) {
    square[k] = k < lines ? V::load(from, columns) : V(0);
  }
  transpose_square(square);
  // Short lines share a vector's span, where a load would have to wait for the store before it.
  _Pragma("GCC unroll 16") for (int k = 0; k < V::kSize; ++k) {
    if (Add && k < columns) square[k] += V::load(to + k * target_stride, lines);
  }
  _Pragma("GCC unroll 16") for (int k = 0; k < V::kSize; ++k, to += target_stride) {
    if (k < columns) square[k].store(to, lines);
  }
}

// target[column, line] = source[line, column], or += with Add.
template <bool Add, class T>
KSTGP_LOOP void transpose(const T* source, Index source_stride, T* target, Index target_stride,
                          Index lines, Index columns) {
  Index whole_lines = 0, whole_columns = 0;
  if constexpr (sizeof(T) == 4) {
    // Only AVX-512 moves part of a vector quickly, which pays from a quarter of a square on.
    constexpr int kSide = kLanes<float>, kShortest = kSide == 16 ? 4 : kSide;
    const auto covered = [](Index size) {
      return size % kSide < kShortest ? size - size % kSide : size;
    };
    whole_lines = covered(lines), whole_columns = covered(columns);
    const auto one = [&](Index line, Index column) __attribute__((always_inline)) {
      const T* from = source + line * source_stride + column;
      T* to = target + column * target_stride + line;
      if (kShortest == kSide || (line + kSide <= lines && column + kSide <= columns)) {
        return move_square<Add>(from, source_stride, to, target_stride, kSide, kSide);
      }
      move_square<Add>(from, source_stride, to, target_stride, smaller(lines - line, kSide),
                       smaller(columns - column, kSide));
    };
    // The longer side goes outside, so that its lines pass through the cache once.
    const bool is_tall = lines > columns;
    for (Index outer = 0; outer < (is_tall ? whole_lines : whole_columns); outer += kSide) {
      for (Index inner = 0; inner < (is_tall ? whole_columns : whole_lines); inner += kSide) {
        one(is_tall ? outer : inner, is_tall ? inner : outer);
      }
    }
  }
  const auto move = [&](Index line, Index column) {
    T& element = target[column * target_stride + line];
    const T value = source[line * source_stride + column];
    element = Add ? element + value : value;
  };
  for (Index line = whole_lines; line < lines; ++line) {
    KSTGP_UNROLL for (Index column = 0; column < whole_columns; ++column) move(line, column);
  }
  if (lines < columns - whole_columns) {  // The longer loop goes inside.
    for (Index line = 0; line < lines; ++line) {
      KSTGP_UNROLL for (Index column = whole_columns; column < columns; ++column)
          move(line, column);
    }
    return;
  }
  for (Index column = whole_columns; column < columns; ++column) {
    KSTGP_UNROLL for (Index line = 0; line < lines; ++line) move(line, column);
  }
}

}  // namespace kstgp::KSTGP_TARGET
