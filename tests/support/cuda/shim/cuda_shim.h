// What csrc/cuda/hardware.cuh takes from CUDA, for a host compiler. Tests only.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, gridDim;
void __syncthreads();

using cudaError_t = int;
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
constexpr cudaError_t cudaSuccess = 0;

cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);

namespace shim {

cudaError_t run_grid(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& body);
cudaError_t take_injected_error();
void* shared_memory(std::size_t bytes);

float log2_with_error(float x);
float exp2_with_error(float x);
float reciprocal_with_error(float x);

}  // namespace shim

template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void** arguments,
                             std::size_t, cudaStream_t stream) {
  static_assert(sizeof(Job) <= 4096, "too large for a kernel's parameters");
  return shim::run_grid(grid, block, stream, [&] { kernel(*static_cast<Job*>(arguments[0])); });
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return shim::take_injected_error();
}

struct __half {
#ifdef __aarch64__
  __fp16 value;
#else
  _Float16 value;
#endif
};
inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {decltype(__half::value)(value)}; }

struct __nv_bfloat16 {
  std::uint16_t bits;
};

inline float __int_as_float(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __float_as_int(float value) {
  int bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline __half __ushort_as_half(unsigned short bits) {
  __half half;
  std::memcpy(&half, &bits, sizeof half);
  return half;
}

inline float __bfloat162float(__nv_bfloat16 half) {
  return __int_as_float(std::uint32_t(half.bits) << 16);
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  if (isnan(value)) return {0x7fff};
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return {std::uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

namespace kstgp::hardware {

inline float log2(float x) { return shim::log2_with_error(x); }
inline float exp2(float x) { return shim::exp2_with_error(x); }
inline float reciprocal(float x) { return shim::reciprocal_with_error(x); }

template <class Layout>
Layout& shared() {
  static_assert(sizeof(Layout) <= 48 << 10, "too large for static shared memory");
  return *static_cast<Layout*>(shim::shared_memory(sizeof(Layout)));
}

}  // namespace kstgp::hardware
