// Under the linear mean an input's cardinal curves add up to a constant, so the products leave the
// middle one out. With c its coefficient, the others' become theirs less c, and c times the
// constant joins the output's level.
#pragma once

#include "kernels.h"
#include "product.h"

namespace kstgp::KSTGP_TARGET {

// Writes one output's coefficients for so many inputs, and returns their part of its level. The
// target has room for three more. `is_last` says that the source ends with these inputs.
template <class T>
KSTGP_INLINE T leave_out(const T* __restrict source, const T* totals, Index inputs, int points,
                         [[maybe_unused]] bool is_last, T* __restrict target) {
  const int middle = cpu::left_out_curve(points);
  T level = 0;
  Index i = 0;
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    const __m256i others = _mm256_setr_epi32(0, 1, 2, 4, 5, 0, 0, 0);
    static_assert(cpu::left_out_curve(6) == 3);
    const auto move = [&](Index input) __attribute__((always_inline)) {
      const __m256 six = _mm256_loadu_ps(source + 6 * input);
      const __m256 own = _mm256_broadcast_ss(source + 6 * input + 3);
      _mm256_storeu_ps(target + 5 * input, _mm256_permutevar8x32_ps(six, others) - own);
      return own[0] * totals[input];
    };
    // A load takes two numbers of the next input, so the array's last is left to the loop below.
    const Index most = points == 6 ? inputs - is_last : 0;
    for (; i + 4 <= most; i += 4) {
      const T first = move(i), second = move(i + 1), third = move(i + 2), fourth = move(i + 3);
      level += first + second + third + fourth;
    }
    for (; i < most; ++i) level += move(i);
  }
#endif
  const auto rest = [&](int count, int left_out) __attribute__((always_inline)) {
    for (; i < inputs; ++i) {
      const T *from = source + i * count, own = from[left_out];
      T* to = target + i * (count - 1);
      for (int j = 0; j < left_out; ++j) to[j] = from[j] - own;
      for (int j = left_out + 1; j < count; ++j) to[j - 1] = from[j] - own;
      level += own * totals[i];
    }
  };
  points == 6 ? rest(6, cpu::left_out_curve(6)) : rest(points, middle);
  return level;
}

// The adjoint, for one input and with lanes along the outputs. `of_levels` is their gradient.
template <class T>
KSTGP_INLINE void restore_left_out(Panel<T> source, T total, const Vec<T>* of_levels, int points,
                                   Index vectors, Panel<T> target) {
  const auto restore = [&](int count) __attribute__((always_inline)) {
    const int middle = cpu::left_out_curve(count);
    for (Index v = 0; v < vectors; ++v) {
      Vec<T> others(0);
      for (int j = 0; j < count - 1; ++j) {
        const Vec<T> own = source[j][v];
        others += own, target[j + (j >= middle)][v] = own;
      }
      target[middle][v] = total * of_levels[v] - others;
    }
  };
  points == 6 ? restore(6) : restore(points);
}

}  // namespace kstgp::KSTGP_TARGET
