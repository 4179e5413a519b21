// These functions size grids and launch them.
#pragma once

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "driver.h"
#include "scalar_math.cuh"

// `resident` blocks must fit on a multiprocessor at once. Left to guess, ptxas spills to fit more.
#define KSTGP_KERNEL(resident) __global__ void __launch_bounds__(kThreads, resident)
#define KSTGP_HOST_DEVICE __host__ __device__ __forceinline__

namespace kstgp::gpu {

constexpr int kThreads = 128;  // Every block has so many.
constexpr int kWarp = 32;

// Work is split until each multiprocessor has about this many blocks, so the last wave is short.
constexpr int kBlocksPerMultiprocessor = 32;

KSTGP_HOST_DEVICE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
KSTGP_HOST_DEVICE Index smaller(Index a, Index b) { return a < b ? a : b; }

struct Range {
  Index begin, end;
  KSTGP_HOST_DEVICE Index size() const { return end - begin; }
  // Returns the index-th run of `length`.
  KSTGP_HOST_DEVICE Range part(Index index, Index length) const {
    return {begin + index * length, smaller(begin + (index + 1) * length, end)};
  }
};

// Reads a thread's or a block's index as coordinates, the fastest first.
struct IndexDecoder {
  unsigned rest;
  KSTGP_INLINE int take(unsigned base) {
    const int coordinate = rest % base;
    rest /= base;
    return coordinate;
  }
};

// Returns how many of `count` items a block takes side by side, when its other threads (of
// `threads`) take further rows. The widest is best for memory; a narrower one must leave clearly
// fewer idle.
inline int pick_width(Index count, int most, int threads) {
  count = std::max<Index>(count, 1);
  const auto busy = [&](int width) { return double(threads / width) / ceil_div(count, width); };
  const int widest = smaller(count, most);
  int best = widest;
  for (int width = widest - 1; width >= ceil_div(widest, 4); --width) {
    if (busy(width) > 1.1 * busy(best)) best = width;
  }
  return best;
}

// A Split cuts an axis into `count` runs of `length`, each for blocks of its own.
struct Split {
  int count;
  Index length;
};

// Cuts `size` into at most `most` multiples of `unit`, until `blocks` per run fill the GPU.
inline Split split_axis(Index size, Index unit, Index blocks, Index most, const Context& context) {
  const Index wanted = Index(context.multiprocessors) * kBlocksPerMultiprocessor / blocks;
  const Index units = std::max<Index>(ceil_div(size, unit), 1);
  const Index each = ceil_div(units, std::max<Index>(smaller(wanted, most), 1));
  return {int(ceil_div(units, each)), each * unit};
}

template <class T>
T* allocate(Index count, const Context& context) {
  return count ? reinterpret_cast<T*>(context.allocate(count * Index(sizeof(T)))) : nullptr;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that a later call does not take the blame.
  throw std::runtime_error(std::string("CUDA error in ") + action + ": " +
                           cudaGetErrorString(status));
}

template <class Job>
void launch(void (*kernel)(Job), const char* name, Index blocks, Job job, const Context& context) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    throw std::runtime_error(std::string(name) + " needs more blocks than one grid holds");
  }
  // The statically linked runtime is not torch's, and may be new to this thread.
  check(cudaSetDevice(context.device), "cudaSetDevice");
  void* arguments[] = {&job};
  const auto stream = reinterpret_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), arguments, 0, stream), name);
}

}  // namespace kstgp::gpu
