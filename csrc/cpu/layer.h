// A whole pass of a contiguous float32 layer in one call, for kstgp_fast/shortcut.py.
#pragma once

#include <array>
#include <memory>
#include <tuple>
#include <vector>

#include "driver.h"

namespace kstgp::cpu {

// rows, outputs, inputs, points, method, tied, linear mean, gain; then x, the five parameters, the
// curves, and y or its gradient. For a tied layer, "y" is the features of Layout::kFeatures. A
// tuple crosses from Python faster than an object.
using PlainLayer =
    std::tuple<Index, Index, Index, int, Method, bool, bool, double, std::array<Address, 8>>;

struct LayerSteps {
  bool tied;
  std::vector<float> identity;  // A tied layer solves for the curves with these control values.
  SolveArgs solve;
  EvaluateArgs evaluate;

  explicit LayerSteps(const PlainLayer& layer) {
    const auto& [rows, outputs, inputs, points, method, is_tied, linear_mean, gain, addresses] =
        layer;
    const auto& [x, control_x, control_y, lengthscale, alpha, noise, curves, y] = addresses;
    tied = is_tied;
    const Index width = tied ? points : outputs, step = tied ? 0 : inputs;
    solve = {Dtype::kFloat32,
             width,
             inputs,
             points,
             linear_mean,
             gain,
             {control_x, step * points, points, 1},
             {control_y, step * points, points, 1},
             {lengthscale, step, 1, 0},
             {alpha, step, 1, 0},
             {noise, step, 1, 0},
             curves,
             0,
             0,
             0,
             0,
             0};
    evaluate = {Dtype::kFloat32,
                tied ? Layout::kFeatures : Layout::kSummed,
                method,
                rows,
                inputs,
                width,
                1,
                points,
                x,
                curves,
                y,
                0,
                0,
                false};
    if (!tied) return;
    identity.resize(points * points);
    for (int j = 0; j < points; ++j) identity[j * points + j] = 1;
    solve.control_y = {reinterpret_cast<Address>(identity.data()), points, 0, 1};
  }

  // The first input's levels, which carry the bias.
  float* levels() const { return reinterpret_cast<float*>(solve.curves) + kLevel * solve.outputs; }
};

// Returns whether every lengthscale, alpha and noise was valid.
inline bool layer_forward(const PlainLayer& layer, int instruction_set, int threads, Address bias) {
  const LayerSteps steps(layer);
  if (!solve(steps.solve, instruction_set, threads)) return false;
  for (Index output = 0; bias && output < steps.solve.outputs; ++output) {
    steps.levels()[output] += reinterpret_cast<const float*>(bias)[output];
  }
  evaluate(steps.evaluate, instruction_set, threads);
  return true;
}

// `grads` are those of x, control_x, control_y and the bias. A tied layer has the first two only.
inline void layer_backward(const PlainLayer& layer, int instruction_set, int threads,
                           const std::array<Address, 4>& grads) {
  const auto& [grad_x, grad_control_x, grad_control_y, grad_bias] = grads;
  LayerSteps steps(layer);
  SolveArgs& args = steps.solve;
  const Index curves = args.inputs * field_count(args.points) * args.outputs;
  const Index positions = args.inputs * args.points;
  const bool solves = grad_control_x || grad_control_y;
  std::unique_ptr<float[]> storage;
  args.curves = 0;
  if (solves || grad_bias) {
    storage.reset(new float[16 + curves + (steps.tied ? args.outputs * positions : 0)]);
    args.curves = (reinterpret_cast<Address>(storage.get()) + 63) / 64 * 64;
  }
  steps.evaluate.grad_x = grad_x;
  steps.evaluate.grad_curves = args.curves;
  evaluate_backward(steps.evaluate, instruction_set, threads);
  for (Index output = 0; grad_bias && output < args.outputs; ++output) {
    reinterpret_cast<float*>(grad_bias)[output] = steps.levels()[output];
  }
  if (!solves) return;
  args.grad_control_x = steps.tied ? args.curves + curves * sizeof(float) : grad_control_x;
  args.grad_control_y = grad_control_y;
  solve_backward(args, instruction_set, threads);
  if (!steps.tied) return;
  const float* each = reinterpret_cast<const float*>(args.grad_control_x);
  float* total = reinterpret_cast<float*>(grad_control_x);
  for (Index output = 0; output < args.outputs; ++output, each += positions) {
    for (Index k = 0; k < positions; ++k) total[k] = output ? total[k] + each[k] : each[k];
  }
}

}  // namespace kstgp::cpu
