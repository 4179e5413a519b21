// A layer's whole forward or backward pass in one call from Python.
#include "accumulator.h"
#include "driver.h"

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

// Fills the curves, or with `grads` takes their gradient back. Returns whether all were valid.
bool solve_layer(const LayerShape& shape, const LayerTensors& tensors, Address curves,
                 const LayerTensors* grads, int instruction_set, int threads) {
  const Kernels& chosen = kernels(instruction_set);
  SolveArgs args = solve_args(shape, tensors, curves);
  if (chosen.solves_along_inputs(shape)) {
    const Partition cut = partition_solve(chosen, args, threads);
    std::atomic<bool> valid{true};
    run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
      const Tile tile = cut.tile(task, 1, shape.inputs, shape.outputs);
      if (!chosen.solve_along_inputs(shape, tensors, curves, grads, tile, scratch)) valid = false;
    });
    return valid;
  }
  if (!grads) return solve(args, instruction_set, threads);
  args.grad_control_x = grads->control_x;
  args.grad_control_y = grads->control_y;
  args.grad_lengthscale = grads->lengthscale;
  args.grad_alpha = grads->alpha;
  args.grad_noise = grads->noise;
  solve_backward(args, instruction_set, threads);
  return true;
}

Memory allocate_curves(const LayerShape& shape) {
  const Index count = shape.inputs * field_count(shape.points) * shape.outputs;
  Memory curves = allocate(count * element_bytes(shape.dtype) + 1);
  if (!curves) throw std::bad_alloc();
  return curves;
}

Address address(const Memory& memory) { return reinterpret_cast<Address>(memory.get()); }

// The plans begin with the circumstances of the forward pass, since its tiles depend on those.
void use_plans(EvaluateArgs& args, Kept kept, int instruction_set, int threads, bool backward) {
  if (kept.plan_bytes < 2 * 64 || args.kernel_grads) return;  // The kernel needs finer grids.
  const int padding = -kept.plans % 64;
  int* const header = reinterpret_cast<int*>(kept.plans);
  const int circumstances[] = {instruction_set, threads, padding};
  if (!backward) std::copy_n(circumstances, 3, header);
  if (!std::equal(circumstances, circumstances + 3, header)) return;
  args.plans = kept.plans + padding + 64;
  args.plan_bytes = kept.plan_bytes - 2 * 64;
}

// Threads share the neurons. Those that share a row of y, or of x's gradient, get a copy each.
Partition partition_fused(const Kernels& chosen, const LayerShape& shape, int threads) {
  return cheapest_partition(1, shape.inputs, shape.outputs, threads,
                            [&](Partition, Index, Index inputs, Index outputs) {
                              return chosen.fused_cost(shape, inputs, outputs);
                            });
}

bool fused_forward(const Kernels& chosen, const LayerShape& shape, const LayerTensors& tensors,
                   Address y, int threads) {
  const Partition cut = partition_fused(chosen, shape, threads);
  const Accumulator sums(y, cut.inputs, shape.dtype, shape.rows, 1, shape.outputs);
  std::atomic<bool> valid{true};
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    const Tile tile = cut.tile(task, shape.rows, shape.inputs, shape.outputs);
    const Address own = sums.open(cut.input_part(task), tile.rows, tile.outputs);
    if (!chosen.fused_forward(shape, tensors, own, tile, scratch)) valid = false;
  });
  sums.add_copies(cut.tasks());
  return valid;
}

void fused_backward(const Kernels& chosen, const LayerShape& shape, const LayerTensors& tensors,
                    Address grad_y, const LayerTensors& grads, int threads) {
  const Partition cut = partition_fused(chosen, shape, threads);
  const Accumulator grad_x(grads.x, grads.x ? cut.outputs : 0, shape.dtype, shape.rows, 1,
                           shape.inputs);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    const Tile tile = cut.tile(task, shape.rows, shape.inputs, shape.outputs);
    LayerTensors own = grads;
    own.x = grad_x.open(cut.output_part(task), tile.rows, tile.inputs);
    chosen.fused_backward(shape, tensors, grad_y, own, tile, scratch);
  });
  grad_x.add_copies(cut.tasks());
}

}  // namespace

bool fuses(const LayerShape& shape, int instruction_set) {
  return kernels(instruction_set).should_fuse(shape);
}

bool solves_along_inputs(const LayerShape& shape, int instruction_set) {
  return !fuses(shape, instruction_set) && kernels(instruction_set).solves_along_inputs(shape);
}

bool may_table(const LayerShape& shape, int instruction_set) {
  return kernels(instruction_set)
      .table_may_serve(evaluate_args(shape, 0, 0, 0), shape.rows, shape.outputs);
}

bool layer_forward(const LayerShape& shape, const LayerTensors& tensors, Address y, Kept kept,
                   int instruction_set, int threads) {
  if (fuses(shape, instruction_set)) {
    return fused_forward(kernels(instruction_set), shape, tensors, y, threads);
  }
  if (!solve_layer(shape, tensors, kept.curves, nullptr, instruction_set, threads)) return false;
  EvaluateArgs evaluation = evaluate_args(shape, tensors.x, kept.curves, y);
  use_plans(evaluation, kept, instruction_set, threads, false);
  evaluate(evaluation, instruction_set, threads);
  return true;
}

void layer_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y, Kept kept,
                    const LayerTensors& grads, int instruction_set, int threads) {
  if (fuses(shape, instruction_set)) {
    return fused_backward(kernels(instruction_set), shape, tensors, grad_y, grads, threads);
  }
  Memory solved_again, grad_curves;
  if (!kept.curves) {
    kept.curves = address(solved_again = allocate_curves(shape));
    solve_layer(shape, tensors, kept.curves, nullptr, instruction_set, threads);
  }
  const bool of_neurons =
      grads.control_x || grads.control_y || grads.lengthscale || grads.alpha || grads.noise;
  if (of_neurons || grads.bias) grad_curves = allocate_curves(shape);
  EvaluateArgs evaluation = evaluate_args(shape, tensors.x, kept.curves, grad_y);
  evaluation.grad_x = grads.x;
  evaluation.grad_curves = address(grad_curves);
  evaluation.kernel_grads = grads.lengthscale || grads.alpha;
  use_plans(evaluation, kept, instruction_set, threads, true);
  evaluate_backward(evaluation, instruction_set, threads);
  if (grads.bias) {  // The first input's levels carry the bias.
    std::copy_n(grad_curves.get(), shape.outputs * element_bytes(shape.dtype),
                reinterpret_cast<char*>(grads.bias));
  }
  if (of_neurons)
    solve_layer(shape, tensors, address(grad_curves), &grads, instruction_set, threads);
}

void layer_sample_backward(const LayerShape& shape, Index samples, const LayerTensors& tensors,
                           Address grad_y, const LayerTensors& grads, int instruction_set,
                           int threads) {
  // Samples that go together share one solve. Many more would scatter their writes too widely.
  constexpr Index kRowsTogether = 32;
  const Kernels& chosen = kernels(instruction_set);
  const Index together = std::max<Index>(kRowsTogether / shape.rows, 1);
  const double cost = samples * chosen.fused_cost(shape, shape.inputs, shape.outputs);
  const int tasks = std::clamp<double>(cost / kTeamCost, 1, std::min<Index>(threads, samples));
  const Index x_size = shape.rows * shape.inputs, neurons = shape.outputs * shape.inputs;
  run_tasks(tasks, [&](int task, ScratchBlock scratch) {
    const Range own = share(samples, task, tasks);
    for (Index first = own.begin; first < own.end; first += together) {
      const auto at = [=](Address array, Index size) {
        return array ? array + first * size * sizeof(float) : 0;
      };
      LayerShape some = shape;
      some.samples = std::min(together, own.end - first), some.rows *= some.samples;
      LayerTensors operands = tensors;
      operands.x = at(tensors.x, x_size);
      const LayerTensors results{at(grads.x, x_size),
                                 at(grads.control_x, neurons * shape.points),
                                 at(grads.control_y, neurons * shape.points),
                                 at(grads.lengthscale, neurons),
                                 at(grads.alpha, neurons),
                                 at(grads.noise, neurons),
                                 at(grads.bias, shape.outputs)};
      if (results.x) std::fill_n(reinterpret_cast<float*>(results.x), some.samples * x_size, 0.0f);
      chosen.fused_backward(some, operands, at(grad_y, shape.rows * shape.outputs), results,
                            {{0, some.rows}, {0, shape.inputs}, {0, shape.outputs}}, scratch);
    }
  });
}

}  // namespace kstgp::cpu
