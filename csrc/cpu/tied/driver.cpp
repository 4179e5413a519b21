// Shares a tied layer's pass among threads, and joins it to the solve of the basis.
#include "driver.h"

#include "../accumulator.h"
#include "../driver.h"

namespace kstgp::cpu {
namespace {

Index basis_per_input(const TiedShape& shape) { return field_count(shape.points) * shape.points; }
Index weight_count(const TiedShape& shape) {
  return shape.outputs * shape.inputs() * shape.coefficients();
}

Range scaled(Range range, Index factor) { return {range.begin * factor, range.end * factor}; }

// Threads take whole images and channels, so that their patches never meet in x's gradient.
Partition partition_tied(const TiedKernels& chosen, const TiedShape& shape, bool backward,
                         int threads) {
  constexpr double kMostCopiedElements = 8 << 20;
  // These are in the unit of cost.h: for a vector of multiply-adds, and for moving one element.
  constexpr double kProductCost = 0.08, kMoveCost = 0.1;
  const PatchGrid& x = shape.x;
  const double lanes = chosen.vector_bytes / element_bytes(shape.dtype), passes = backward ? 2 : 1;
  const auto cost = [&](Partition cut, Index images, Index channels, Index outputs) {
    const double copied =
        backward ? (cut.rows - 1.0) * weight_count(shape) +
                       (cut.outputs - 1.0) * shape.images * x.channels * x.pixels() +
                       (cut.rows * cut.outputs - 1.0) * shape.inputs() * basis_per_input(shape)
                 : (cut.inputs - 1.0) * shape.images * shape.outputs * x.positions();
    if (copied > kMostCopiedElements) return HUGE_VAL;
    const double rows = images * x.positions(), inputs = channels * x.taps();
    const double features = inputs * shape.features();
    const double mixed = shape.set == FeatureSet::kTerms ? 0 : shape.points;
    const double per_feature = 0.5 + kProductCost * (outputs + mixed);
    const double moved = rows * (inputs + outputs) + features * outputs + 2 * copied / cut.tasks();
    return passes * std::ceil(rows / lanes) * features * per_feature + kMoveCost * moved;
  };
  return cheapest_partition(shape.images, x.channels, shape.outputs, threads, cost);
}

// A task's images, channels and outputs, and the same part in rows, inputs and outputs.
struct Share {
  Tile whole, tile;

  Share(const TiedShape& shape, Partition cut, int task)
      : whole(cut.tile(task, shape.images, shape.x.channels, shape.outputs)),
        tile{scaled(whole.rows, shape.x.positions()), scaled(whole.inputs, shape.x.taps()),
             whole.outputs} {}
};

void run_forward(const TiedKernels& chosen, const TiedShape& shape, const TiedTensors& tensors,
                 Address y, int threads) {
  const Partition cut = partition_tied(chosen, shape, false, threads);
  const Index positions = shape.x.positions();
  const Accumulator sums(y, cut.inputs, shape.dtype, shape.images, 1, shape.outputs * positions);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    const auto [whole, tile] = Share(shape, cut, task);
    const Address own =
        sums.open(cut.input_part(task), whole.rows, scaled(tile.outputs, positions));
    chosen.forward(shape, tensors, own, tile, scratch);
  });
  sums.add_copies(cut.tasks());
}

void run_backward(const TiedKernels& chosen, const TiedShape& shape, const TiedTensors& tensors,
                  Address grad_y, const TiedTensors& grads, bool kernel_grads, int threads) {
  const Partition cut = partition_tied(chosen, shape, true, threads);
  const auto sums = [&](Address array, int copies, Index outer, Index inner) {
    return Accumulator(array, array ? copies : 0, shape.dtype, outer, 1, inner);
  };
  const Index pixels = shape.x.pixels();
  const Accumulator x = sums(grads.x, cut.outputs, shape.images, shape.x.channels * pixels);
  const Accumulator basis =
      sums(grads.basis, cut.rows * cut.outputs, shape.inputs(), basis_per_input(shape));
  const Accumulator coefficients = sums(grads.coefficients, cut.rows, 1, weight_count(shape));
  const Accumulator bias = sums(grads.bias, cut.rows, 1, shape.outputs);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    const auto [whole, tile] = Share(shape, cut, task);
    const int by_rows = cut.row_part(task), by_outputs = cut.output_part(task);
    const Range nothing{0, 0};
    const TiedTensors own{
        x.open(by_outputs, whole.rows, scaled(whole.inputs, pixels)),
        basis.open(by_rows * cut.outputs + by_outputs, tile.inputs, {0, basis_per_input(shape)}),
        coefficients.open(by_rows, nothing, nothing),  // The kernel sets these.
        bias.open(by_rows, tile.inputs.begin ? nothing : Range{0, 1}, tile.outputs)};
    chosen.backward(shape, tensors, grad_y, own, kernel_grads, tile, scratch);
  });
  for (const Accumulator* array : {&x, &basis, &coefficients, &bias}) {
    array->add_copies(cut.tasks());
  }
}

// Each input has one neuron for each point, whose control values are a row of the identity.
SolveArgs cardinal_solve(const TiedShape& shape, const BasisSource& source, Address basis) {
  SolveArgs args{};
  args.dtype = shape.dtype;
  args.outputs = args.points = shape.points;
  args.inputs = shape.inputs();
  args.linear_mean = source.linear_mean;
  args.gain = source.gain;
  args.control_x = {source.control_x, 0, shape.points, 1};
  args.lengthscale = {source.lengthscale, 0, 1, 0};
  args.alpha = {source.alpha, 0, 1, 0};
  args.noise = {source.noise, 0, 1, 0};
  args.curves = basis;
  return args;
}

// Where each member's part of an array lies, for layers of one shape that have rows and no patches.
struct Members {
  const TiedShape& shape;

  Index x_size() const { return shape.images * shape.inputs(); }
  Index basis_size() const { return shape.inputs() * basis_per_input(shape); }
  Index output_size() const { return shape.images * shape.outputs; }
  Tile tile() const { return {{0, shape.images}, {0, shape.inputs()}, {0, shape.outputs}}; }

  Address part(Address array, Index member, Index size) const {
    return array ? array + member * size * element_bytes(shape.dtype) : 0;
  }
  Address output(Address y, Index member) const { return part(y, member, output_size()); }
  TiedTensors of(const TiedTensors& all, Index member) const {
    return {part(all.x, member, x_size()), part(all.basis, member, basis_size()),
            part(all.coefficients, member, weight_count(shape)), 0};
  }

  Address cleared(Address array, Index size) const {
    if (array) std::memset(reinterpret_cast<void*>(array), 0, size * element_bytes(shape.dtype));
    return array;
  }

  // They deserve as many threads as one layer with all their inputs would get.
  int tasks(const TiedKernels& chosen, Index members, bool backward, int threads) const {
    TiedShape all = shape;
    all.x.channels *= members;
    return partition_tied(chosen, all, backward, threads).tasks();
  }
};

}  // namespace

bool tied_forward(const TiedShape& shape, const TiedTensors& tensors, const BasisSource& source,
                  Address y, int instruction_set, int threads) {
  const bool valid = !source.control_x ||
                     solve(cardinal_solve(shape, source, tensors.basis), instruction_set, threads);
  run_forward(*kernels(instruction_set).tied, shape, tensors, y, threads);
  return valid;
}

void tied_backward(const TiedShape& shape, const TiedTensors& tensors, const BasisSource& source,
                   Address grad_y, const TiedTensors& grads, bool kernel_grads, int instruction_set,
                   int threads) {
  const TiedKernels& chosen = *kernels(instruction_set).tied;
  if (!source.control_x || !grads.basis) {
    return run_backward(chosen, shape, tensors, grad_y, grads, kernel_grads, threads);
  }
  const Memory grad_basis =
      allocate(shape.inputs() * basis_per_input(shape) * element_bytes(shape.dtype));
  if (!grad_basis) throw std::bad_alloc();
  TiedTensors own = grads;
  own.basis = reinterpret_cast<Address>(grad_basis.get());
  run_backward(chosen, shape, tensors, grad_y, own, false, threads);
  SolveArgs args = cardinal_solve(shape, source, own.basis);
  args.grad_control_x = grads.basis;
  solve_backward(args, instruction_set, threads);
}

void tied_members(const TiedShape& shape, Index members, const TiedTensors& tensors, Address y,
                  int instruction_set, int threads) {
  const TiedKernels& chosen = *kernels(instruction_set).tied;
  const Members all{shape};
  share_members(
      members, all.tasks(chosen, members, false, threads),
      [&](Index member, ScratchBlock scratch) {
        const Address own = all.cleared(all.output(y, member), all.output_size());
        chosen.forward(shape, all.of(tensors, member), own, all.tile(), scratch);
      },
      [&](Index member) {
        run_forward(chosen, shape, all.of(tensors, member), all.output(y, member), threads);
      });
}

void tied_members_backward(const TiedShape& shape, Index members, const TiedTensors& tensors,
                           Address grad_y, const TiedTensors& grads, bool kernel_grads,
                           int instruction_set, int threads) {
  const TiedKernels& chosen = *kernels(instruction_set).tied;
  const Members all{shape};
  share_members(
      members, all.tasks(chosen, members, true, threads),
      [&](Index member, ScratchBlock scratch) {
        const TiedTensors own = all.of(grads, member);
        all.cleared(own.x, all.x_size()), all.cleared(own.basis, all.basis_size());
        chosen.backward(shape, all.of(tensors, member), all.output(grad_y, member), own,
                        kernel_grads, all.tile(), scratch);
      },
      [&](Index member) {
        run_backward(chosen, shape, all.of(tensors, member), all.output(grad_y, member),
                     all.of(grads, member), kernel_grads, threads);
      });
}

void evaluate_features(const EvaluateArgs& args, bool backward, int instruction_set, int threads) {
  const TiedKernels& chosen = *kernels(instruction_set).tied;
  const double lanes = chosen.vector_bytes / element_bytes(args.dtype);
  const Index fields = field_count(args.points) * args.outputs;
  const auto cost = [&](Partition cut, Index rows, Index inputs, Index) {
    const double copied = args.grad_curves ? (cut.rows - 1.0) * args.inputs * fields : 0;
    return std::ceil(rows / lanes) * inputs * args.points * (1 + backward) + copied;
  };
  const Partition cut = cheapest_partition(args.rows, args.inputs, 1, threads, cost);
  const Accumulator grad_curves(args.grad_curves, args.grad_curves ? cut.rows : 0, args.dtype,
                                args.inputs, 1, fields);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    const Tile tile = cut.tile(task, args.rows, args.inputs, 1);
    EvaluateArgs own = args;
    own.grad_curves = grad_curves.open(cut.row_part(task), tile.inputs, {0, fields});
    (backward ? chosen.features_backward : chosen.features)(own, tile, scratch);
  });
  grad_curves.add_copies(cut.tasks());
}

void evaluate_jet(const EvaluateArgs& args, Index directions, bool is_mixed, bool backward,
                  int instruction_set, int threads) {
  const TiedKernels& chosen = *kernels(instruction_set).tied;
  const double lanes = chosen.vector_bytes / element_bytes(args.dtype);
  const Index curves = args.inputs * args.outputs, fields = curves * field_count(args.points);
  const auto cost = [&](Partition cut, Index rows, Index, Index) {
    const double copied = args.grad_curves ? (cut.rows - 1.0) * fields : 0;
    return std::ceil(rows / lanes) * curves * args.points * (1 + backward) + copied;
  };
  const Partition cut = cheapest_partition(args.rows, 1, 1, threads, cost);
  const Accumulator grad_curves(args.grad_curves, args.grad_curves ? cut.rows : 0, args.dtype, 1, 1,
                                fields);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock) {
    JetArgs own{args, directions, is_mixed};
    own.grad_curves = grad_curves.open(task, {0, 1}, {0, fields});
    (backward ? chosen.jet_backward : chosen.jet)(own, cut.tile(task, args.rows, 1, 1).rows);
  });
  grad_curves.add_copies(cut.tasks());
}

}  // namespace kstgp::cpu
