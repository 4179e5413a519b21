// The CPU backend's entry points: they pick the instruction set and share a call among threads.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace kstgp::cpu {

// Those that were built and that this CPU runs, best first. Calls name one by its position.
std::vector<std::string> instruction_sets();

const Kernels& kernels(int instruction_set);

bool has_openmp();

// Returns whether every lengthscale, alpha and noise was valid.
bool solve(const SolveArgs& args, int instruction_set, int threads);
void solve_backward(const SolveArgs& args, int instruction_set, int threads);
void evaluate(const EvaluateArgs& args, int instruction_set, int threads);
void evaluate_backward(const EvaluateArgs& args, int instruction_set, int threads);
// Either pass for so many summed layers of the shape of `args`, whose arrays follow one another.
void evaluate_members(const EvaluateArgs& args, Index members, bool backward, int instruction_set,
                      int threads);

// What a forward pass leaves for its backward pass, which computes again whatever is 0.
struct Kept {
  Address curves;  // A forward pass needs them unless it is fused.
  Address plans;   // The threads share this room, and keep the table's plans that fit in it.
  Index plan_bytes;
};

// These say, from the shapes alone, whether a pass is fused, how it solves if not, and whether a
// table may serve it.
bool fuses(const LayerShape& shape, int instruction_set);
bool solves_along_inputs(const LayerShape& shape, int instruction_set);
bool may_table(const LayerShape& shape, int instruction_set);

// A whole pass: the solve and the evaluation. The forward returns as `solve` does.
bool layer_forward(const LayerShape& shape, const LayerTensors& tensors, Address y, Kept kept,
                   int instruction_set, int threads);
void layer_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y, Kept kept,
                    const LayerTensors& grads, int instruction_set, int threads);

// The fused backward pass of so many samples, each of a shape that `fuses`. x, grad_y and all the
// gradients have the samples as their first dimension.
void layer_sample_backward(const LayerShape& shape, Index samples, const LayerTensors& tensors,
                           Address grad_y, const LayerTensors& grads, int instruction_set,
                           int threads);

TableReport report_table(const EvaluateArgs& args, int instruction_set);
double multiply_add_loop(Index steps, int instruction_set, int threads);

}  // namespace kstgp::cpu
