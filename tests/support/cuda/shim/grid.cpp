// Runs a launch grid, one block after another. Each thread is a fiber that runs until it meets a
// barrier or ends. That is the most uneven schedule a GPU could choose, and blocks alternate its
// direction, so a missing barrier gives a wrong result. Shared memory starts as NaN.
#include <ucontext.h>

#include <memory>
#include <mutex>
#include <vector>

#include "cuda_shim.h"

dim3 threadIdx, blockIdx, gridDim;

// The tests read and write this through ctypes.
struct Controls {
  std::int64_t launches, device;
  std::uintptr_t stream;
  std::int64_t fail_after;   // this many more launches succeed, then one fails; -1 for none
  std::int64_t last_blocks;  // runs only so many blocks at the end of each grid; 0 for all
};
extern "C" {
__attribute__((visibility("default"))) Controls shim_controls{0, 0, 0, -1, 0};
}

namespace {

enum Error { kInjected = 1, kInvalidGrid, kDivergentBarrier };
constexpr std::size_t kStackBytes = 128 << 10;

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool ended = true;
};

std::mutex one_grid_at_a_time;
std::vector<std::unique_ptr<Fiber>> fibers;
ucontext_t scheduler;
const std::function<void()>* kernel_body;
std::vector<unsigned char> block_memory;

void fiber_main() {
  for (;;) {  // A fiber serves the same thread of every block.
    (*kernel_body)();
    fibers[threadIdx.x]->ended = true;
    __syncthreads();
  }
}

void add_fiber() {
  Fiber& fiber = *fibers.emplace_back(new Fiber);
  getcontext(&fiber.context);
  fiber.context.uc_stack = {};
  fiber.context.uc_stack.ss_sp = fiber.stack.get();
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, fiber_main, 0);
  fiber.context.uc_stack = {};  // Or AddressSanitizer would clear the stack's marks at each switch.
}

bool run_block(unsigned threads) {
  block_memory = std::vector<unsigned char>();
  for (;;) {
    unsigned ended = 0;
    for (unsigned turn = 0; turn < threads; ++turn) {
      threadIdx.x = (blockIdx.x + shim_controls.launches) % 2 ? threads - 1 - turn : turn;
      Fiber& fiber = *fibers[threadIdx.x];
      fiber.ended = false;
      swapcontext(&scheduler, &fiber.context);
      ended += fiber.ended;
    }
    if (ended) return ended == threads;
  }
}

}  // namespace

void __syncthreads() { swapcontext(&fibers[threadIdx.x]->context, &scheduler); }

void* shim::shared_memory(std::size_t bytes) {
  if (block_memory.empty()) block_memory.assign(bytes, 0xff);
  return block_memory.data();
}

cudaError_t shim::take_injected_error() {
  return shim_controls.fail_after >= 0 && shim_controls.fail_after-- == 0 ? kInjected : cudaSuccess;
}

cudaError_t shim::run_grid(dim3 grid, dim3 block, cudaStream_t stream,
                           const std::function<void()>& body) {
  const std::lock_guard lock(one_grid_at_a_time);
  if (const cudaError_t error = take_injected_error()) return error;
  if (grid.x == 0 || grid.x >> 31 || block.x == 0 || block.x > 1024) return kInvalidGrid;
  ++shim_controls.launches;
  shim_controls.stream = reinterpret_cast<std::uintptr_t>(stream);
  while (fibers.size() < block.x) add_fiber();
  kernel_body = &body;
  gridDim = grid;
  const std::int64_t last = shim_controls.last_blocks;
  for (blockIdx.x = last && last < grid.x ? grid.x - last : 0; blockIdx.x < grid.x; ++blockIdx.x) {
    if (run_block(block.x)) continue;
    fibers.clear();
    return kDivergentBarrier;
  }
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  shim_controls.device = device;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == kInjected) return "an injected failure";
  return error == kInvalidGrid ? "invalid configuration" : "some threads ended before a barrier";
}
