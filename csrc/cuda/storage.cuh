// These arrays' element type is known only at run time. The branch on it is the same in every
// thread and is taken once for a batch of elements, which saves a kernel for each type.
#pragma once

#include <type_traits>

#include "launch.cuh"

namespace kstgp::gpu {

KSTGP_INLINE float widen(float value) { return value; }
KSTGP_INLINE double widen(double value) { return value; }
KSTGP_INLINE float widen(__half value) { return __half2float(value); }
KSTGP_INLINE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

KSTGP_INLINE void put(float& target, float value) { target = value; }
KSTGP_INLINE void put(double& target, double value) { target = value; }
KSTGP_INLINE void put(__half& target, float value) { target = __float2half_rn(value); }
KSTGP_INLINE void put(__nv_bfloat16& target, float value) { target = __float2bfloat16_rn(value); }

// These offsets are first, first + stride, and so on.
struct StridedOffsets {
  Index first, stride;
  KSTGP_INLINE Index operator[](int k) const { return first + k * stride; }
};

template <class T>
struct StoredArray {
  Address data;
  Storage storage;

  static StoredArray of_compute_type(T* pointer) {
    return {reinterpret_cast<Address>(pointer), Storage::kCompute};
  }

  // Reads the first `count` offsets. The other values become zero.
  template <class Offsets, int Size>
  KSTGP_INLINE void load(const Offsets& offsets, int count, T (&values)[Size]) const {
    typed([&](auto* array) {
      KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) {
        values[k] = k < count ? widen(array[offsets[k]]) : T(0);
      }
    });
  }

  template <class Offsets, int Size>
  KSTGP_INLINE void store(const Offsets& offsets, int count, const T (&values)[Size]) const {
    typed([&](auto* array) {
      KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) {
        if (k < count) put(array[offsets[k]], values[k]);
      }
    });
  }

  KSTGP_INLINE T load(Index offset) const {
    T value;
    typed([&](auto* array) { value = widen(array[offset]); });
    return value;
  }

  KSTGP_INLINE void store(Index offset, T value) const {
    typed([&](auto* array) { put(array[offset], value); });
  }

  // Starts to read the elements at walk(visit)'s offsets. Nothing here waits for them: 16-bit
  // values stay as bits until `widen_fetched`.
  template <class Walk, int Size>
  KSTGP_INLINE void fetch(Walk walk, T (&bits)[Size]) const {
    KSTGP_GPU_UNROLL for (T& value : bits) value = 0;
    if constexpr (std::is_same_v<T, float>) {
      if (storage != Storage::kCompute) {
        const auto* array = reinterpret_cast<const unsigned short*>(data);
        return walk([&](int k, Index offset) { bits[k] = __int_as_float(array[offset]); });
      }
    }
    walk([&](int k, Index offset) { bits[k] = reinterpret_cast<const T*>(data)[offset]; });
  }

  template <int Size>
  KSTGP_INLINE void widen_fetched(const T (&bits)[Size], T (&values)[Size]) const {
    typed([&](auto* array) {
      KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) values[k] = from_bits(array, bits[k]);
    });
  }

  template <class Walk, int Size>
  KSTGP_INLINE void scatter(Walk walk, const T (&values)[Size]) const {
    typed([&](auto* array) { walk([&](int k, Index offset) { put(array[offset], values[k]); }); });
  }

 private:
  static KSTGP_INLINE T from_bits(const T*, T bits) { return bits; }
  static KSTGP_INLINE float from_bits(const __half*, float bits) {
    return widen(__ushort_as_half(__float_as_int(bits)));
  }
  static KSTGP_INLINE float from_bits(const __nv_bfloat16*, float bits) {
    return __int_as_float(unsigned(__float_as_int(bits)) << 16);
  }

  template <class Visit>
  KSTGP_INLINE void typed(Visit visit) const {
    if constexpr (std::is_same_v<T, float>) {
      if (storage == Storage::kFloat16) return visit(reinterpret_cast<__half*>(data));
      if (storage == Storage::kBfloat16) return visit(reinterpret_cast<__nv_bfloat16*>(data));
    }
    visit(reinterpret_cast<T*>(data));
  }
};

// Returns how many of a batch's `size` elements exist. `remaining` may be negative.
KSTGP_INLINE int batch_count(Index remaining, int size) {
  return remaining < 0 ? 0 : int(smaller(remaining, size));
}

}  // namespace kstgp::gpu
