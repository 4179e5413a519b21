// Compiled once per instruction set, with KSTGP_TARGET naming it.
#include "basis.h"
#include "feature_pass.h"
#include "jet_pass.h"
#include "passes.h"

namespace kstgp::KSTGP_TARGET {
namespace {

// Calls visit(a zero of the layer's dtype, part) on parts of the tile with about equal outputs.
template <class Visit>
void for_passes(Dtype dtype, Tile tile, Visit visit) {
  const Index passes = ceil_div(tile.outputs.size(), kMostPassOutputs);
  for_pieces(tile.outputs, ceil_div(tile.outputs.size(), 16 * passes) * 16, [&](Range outputs) {
    if (dtype == Dtype::kFloat32) visit(float{}, Tile{tile.rows, tile.inputs, outputs});
    if (dtype == Dtype::kFloat64) visit(double{}, Tile{tile.rows, tile.inputs, outputs});
  });
}

void forward(const cpu::TiedShape& shape, const cpu::TiedTensors& tensors, Address y, Tile tile,
             cpu::ScratchBlock block) {
  for_passes(shape.dtype, tile, [&](auto zero, Tile part) {
    TiedForward<decltype(zero)>(shape, tensors, part, Scratch(block)).run(y);
  });
}

void backward(const cpu::TiedShape& shape, const cpu::TiedTensors& tensors, Address grad_y,
              const cpu::TiedTensors& grads, bool kernel_grads, Tile tile,
              cpu::ScratchBlock block) {
  for_passes(shape.dtype, tile, [&](auto zero, Tile part) {
    TiedBackward<decltype(zero)>(shape, tensors, grads, kernel_grads, part, Scratch(block))
        .run(grad_y);
  });
}

template <bool Backward>
void features(const EvaluateArgs& args, Tile tile, cpu::ScratchBlock block) {
  if (args.dtype == Dtype::kFloat32) FeaturePass<float>(args, Backward, Scratch(block)).run(tile);
  if (args.dtype == Dtype::kFloat64) FeaturePass<double>(args, Backward, Scratch(block)).run(tile);
}

template <bool Backward>
void jet(const cpu::JetArgs& args, Range rows) {
  if (args.dtype == Dtype::kFloat32) JetPass<float>(args).run<Backward>(rows);
  if (args.dtype == Dtype::kFloat64) JetPass<double>(args).run<Backward>(rows);
}

}  // namespace

extern const cpu::TiedKernels kTiedKernels = {solve_basis<false>, solve_basis<true>, forward,
                                              backward,           features<false>,   features<true>,
                                              jet<false>,         jet<true>,         kVectorBytes};

}  // namespace kstgp::KSTGP_TARGET
