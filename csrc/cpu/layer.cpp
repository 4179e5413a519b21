// A layer's whole forward or backward pass in one call from Python.
#include "driver.h"
#include "team.h"

namespace kstgp::cpu {
namespace {

SolveArgs solve_args(const LayerShape& shape, const LayerTensors& tensors, Address curves) {
  const auto points = [&](Address data) {
    return Strided{data, shape.inputs * shape.points, shape.points, 1};
  };
  const auto setting = [&](Address data) { return Strided{data, shape.inputs, 1, 0}; };
  SolveArgs args{};
  args.dtype = shape.dtype;
  args.outputs = shape.outputs;
  args.inputs = shape.inputs;
  args.points = shape.points;
  args.linear_mean = shape.linear_mean;
  args.gain = shape.gain;
  args.control_x = points(tensors.control_x);
  args.control_y = points(tensors.control_y);
  args.lengthscale = setting(tensors.lengthscale);
  args.alpha = setting(tensors.alpha);
  args.noise = setting(tensors.noise);
  args.bias = tensors.bias;
  args.curves = curves;
  return args;
}

EvaluateArgs evaluate_args(const LayerShape& shape, Address x, Address curves, Address y) {
  return {shape.dtype,
          shape.layout,
          shape.method,
          shape.rows,
          shape.inputs,
          shape.outputs,
          shape.inner,
          shape.points,
          x,
          curves,
          y,
          0,
          0,
          false,
          shape.cauchy};
}

Index element_bytes(const LayerShape& shape) { return shape.dtype == Dtype::kFloat32 ? 4 : 8; }

Memory allocate_curves(const LayerShape& shape) {
  const Index count = shape.inputs * field_count(shape.points) * shape.outputs;
  Memory curves = allocate(count * element_bytes(shape) + 1);
  if (!curves) throw std::bad_alloc();
  return curves;
}

Address address(const Memory& memory) { return reinterpret_cast<Address>(memory.get()); }

}  // namespace

bool layer_forward(const LayerShape& shape, const LayerTensors& tensors, Address y, Address curves,
                   int instruction_set, int threads) {
  if (!solve(solve_args(shape, tensors, curves), instruction_set, threads)) return false;
  evaluate(evaluate_args(shape, tensors.x, curves, y), instruction_set, threads);
  return true;
}

void layer_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y,
                    Address curves, const LayerTensors& grads, int instruction_set, int threads) {
  Memory solved_again, grad_curves;
  if (!curves) {
    curves = address(solved_again = allocate_curves(shape));
    solve(solve_args(shape, tensors, curves), instruction_set, threads);
  }
  const bool of_neurons =
      grads.control_x || grads.control_y || grads.lengthscale || grads.alpha || grads.noise;
  if (of_neurons || grads.bias) grad_curves = allocate_curves(shape);
  EvaluateArgs evaluation = evaluate_args(shape, tensors.x, curves, grad_y);
  evaluation.grad_x = grads.x;
  evaluation.grad_curves = address(grad_curves);
  evaluation.kernel_grads = grads.lengthscale || grads.alpha;
  evaluate_backward(evaluation, instruction_set, threads);
  if (grads.bias) {  // The first input's levels carry the bias.
    std::copy_n(grad_curves.get(), shape.outputs * element_bytes(shape),
                reinterpret_cast<char*>(grads.bias));
  }
  if (!of_neurons) return;
  SolveArgs args = solve_args(shape, tensors, address(grad_curves));
  args.grad_control_x = grads.control_x;
  args.grad_control_y = grads.control_y;
  args.grad_lengthscale = grads.lengthscale;
  args.grad_alpha = grads.alpha;
  args.grad_noise = grads.noise;
  solve_backward(args, instruction_set, threads);
}

}  // namespace kstgp::cpu
