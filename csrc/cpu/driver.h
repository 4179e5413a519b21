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

// The solve and the evaluation together. The forward returns as `solve` does. Unless the two
// are fused, it fills `curves`. Without them, the backward solves again.
bool fuses(const LayerShape& shape, int instruction_set);
bool layer_forward(const LayerShape& shape, const LayerTensors& tensors, Address y, Address curves,
                   int instruction_set, int threads);
void layer_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y,
                    Address curves, const LayerTensors& grads, int instruction_set, int threads);

TableReport report_table(const EvaluateArgs& args, int instruction_set);
double multiply_add_loop(Index steps, int instruction_set, int threads);

}  // namespace kstgp::cpu
