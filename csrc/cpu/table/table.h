// The table method's outer loops: slabs of rows and chunks of inputs, each input with its plan.
#pragma once

#include "batch.h"
#include "plan.h"

namespace kstgp::KSTGP_TARGET {

constexpr Index kSlabOutputs = 1 << 14;
constexpr Index kPlannerBytes = kSlabOutputs * Spacing::kBytesPerOutput + 4096;

// Splits a tile so that a chunk's columns take a quarter of the scratch, and the sorted rows of any
// one input fit beside them. The nodes are computed once for each slab, so slabs are long.
template <class Visit>
void for_chunks(const EvaluateArgs& args, Tile tile, const Scratch& scratch, Visit visit) {
  const Index slabs = ceil_div(tile.rows.size(), smaller(scratch.left() / 256, 1 << 18));
  const Index slab_rows = ceil_div(tile.rows.size(), slabs);
  const Index widest =
      smaller(scratch.left() / (args.row_factors ? 32 : 16) / slab_rows, kChunkInputs);
  const Index chunk_inputs = ceil_div(tile.inputs.size(), ceil_div(tile.inputs.size(), widest));
  for_pieces(tile.rows, slab_rows, [&](Range rows) {
    for_pieces(tile.outputs, kSlabOutputs, [&](Range outputs) {
      for_pieces(tile.inputs, ceil_div(chunk_inputs, 4) * 4,
                 [&](Range inputs) { visit(Tile{rows, inputs, outputs}); });
    });
  });
}

// The plans that a tile's forward pass keeps for its backward pass, one after another. Once one
// does not fit, it and all later ones are left for the backward to make again.
class KeptPlans {
 public:
  explicit KeptPlans(const EvaluateArgs& args, bool backward)
      : count_(pointer<Index>(args.plans)),
        next_(pointer<char>(args.plans) + 64),
        left_(args.plan_bytes - 64) {
    if (count_ && !backward) *count_ = 0;
    unread_ = count_ && backward ? *count_ : 0;
    if (backward) left_ = 0;
  }

  Index unread() const { return unread_; }

  InputPlan* read(Blocks blocks) {
    if (!unread_) return nullptr;
    --unread_;
    return advance(InputPlan::bytes(reinterpret_cast<InputPlan*>(next_)->grid, blocks));
  }

  InputPlan* append(Index bytes) {
    if ((left_ -= bytes) < 0) return nullptr;
    ++*count_;
    return advance(bytes);
  }

 private:
  InputPlan* advance(Index bytes) { return reinterpret_cast<InputPlan*>((next_ += bytes) - bytes); }

  Index* count_;
  char* next_;
  Index left_, unread_;
};

template <bool Backward>
void table(const EvaluateArgs& args, Tile tile, Scratch all_scratch) {
  const Passes passes{!Backward, Backward || args.plans_both_passes};
  KeptPlans kept(args, Backward);
  for_chunks(args, tile, all_scratch, [&](Tile chunk) {
    Scratch scratch = all_scratch;
    const ColumnCopies<float> columns(chunk.rows, chunk.inputs, args.inputs, scratch);
    if (kept.unread() < chunk.inputs.size()) columns.read(args.x);
    const ColumnCopies<float> factors(chunk.rows, args.row_factors ? chunk.inputs : Range{},
                                      args.inputs, scratch);
    if (args.row_factors) factors.read(args.row_factors);
    const Index rows = chunk.rows.size();
    float* widened = scratch.take<float>(rows + 2 * kFloatLanes);
    TableBatch<Backward> batch(args, chunk, scratch);
    for (Index input = chunk.inputs.begin; input < chunk.inputs.end; ++input) {
      float* column = columns.of(input);
      InputPlan* plan = kept.read(batch.blocks());
      if (plan) {
        batch.make_room(plan->grid, plan, kPlannerBytes);
      } else {
        const Grid grid = plan_grid(args, passes, column, widened, rows, input, chunk.outputs,
                                    batch.spare_scratch());
        plan = batch.make_room(grid, kept.append(InputPlan::bytes(grid, batch.blocks())),
                               kPlannerBytes);
        plan->fill(grid, batch.blocks(), grid.widening ? widened : column);
      }
      if (Backward) __builtin_memset(column, 0, (rows + kFloatLanes) * sizeof(float));
      if (plan->grid.cells) {
        batch.add(input, *plan, column, args.row_factors ? factors.of(input) : nullptr);
      } else {
        exact<float, Backward>(args, {chunk.rows, {input, input + 1}, chunk.outputs},
                               batch.spare_scratch());
      }
    }
    batch.run();
    if (Backward && args.grad_x) columns.add_to(args.grad_x);
  });
}

// Plans the forward pass of one thread without running it.
inline TableReport report_table(const EvaluateArgs& args, cpu::ScratchBlock block) {
  TableReport report{};
  report.exact_cost = args.inputs * exact_cost<float>(args, args.rows, args.outputs);
  report.table_cost = report.exact_cost;
  if (!table_may_serve(args, args.rows, args.outputs)) return report;
  const Tile whole{{0, args.rows}, {0, args.inputs}, {0, args.outputs}};
  for_chunks(args, whole, Scratch(block), [&](Tile chunk) {
    Scratch scratch(block);
    const ColumnCopies<float> columns(chunk.rows, chunk.inputs, args.inputs, scratch);
    columns.read(args.x);
    const Index rows = chunk.rows.size(), outputs = chunk.outputs.size();
    float* widened = scratch.take<float>(rows + 2 * kFloatLanes);
    const double share = double(rows) * outputs / args.rows / args.outputs;
    for (Index input = chunk.inputs.begin; input < chunk.inputs.end; ++input) {
      const Grid grid = plan_grid(args, {true, true}, columns.of(input), widened, rows, input,
                                  chunk.outputs, scratch);
      if (!grid.cells) continue;
      report.tabled_pairs += double(rows - grid.outliers) * (outputs - grid.sharp_neurons);
      report.tabled_inputs += share;
      report.grid_nodes += share * grid.nodes();
      report.outliers += double(grid.outliers) * outputs / args.outputs;
      report.sharp_neurons += double(grid.sharp_neurons) * rows / args.rows;
      report.table_cost += grid.cost - exact_cost<float>(args, rows, outputs);
    }
  });
  return report;
}

}  // namespace kstgp::KSTGP_TARGET
