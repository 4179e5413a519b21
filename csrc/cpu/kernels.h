// What each instruction set's object offers to the threading driver: serial kernels over one tile.
#pragma once

#include <cstddef>

#include "../args.h"

namespace kstgp::cpu {

struct Range {
  Index begin, end;
  __attribute__((always_inline)) Index size() const { return end - begin; }
};

struct Tile {
  Range rows, inputs, outputs;
};

// One thread's working memory, aligned to 64 bytes and of at least kSmallestScratch bytes.
constexpr std::size_t kSmallestScratch = std::size_t{6} << 20;
struct ScratchBlock {
  char* data;
  std::size_t bytes;
};

// Kernels call this between their inner loops, with about the work done since the last call. It
// throws when the user has interrupted the call.
void report_progress(Index kernel_values);

// Returns whether every lengthscale, alpha and noise was valid.
using SolveKernel = bool (*)(const SolveArgs&, Tile, ScratchBlock);
// Summed outputs, their input gradients and every grad_curves are added to; the driver zeroes them.
using EvaluateKernel = void (*)(const EvaluateArgs&, Tile, ScratchBlock);

struct TiedKernels;

struct Kernels {
  const char* name;
  const TiedKernels* tied;  // They have an object of their own.
  SolveKernel solve, solve_backward;
  EvaluateKernel evaluate, evaluate_backward;
  // A whole pass for few rows. It adds to y or to x's gradient, and sets the other gradients.
  bool (*fused_forward)(const LayerShape&, const LayerTensors&, Address y, Tile, ScratchBlock);
  void (*fused_backward)(const LayerShape&, const LayerTensors&, Address grad_y,
                         const LayerTensors& grads, Tile, ScratchBlock);
  // The solve of a wide layer. With gradients to set, `curves` holds theirs.
  bool (*solve_along_inputs)(const LayerShape&, const LayerTensors&, Address curves,
                             const LayerTensors* grads, Tile, ScratchBlock);
  bool (*solves_along_inputs)(const LayerShape&);
  bool (*should_fuse)(const LayerShape&);
  double (*fused_cost)(const LayerShape&, Index inputs, Index outputs);
  // The estimates of cost.h: for solving so many neurons, and for one input of a tile.
  double (*solve_cost)(const SolveArgs&, Index neurons);
  double (*input_cost)(const EvaluateArgs&, Index rows, Index outputs);
  bool (*table_may_serve)(const EvaluateArgs&, Index rows, Index outputs);
  TableReport (*report_table)(const EvaluateArgs&, ScratchBlock);
  double (*multiply_add_loop)(Index steps);  // Returns how many float32 multiply-adds it did.
};

}  // namespace kstgp::cpu
