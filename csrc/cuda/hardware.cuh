// This is all that the kernels take from CUDA. tests/support/cuda/shim supplies the same names to a
// host compiler, so that the kernels can run without a GPU.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace kstgp::hardware {

// Each of these is one instruction. Without .ftz they would need more, to scale denormals.

// The error is up to 2^-22 for x in [0.5, 2], which near 1 is no relative accuracy at all.
// Elsewhere it is up to 2 ulp.
__device__ __forceinline__ float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The error is up to 2 ulp.
__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The error is up to 1 ulp.
__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns the block's shared memory, uninitialised. A kernel calls this once.
template <class Layout>
__device__ __forceinline__ Layout& shared() {
  __shared__ Layout memory;
  return memory;
}

}  // namespace kstgp::hardware
#endif
