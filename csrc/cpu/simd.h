// Vec<T, K>: K native SIMD registers that act as one vector, over GCC/Clang vector extensions.
// K > 1 interleaves independent dependency chains, which the long polynomials need to fill the
// multiply-add units.
#pragma once

#include <cstdint>

#include "../args.h"
#include "../math/target.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace kstgp::KSTGP_TARGET {

#if defined(KSTGP_VECTOR_BYTES)  // Lets a test run the widest layout on any CPU.
constexpr int kVectorBytes = KSTGP_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__) || defined(KSTGP_VECTOR_BYTES)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
struct Native;

template <>
struct Native<float> {
  typedef float Real __attribute__((vector_size(kVectorBytes)));
  typedef std::int32_t Signed __attribute__((vector_size(kVectorBytes)));
  typedef std::uint32_t Bits __attribute__((vector_size(kVectorBytes)));
};

template <>
struct Native<double> {
  typedef double Real __attribute__((vector_size(kVectorBytes)));
  typedef std::int64_t Signed __attribute__((vector_size(kVectorBytes)));
  typedef std::uint64_t Bits __attribute__((vector_size(kVectorBytes)));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// Keeps a loop a function of its own, with its own registers and its own line in a profile.
// GCC 12 can take such a loop for one that writes nothing and drop its calls, so callers must not
// look into it.
#if defined(__GNUC__) && !defined(__clang__)
#define KSTGP_LOOP inline __attribute__((noipa))
#else
#define KSTGP_LOOP inline __attribute__((noinline))
#endif

#define KSTGP_EACH_PART(k) KSTGP_UNROLL for (int k = 0; k < K; ++k)

template <class T, int K>
struct Mask {
  typename Native<T>::Signed part[K];

  friend KSTGP_INLINE Mask operator&(Mask a, Mask b) {
    KSTGP_EACH_PART(k) a.part[k] &= b.part[k];
    return a;
  }
};

template <class T, int K = 1>
struct Vec {
  using Element = T;
  using Real = typename Native<T>::Real;
  static constexpr int kSize = K * kLanes<T>;
  Real part[K];

  Vec() = default;
  KSTGP_INLINE Vec(T scalar) { KSTGP_EACH_PART(k) part[k] = scalar - Real{}; }

  static KSTGP_INLINE Vec repeat(Vec<T> one) {
    Vec result;
    KSTGP_EACH_PART(k) result.part[k] = one.part[0];
    return result;
  }

  static KSTGP_INLINE Vec load(const void* source) {
    Vec result;
    KSTGP_EACH_PART(k) {
      Real loaded;
      __builtin_memcpy(&loaded, static_cast<const char*>(source) + k * kVectorBytes, kVectorBytes);
      result.part[k] = loaded;
    }
    return result;
  }

  KSTGP_INLINE void store(void* target) const {
    KSTGP_EACH_PART(k) {
      const Real stored = part[k];
      __builtin_memcpy(static_cast<char*>(target) + k * kVectorBytes, &stored, kVectorBytes);
    }
  }

  // The first `count` lanes from memory, and `rest` in the others.
  static KSTGP_INLINE Vec load(const T* source, int count, T rest = 0) {
    if (count == kSize) return load(source);
    Vec result(rest);
#if defined(__AVX512F__)
    if constexpr (kSize == 16 && K == 1) {
      result.part[0] = _mm512_mask_loadu_ps(result.part[0], (1 << count) - 1, source);
      return result;
    }
#endif
    for (int lane = 0; lane < count; ++lane) result.lanes()[lane] = source[lane];
    return result;
  }

  KSTGP_INLINE void store(T* target, int count) const {
    if (count == kSize) return store(target);
#if defined(__AVX512F__)
    if constexpr (kSize == 16 && K == 1)
      return _mm512_mask_storeu_ps(target, (1 << count) - 1, part[0]);
#endif
    const Vec copy = *this;
    for (int lane = 0; lane < count; ++lane) target[lane] = copy.lanes()[lane];
  }

  KSTGP_INLINE void add_to(T* target, int count) const {
    if (count == kSize) return (load(target) + *this).store(target);
    const Vec copy = *this;
    for (int lane = 0; lane < count; ++lane) target[lane] += copy.lanes()[lane];
  }

  KSTGP_INLINE T* lanes() { return reinterpret_cast<T*>(part); }
  KSTGP_INLINE const T* lanes() const { return reinterpret_cast<const T*>(part); }

  KSTGP_INLINE Vec<T> sum_parts() const {
    Vec<T> result;
    result.part[0] = part[0];
    KSTGP_UNROLL for (int k = 1; k < K; ++k) result.part[0] += part[k];
    return result;
  }

#define KSTGP_ARITHMETIC(op)                               \
  friend KSTGP_INLINE Vec operator op(Vec a, Vec b) {      \
    KSTGP_EACH_PART(k) a.part[k] = a.part[k] op b.part[k]; \
    return a;                                              \
  }                                                        \
  friend KSTGP_INLINE void operator op## = (Vec & a, Vec b) { a = a op b; }
  KSTGP_ARITHMETIC(+)
  KSTGP_ARITHMETIC(-)
  KSTGP_ARITHMETIC(*)
  KSTGP_ARITHMETIC(/)
#undef KSTGP_ARITHMETIC

  friend KSTGP_INLINE Vec operator-(Vec a) {
    KSTGP_EACH_PART(k) a.part[k] = -a.part[k];
    return a;
  }

#define KSTGP_COMPARISON(op)                                  \
  friend KSTGP_INLINE Mask<T, K> operator op(Vec a, Vec b) {  \
    Mask<T, K> mask;                                          \
    KSTGP_EACH_PART(k) mask.part[k] = a.part[k] op b.part[k]; \
    return mask;                                              \
  }
  KSTGP_COMPARISON(<)
  KSTGP_COMPARISON(<=)
#undef KSTGP_COMPARISON

  friend KSTGP_INLINE Vec select(Mask<T, K> mask, Vec a, Vec b) {
    KSTGP_EACH_PART(k) a.part[k] = mask.part[k] ? a.part[k] : b.part[k];
    return a;
  }

  friend KSTGP_INLINE Vec at_most(Vec v, Vec limit) {
    KSTGP_EACH_PART(k) v.part[k] = lesser(v.part[k], limit.part[k]);
    return v;
  }

  // The maximum; limit where v is NaN.
  friend KSTGP_INLINE Vec at_least(Vec v, Vec limit) {
    KSTGP_EACH_PART(k) v.part[k] = greater(v.part[k], limit.part[k]);
    return v;
  }

 private:
  // GCC 12 can turn the conditionals into a comparison and a blend.
  static KSTGP_INLINE Real lesser(Real a, Real b) {
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4 && sizeof(Real) == 32) return _mm256_min_ps(a, b);
#endif
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_min_ps(0xffff, a, b);
#endif
    return a < b ? a : b;
  }

  static KSTGP_INLINE Real greater(Real a, Real b) {
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4 && sizeof(Real) == 32) return _mm256_max_ps(a, b);
#endif
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_max_ps(0xffff, a, b);
#endif
    return a > b ? a : b;
  }
};

template <class V>
using Scalar = typename V::Element;

template <class T, int K>
KSTGP_INLINE bool any(Mask<T, K> mask) {
  auto merged = mask.part[0];
  KSTGP_EACH_PART(k) merged |= mask.part[k];
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(merged), __m512i(merged));
#elif defined(__AVX2__) && !defined(KSTGP_VECTOR_BYTES)
  return _mm256_movemask_epi8(__m256i(merged));
#endif
  bool found = false;
  for (int lane = 0; lane < kLanes<T>; ++lane) found |= merged[lane] != 0;
  return found;
}

template <class T, int K>
KSTGP_INLINE Vec<T, K> square(Vec<T, K> v) {
  return v * v;
}

template <class T, int K>
KSTGP_INLINE Vec<T, K> magnitude(Vec<T, K> v) {
  using Bits = typename Native<T>::Bits;
  KSTGP_EACH_PART(k) v.part[k] = typename Native<T>::Real(Bits(v.part[k]) & (~Bits{} >> 1));
  return v;
}

// Returns 1 / v within 2 ulp, for a v whose reciprocal is normal. Intel's divider takes over ten
// cycles for a 512-bit vector, so a loop of many divisions gives it only some of them.
template <class T>
KSTGP_INLINE Vec<T> reciprocal_without_divider(Vec<T> v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    Vec<T> rough;
    rough.part[0] = _mm512_maskz_rcp14_ps(0xffff, v.part[0]);
    return rough + rough * (1.0f - v * rough);
  }
#endif
  return T(1) / v;
}

KSTGP_INLINE Vec<float> square_root(Vec<float> v) {
#if defined(__AVX512F__)
  v.part[0] = _mm512_maskz_sqrt_ps(0xffff, v.part[0]);
#elif defined(__AVX2__) && !defined(KSTGP_VECTOR_BYTES)
  v.part[0] = _mm256_sqrt_ps(v.part[0]);
#else
  for (int lane = 0; lane < kLanes<float>; ++lane)
    v.part[0][lane] = __builtin_sqrtf(v.part[0][lane]);
#endif
  return v;
}

// Keeps the compiler from fusing a product into the sum that uses it.
template <class T>
KSTGP_INLINE Vec<T> unfused(Vec<T> product) {
#if defined(__AVX2__) && !defined(KSTGP_VECTOR_BYTES)
  asm("" : "+v"(product.part[0]));
#endif
  return product;
}

// A number as a type, which lets a generic lambda unroll by it.
template <int K>
struct Count {
  static constexpr int kCount = K;
};

// The sum of a * b over the registers.
template <class T, int K>
KSTGP_INLINE Vec<T> dot_parts(Vec<T, K> a, Vec<T, K> b) {
  Vec<T> result;
  result.part[0] = a.part[0] * b.part[0];
  KSTGP_UNROLL for (int k = 1; k < K; ++k) result.part[0] += a.part[k] * b.part[k];
  return result;
}

// Adds the halves of a register until 16 bytes are left.
template <class T>
KSTGP_INLINE auto fold_to_16_bytes(Vec<T> v) {
  typedef T Quarter __attribute__((vector_size(16)));
  Quarter pieces[kVectorBytes / 16];
  __builtin_memcpy(pieces, v.part, kVectorBytes);
  if constexpr (kVectorBytes == 64) return (pieces[0] + pieces[2]) + (pieces[1] + pieces[3]);
  if constexpr (kVectorBytes == 32) return pieces[0] + pieces[1];
  return pieces[0];
}

template <class T>
KSTGP_INLINE T sum_lanes(Vec<T> v) {
  const auto folded = fold_to_16_bytes(v);
  if constexpr (sizeof(T) == 4) return (folded[0] + folded[2]) + (folded[1] + folded[3]);
  return folded[0] + folded[1];
}

typedef float Float4 __attribute__((vector_size(16)));

KSTGP_INLINE Float4 load4(const float* source) {
  Float4 loaded;
  __builtin_memcpy(&loaded, source, sizeof loaded);
  return loaded;
}

KSTGP_INLINE void store4(float* target, Float4 stored) {
  __builtin_memcpy(target, &stored, sizeof stored);
}

#if defined(__clang__) || __GNUC__ >= 12
#define KSTGP_SHUFFLE4(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef std::int32_t Int4 __attribute__((vector_size(16)));
#define KSTGP_SHUFFLE4(a, b, ...) __builtin_shuffle(a, b, Int4{__VA_ARGS__})
#endif

KSTGP_INLINE void transpose4(Float4 (&rows)[4]) {
  const Float4 low01 = KSTGP_SHUFFLE4(rows[0], rows[1], 0, 4, 1, 5);
  const Float4 high01 = KSTGP_SHUFFLE4(rows[0], rows[1], 2, 6, 3, 7);
  const Float4 low23 = KSTGP_SHUFFLE4(rows[2], rows[3], 0, 4, 1, 5);
  const Float4 high23 = KSTGP_SHUFFLE4(rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = KSTGP_SHUFFLE4(low01, low23, 0, 1, 4, 5);
  rows[1] = KSTGP_SHUFFLE4(low01, low23, 2, 3, 6, 7);
  rows[2] = KSTGP_SHUFFLE4(high01, high23, 0, 1, 4, 5);
  rows[3] = KSTGP_SHUFFLE4(high01, high23, 2, 3, 6, 7);
}

// The lane sums of four vectors at once.
KSTGP_INLINE Float4 sum_lanes4(const Vec<float>* v) {
  Float4 rows[4];
  KSTGP_UNROLL for (int k = 0; k < 4; ++k) rows[k] = fold_to_16_bytes(v[k]);
  const Float4 first =
      KSTGP_SHUFFLE4(rows[0], rows[1], 0, 1, 4, 5) + KSTGP_SHUFFLE4(rows[0], rows[1], 2, 3, 6, 7);
  const Float4 second =
      KSTGP_SHUFFLE4(rows[2], rows[3], 0, 1, 4, 5) + KSTGP_SHUFFLE4(rows[2], rows[3], 2, 3, 6, 7);
  return KSTGP_SHUFFLE4(first, second, 0, 2, 4, 6) + KSTGP_SHUFFLE4(first, second, 1, 3, 5, 7);
}

template <class T>
KSTGP_INLINE void sum_lanes_of_each(const Vec<T>* v, int count, T* totals) {
  int r = 0;
  if constexpr (sizeof(T) == 4) {
    for (; r + 4 <= count; r += 4) store4(totals + r, sum_lanes4(v + r));
  }
  for (; r < count; ++r) totals[r] = sum_lanes(v[r]);
}

// The standard library's versions would be shared between instruction sets (math/target.h).
template <class A, class B>
constexpr A smaller(A a, B b) {
  return A(b) < a ? A(b) : a;
}

template <class A, class B>
constexpr A larger(A a, B b) {
  return a < A(b) ? A(b) : a;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace kstgp::KSTGP_TARGET
