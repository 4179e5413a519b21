#include "launch.cuh"
#include "layouts.h"

namespace kstgp::gpu {
namespace {

constexpr int kChains = 8;

struct LoopJob {
  int steps;
  float* sink;  // [blocks, kThreads]
};

// Repeats value = exp2(-log2(value)), to measure the special-function units' peak. Each thread runs
// kChains independent chains, and stores their sum so that the compiler keeps them.
KSTGP_KERNEL(8) special_function_kernel(LoopJob job) {
  float values[kChains];
  KSTGP_GPU_UNROLL for (int k = 0; k < kChains; ++k) values[k] = 2 + k + threadIdx.x;
  for (int step = 0; step < job.steps; ++step) {
    // The sign costs nothing, and keeps the compiler from cancelling the pair.
    KSTGP_GPU_UNROLL for (float& value : values) value = hardware::exp2(-hardware::log2(value));
  }
  float sum = 0;
  KSTGP_GPU_UNROLL for (float value : values) sum += value;
  job.sink[blockIdx.x * kThreads + threadIdx.x] = sum;
}

}  // namespace

void evaluate(const EvaluateArgs& args, Storage storage, bool backward, const Context& context) {
  if (args.layout == Layout::kChannels) return channels(args, storage, backward, context);
  (backward ? summed_backward : summed_forward)(args, nullptr, storage, context);
}

void summed_layer(const SolveArgs& neurons, const EvaluateArgs& args, Storage storage,
                  bool backward, const Context& context) {
  (backward ? summed_backward : summed_forward)(args, &neurons, storage, context);
}

double special_function_loop(int steps, const Context& context) {
  const Index blocks = Index(context.multiprocessors) * kBlocksPerMultiprocessor;
  const LoopJob job{steps, allocate<float>(blocks * kThreads, context)};
  launch(special_function_kernel, "special_function_loop", blocks, job, context);
  return 2.0 * kChains * steps * blocks * kThreads;
}

std::string why_unusable(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, special_function_kernel);
  if (status == cudaSuccess) return "";
  cudaGetLastError();
  return cudaGetErrorString(status);
}

}  // namespace kstgp::gpu
