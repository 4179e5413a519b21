// These are the CUDA backend's entry points. Each enqueues kernels and returns without waiting for
// them, or throws std::runtime_error if a launch is refused.
#pragma once

#include <functional>
#include <string>

#include "../args.h"

namespace kstgp::gpu {

// Says how x, y and their gradients lie in memory. The 16-bit types go with Dtype::kFloat32.
enum class Storage { kCompute, kFloat16, kBfloat16 };

// Says where one call runs. Its device is already the current one.
struct Context {
  int device;
  Address stream;
  int multiprocessors;
  Index workspace_limit;                   // bytes, for all of the call's allocations
  std::function<Address(Index)> allocate;  // bytes that stay valid for work on `stream`
};

void solve(const SolveArgs& args, bool backward, const Context& context);

// Runs the exact method, whatever args.method says.
void evaluate(const EvaluateArgs& args, Storage storage, bool backward, const Context& context);

// Runs a summed layer's whole pass: the solve and then the evaluation, or their backward passes in
// the other order. The two arguments share the curves, or their gradient. With few rows of a Cauchy
// layer, one kernel does both.
void summed_layer(const SolveArgs& neurons, const EvaluateArgs& args, Storage storage,
                  bool backward, const Context& context);

// Runs nothing but log2 and exp2 instructions, and returns their number.
double special_function_loop(int steps, const Context& context);

// Returns an empty string if the driver and this build's architectures can serve the device.
std::string why_unusable(int device);

}  // namespace kstgp::gpu
