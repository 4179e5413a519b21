// One thread's solve, for the solve kernel and for the kernels that have it fused in.
#pragma once

#include "launch.cuh"

namespace kstgp::gpu {

// Writes a neuron's curve, or with Backward turns the curve's gradient into the parameters'.
template <bool Backward, class Neuron>
KSTGP_INLINE void solve_neuron(const SolveArgs& args, Index input, Index output, Neuron& neuron,
                               typename Neuron::Fields& grad) {
  using T = typename Neuron::T;
  const int points = neuron.points();
  const auto parameter = [&](const Strided& array, int point = 0) {
    return reinterpret_cast<const T*>(
        array.data)[output * array.output_stride + input * array.input_stride +
                    point * array.point_stride];
  };
  for (int j = 0; j < points; ++j) {
    neuron.curve.centre[j] = parameter(args.control_x, j);
    neuron.value[j] = args.control_y.data ? parameter(args.control_y, j) : T(j == output);
  }
  neuron.curve.lengthscale = parameter(args.lengthscale);
  neuron.curve.alpha = args.alpha.data ? parameter(args.alpha) : T(1);
  neuron.noise = parameter(args.noise);
  neuron.solve(args.linear_mean, args.gain);
  if (args.bias && input == 0) neuron.curve.level += reinterpret_cast<const T*>(args.bias)[output];

  T* fields =
      reinterpret_cast<T*>(args.curves) + input * field_count(points) * args.outputs + output;
  const auto move = [&](int field, T& own) {
    if constexpr (Backward) {
      own = fields[field * args.outputs];
    } else {
      fields[field * args.outputs] = own;
    }
  };
  auto& moved = Backward ? grad : neuron.curve;
  move(kLevel, moved.level);
  move(kSlope, moved.slope);
  move(kLengthscale, moved.lengthscale);
  move(kAlpha, moved.alpha);
  for (int j = 0; j < points; ++j) {
    move(kCentres + j, moved.centre[j]);
    move(kCentres + points + j, moved.weight[j]);
  }
  if constexpr (Backward) {
    const bool kernel_grads = args.grad_lengthscale || args.grad_alpha;
    const T grad_noise = neuron.backward(grad, args.linear_mean, args.gain, kernel_grads);
    const Index index = output * args.inputs + input;
    const auto store = [](Address array, Index offset, T value) {
      if (array) reinterpret_cast<T*>(array)[offset] = value;
    };
    for (int j = 0; j < points; ++j) {
      store(args.grad_control_x, index * points + j, grad.centre[j]);
      store(args.grad_control_y, index * points + j, grad.weight[j]);
    }
    store(args.grad_lengthscale, index, grad.lengthscale);
    store(args.grad_alpha, index, grad.alpha);
    store(args.grad_noise, index, grad_noise);
  }
}

// Only a Cauchy layer with so many points in float32 has fused kernels, to keep the build short.
constexpr int kFusedPoints = 6;

template <bool Backward>
KSTGP_INLINE void solve_fused(const SolveArgs& args, Index input, Index output) {
  using Own = Neuron<float, kFusedPoints, true, InPlace, CauchyKernel>;
  Own neuron{};
  Own::Fields grad;
  solve_neuron<Backward>(args, input, output, neuron, grad);
}

}  // namespace kstgp::gpu
