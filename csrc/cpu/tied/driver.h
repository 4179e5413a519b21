// The tied layer's entry points. Its shape has at least one image, channel and output.
#pragma once

#include "kernels.h"

namespace kstgp::cpu {

// What a trainable layer's basis is solved from. Each array is contiguous.
struct BasisSource {
  Address control_x;                  // [inputs, points]; 0 says that the basis is given
  Address lengthscale, alpha, noise;  // [inputs]
  bool linear_mean;
  double gain;
};

// With a source, it first fills the basis. It returns whether the source's kernels were all valid.
bool tied_forward(const TiedShape& shape, const TiedTensors& tensors, const BasisSource& source,
                  Address y, int instruction_set, int threads);

// With a source, the basis's gradient goes on through the solve, and grads.basis gets control_x's.
void tied_backward(const TiedShape& shape, const TiedTensors& tensors, const BasisSource& source,
                   Address grad_y, const TiedTensors& grads, bool kernel_grads, int instruction_set,
                   int threads);

// The two passes for so many layers of this shape, with given bases and no bias, whose arrays
// follow one another.
void tied_members(const TiedShape& shape, Index members, const TiedTensors& tensors, Address y,
                  int instruction_set, int threads);
void tied_members_backward(const TiedShape& shape, Index members, const TiedTensors& tensors,
                           Address grad_y, const TiedTensors& grads, bool kernel_grads,
                           int instruction_set, int threads);

// Either pass of jet_pass.h.
void evaluate_jet(const EvaluateArgs& args, Index directions, bool is_mixed, bool backward,
                  int instruction_set, int threads);

// Either pass of the layout kFeatures.
void evaluate_features(const EvaluateArgs& args, bool backward, int instruction_set, int threads);

}  // namespace kstgp::cpu
