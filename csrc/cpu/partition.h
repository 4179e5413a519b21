// Cuts a layer's rows x inputs x outputs into one tile per thread.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace kstgp::cpu {

// Part `index` of `parts` near-equal ones, cut at multiples of `grain`.
inline Range share(Index size, int index, int parts, Index grain = 1) {
  const Index grains = (size + grain - 1) / grain;
  return {std::min(size, grains * index / parts * grain),
          std::min(size, grains * (index + 1) / parts * grain)};
}

struct Partition {
  static constexpr Index kOutputGrain = 16;  // a cache line, and a whole number of vectors
  int rows = 1, inputs = 1, outputs = 1;

  int tasks() const { return rows * inputs * outputs; }
  int row_part(int task) const { return task / (inputs * outputs); }
  int input_part(int task) const { return task / outputs % inputs; }
  int output_part(int task) const { return task % outputs; }

  Tile tile(int task, Index all_rows, Index all_inputs, Index all_outputs) const {
    return {share(all_rows, row_part(task), rows), share(all_inputs, input_part(task), inputs),
            share(all_outputs, output_part(task), outputs, kOutputGrain)};
  }
};

// Waking a team takes about this long, in the unit of cost.h.
constexpr double kTeamCost = 70000;

// Tries every way to cut, and keeps the one whose cost(partition, rows, inputs, outputs of the
// largest tile) is lowest.
template <class Cost>
Partition cheapest_partition(Index rows, Index inputs, Index outputs, int threads, Cost cost) {
  const auto largest = [](Index size, int parts, Index grain) {
    return std::min(size, ((size + grain - 1) / grain + parts - 1) / parts * grain);
  };
  Partition best;
  if (!rows || !inputs || !outputs) return best;
  double lowest = cost(best, rows, inputs, outputs);
  threads = int(std::clamp(lowest / kTeamCost, 1.0, double(threads)));
  const Index output_grains = (outputs + Partition::kOutputGrain - 1) / Partition::kOutputGrain;
  for (int by_rows = 1; by_rows <= std::min<Index>(threads, rows); ++by_rows) {
    for (int by_inputs = 1; by_inputs <= std::min<Index>(threads / by_rows, inputs); ++by_inputs) {
      for (const Index by_outputs : {Index{1}, Index{threads / by_rows / by_inputs}}) {
        const Partition cut{by_rows, by_inputs, int(std::min(by_outputs, output_grains))};
        const double candidate =
            kTeamCost + cost(cut, largest(rows, cut.rows, 1), largest(inputs, cut.inputs, 1),
                             largest(outputs, cut.outputs, Partition::kOutputGrain));
        if (candidate < lowest) best = cut, lowest = candidate;
      }
    }
  }
  return best;
}

inline Partition partition_solve(const Kernels& kernels, const SolveArgs& args, int threads) {
  // An input's cardinal curves stay together, since they share their matrix and its gradient.
  const Index together = args.control_y.data ? 1 : args.outputs;
  return cheapest_partition(1, args.inputs, args.outputs / together, threads,
                            [&](Partition, Index, Index inputs, Index outputs) {
                              return kernels.solve_cost(args, inputs * outputs * together);
                            });
}

// An array that several tiles add to gets one copy for each of them.
struct Copies {
  int y, grad_x, grad_curves;

  Copies(const EvaluateArgs& args, bool backward, Partition cut) {
    const bool summed = args.layout == Layout::kSummed;
    y = summed && !backward ? cut.inputs : 0;
    grad_x = summed && args.grad_x ? cut.outputs : 0;
    grad_curves = args.grad_curves ? cut.rows : 0;
  }
};

inline Index curves_size(const EvaluateArgs& args) {
  return args.inputs * field_count(args.points) * args.outputs;
}

inline Partition partition_evaluate(const Kernels& kernels, const EvaluateArgs& args, bool backward,
                                    int threads) {
  constexpr double kMostCopiedElements = 8 << 20;
  constexpr double kCopyCost = 5;  // of zeroing and adding up one element
  const auto cost = [&](Partition cut, Index rows, Index inputs, Index outputs) {
    const Copies copies(args, backward, cut);
    const auto extra = [](int count) { return std::max(count - 1.0, 0.0); };
    const double copied = extra(copies.y) * args.rows * args.outputs +
                          extra(copies.grad_x) * args.rows * args.inputs +
                          extra(copies.grad_curves) * curves_size(args);
    if (copied > kMostCopiedElements) return HUGE_VAL;
    return inputs * kernels.input_cost(args, rows, outputs) + kCopyCost * copied / cut.tasks();
  };
  return cheapest_partition(args.rows, args.inputs, args.outputs, threads, cost);
}

}  // namespace kstgp::cpu
