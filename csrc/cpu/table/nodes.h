// The table method's work for each grid: the curves' exact values at its nodes, and their gradient.
#pragma once

#include "pade.h"
#include "sweeps.h"

namespace kstgp::KSTGP_TARGET {

// Evaluates one input's curves at its nodes, for a panel of outputs.
class NodePass {
 public:
  static constexpr int kMostRoom = kMaxCells + kTaps + kPadeRun;

  NodePass(const EvaluateArgs& args, Scratch& scratch)
      : args_(args), x_(scratch.take<Floats>(kMostRoom)) {}

  // Selects a grid, whose nodes lie at `positions`.
  void place(const Grid& grid, const float* positions, Index input, Range panel) {
    grid_ = &grid, input_ = input, panel_ = panel;
    for (int k = 0; k < grid.room(); ++k) x_[k] = positions[k];
    cpu::report_progress(grid.room() * args_.points * panel.size());
  }

  void fill_values(NodeValues values) const {
    for_curves([&](int v, Range, const Curve<float>& curve) {
      if (takes_pade_steps()) {
        PadeRuns(curve, grid_->spacing).evaluate(x_, values.of(v), grid_->room());
      } else {
        const Loops<float> loops(curve, largest_node());
        for_pieces({0, grid_->nodes()}, kBlock, [&](Range block) {
          loops.values(x_ + block.begin, Output<float>::set(values.of(v) + block.begin),
                       block.size());
        });
      }
      drop_sharp(curve, values.of(v));
    });
  }

  // Runs the exact backward on the nodes' gradients, which also gives the curves' slopes there.
  void backward(NodeValues grads, NodeValues slopes) const {
    for_curves([&](int v, Range outputs, const Curve<float>& curve) {
      GradientSum<float> sum(args_.points);
      drop_sharp(curve, grads.of(v));
      if (takes_pade_steps()) {
        PadeRuns(curve, grid_->spacing)
            .add_gradient(sum, x_, grads.of(v), slopes.of(v), grid_->room());
      } else {
        const Loops<float> loops(curve, largest_node());
        for_pieces({0, grid_->nodes()}, kBlock, [&](Range block) {
          sum.add([&](Fields<float>& sums) {
            loops.gradient<RowResult::kSlope>(x_ + block.begin, grads.of(v) + block.begin,
                                              Output<float>::set(slopes.of(v) + block.begin),
                                              block.size(), args_.kernel_grads, sums);
          });
        });
      }
      sum.store_across(args_, input_, outputs);
      drop_sharp(curve, slopes.of(v));
    });
  }

 private:
  bool takes_pade_steps() const { return pade_steps_serve(args_, bool(grid_->widening)); }

  KSTGP_INLINE Floats largest_node() const { return at_least(-x_[0], x_[grid_->nodes() - 1]); }

  template <class Visit>
  KSTGP_INLINE void for_curves(Visit visit) const {
    int vector = 0;
    for_pieces(panel_, kFloatLanes, [&](Range outputs) {
      prefetch_next_input(args_.curves, outputs), prefetch_next_input(args_.grad_curves, outputs);
      visit(vector++, outputs, Curve<float>::across(args_, input_, outputs));
    });
  }

  // A panel's fields lie too far apart for the hardware to foresee.
  KSTGP_INLINE void prefetch_next_input(Address array, Range outputs) const {
    if (!array || input_ + 1 == args_.inputs) return;
    const float* field = fields_of<float>(args_, array, input_ + 1, outputs.begin);
    for (int k = 0; k < field_count(args_.points); ++k)
      prefetch_bytes(field + k * args_.outputs, 1);
  }

  KSTGP_INLINE void drop_sharp(const Curve<float>& curve, Floats* lanes) const {
    if (!grid_->sharp_neurons) return;
    const auto served = Floats(0) < (*grid_)(curve, 1.0f);
    for (int k = 0; k < grid_->nodes(); ++k) lanes[k] = select(served, lanes[k], 0.0f);
  }

  const EvaluateArgs& args_;
  Floats* x_;
  const Grid* grid_ = nullptr;
  Index input_ = 0;
  Range panel_{};
};

}  // namespace kstgp::KSTGP_TARGET
