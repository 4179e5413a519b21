// The register-blocked matrix products of the tied layer.
#pragma once

#include "../scratch.h"

namespace kstgp::KSTGP_TARGET {

// Lines of whole vectors in scratch memory.
template <class T>
struct Panel {
  Vec<T>* data;
  Index stride;  // in vectors

  // Lines begin an odd number of cache lines apart, which spreads them over the cache's sets.
  static Panel take(Scratch& scratch, Index lines, Index elements) {
    constexpr Index kPerLine = 64 / kVectorBytes;
    const Index vectors = ceil_div(elements, kLanes<T>);
    const Index stride = vectors == 1 ? 1 : (ceil_div(vectors, kPerLine) | 1) * kPerLine;
    return {scratch.take<Vec<T>>(lines * stride), stride};
  }

  KSTGP_INLINE Vec<T>* operator[](Index line) const { return data + line * stride; }
  KSTGP_INLINE Panel from(Index line, Index vector = 0) const {
    return {(*this)[line] + vector, stride};
  }
  KSTGP_INLINE T* elements() const { return data->lanes(); }
  KSTGP_INLINE Index element_stride() const { return stride * kLanes<T>; }
};

// A matrix that is read one element at a time, and so may have any strides.
template <class T>
struct Factors {
  const T* data;
  Index line_stride, step_stride;

  static KSTGP_INLINE Factors of(Panel<T> panel) {
    return {panel.elements(), panel.element_stride(), 1};
  }
  KSTGP_INLINE Factors transposed() const { return {data, step_stride, line_stride}; }
  KSTGP_INLINE Factors from(Index line, Index step = 0) const {
    return {data + line * line_stride + step * step_stride, line_stride, step_stride};
  }
};

// Six lines of so many vectors fill three quarters of the registers.
constexpr int kProductVectors = kVectorRegisters / 8;

template <int Lines, int K, class T>
KSTGP_INLINE void multiply_block(Factors<T> a, Panel<T> b, Panel<T> c, Index steps, bool add) {
  using P = Vec<T, K>;
  P sums[Lines];
  KSTGP_UNROLL for (int m = 0; m < Lines; ++m) sums[m] = P(0);
  const T* factors = a.data;
  const Vec<T>* line = b.data;
  // Unrolled, this loop spills its sums on AVX2.
  do {
    const P values = P::load(line);
    KSTGP_UNROLL for (int m = 0; m < Lines; ++m) sums[m] += P(factors[m * a.line_stride]) * values;
    factors += a.step_stride, line += b.stride;
  } while (--steps);
  if (add) {
    KSTGP_UNROLL for (int m = 0; m < Lines; ++m) sums[m] += P::load(c[m]);
  }
  KSTGP_UNROLL for (int m = 0; m < Lines; ++m) sums[m].store(c[m]);
}

// Scheduling before register allocation would spill the sums.
#if defined(__GNUC__) && !defined(__clang__)
#define KSTGP_PRODUCT_LOOP KSTGP_LOOP __attribute__((optimize("no-schedule-insns")))
#else
#define KSTGP_PRODUCT_LOOP KSTGP_LOOP
#endif

template <int K, class T>
KSTGP_PRODUCT_LOOP void multiply_strip(const Factors<T>& a, Panel<T> b, Panel<T> c, Index lines,
                                       Index steps, bool add) {
  Index m = 0;
  // A block of under five lines has too few sums to hide their latency, so fives fill up the sixes.
  const Index wanted = (6 - lines % 6) % 6, fives = 5 * wanted <= lines ? wanted : 0;
  for (; m < 5 * fives; m += 5) multiply_block<5, K>(a.from(m), b, c.from(m), steps, add);
  for (; m + 6 <= lines && m + 8 != lines; m += 6) {
    multiply_block<6, K>(a.from(m), b, c.from(m), steps, add);
  }
  for (; m + 4 <= lines; m += 4) multiply_block<4, K>(a.from(m), b, c.from(m), steps, add);
  for (; m + 2 <= lines; m += 2) multiply_block<2, K>(a.from(m), b, c.from(m), steps, add);
  if (m < lines) multiply_block<1, K>(a.from(m), b, c.from(m), steps, add);
}

// c[m][v] = sum over s of a[m, s] b[s][v], for one step or more. With `add`, the finished sum is
// added to c.
template <class T>
KSTGP_INLINE void multiply(const Factors<T>& a, Panel<T> b, Panel<T> c, Index lines, Index vectors,
                           Index steps, bool add = false) {
  Index v = 0;
  for (; v + kProductVectors <= vectors; v += kProductVectors) {
    multiply_strip<kProductVectors>(a, b.from(0, v), c.from(0, v), lines, steps, add);
  }
  for (; v + 2 <= vectors; v += 2) {
    multiply_strip<2>(a, b.from(0, v), c.from(0, v), lines, steps, add);
  }
  if (v < vectors) multiply_strip<1>(a, b.from(0, v), c.from(0, v), lines, steps, add);
}

// products[m * b_lines + j] = sum over v of a[m][v] b[j][v]. A block at the edge repeats its last
// line.
template <int kOfA, int kOfB, class T>
KSTGP_PRODUCT_LOOP void multiply_line_blocks(Panel<T> a, int a_lines, Panel<T> b, int b_lines,
                                             Index vectors, Vec<T>* products) {
  using V = Vec<T>;
  for (int m = 0; m < a_lines; m += kOfA) {
    for (int j = 0; j < b_lines; j += kOfB) {
      const V *left[kOfA], *right[kOfB];
      KSTGP_UNROLL for (int p = 0; p < kOfA; ++p) left[p] = a[smaller(m + p, a_lines - 1)];
      KSTGP_UNROLL for (int q = 0; q < kOfB; ++q) right[q] = b[smaller(j + q, b_lines - 1)];
      V sums[kOfB][kOfA];
      KSTGP_UNROLL for (int q = 0; q < kOfB; ++q) {
        KSTGP_UNROLL for (int p = 0; p < kOfA; ++p) sums[q][p] = V(0);
      }
      for (Index v = 0; v < vectors; ++v) {
        KSTGP_UNROLL for (int p = 0; p < kOfA; ++p) {
          KSTGP_UNROLL for (int q = 0; q < kOfB; ++q) sums[q][p] += left[p][v] * right[q][v];
        }
      }
      KSTGP_UNROLL for (int q = 0; q < kOfB; ++q) {
        KSTGP_UNROLL for (int p = 0; p < kOfA; ++p) {
          products[smaller(m + p, a_lines - 1) * b_lines + smaller(j + q, b_lines - 1)] =
              sums[q][p];
        }
      }
    }
  }
}

template <class T>
KSTGP_INLINE void multiply_lines(Panel<T> a, int a_lines, Panel<T> b, int b_lines, Index vectors,
                                 Vec<T>* products) {
  (b_lines == 5 ? multiply_line_blocks<2, 5, T>
                : multiply_line_blocks<4, 3, T>)(a, a_lines, b, b_lines, vectors, products);
}

}  // namespace kstgp::KSTGP_TARGET
