// Compiled once per instruction set, with KSTGP_TARGET naming it.
#include "few_rows.h"
#include "single_row.h"
#include "solve.h"
#include "table/table.h"

#define KSTGP_QUOTE(name) #name
#define KSTGP_NAME(name) KSTGP_QUOTE(name)

namespace kstgp::KSTGP_TARGET {
namespace {

template <class T, bool Backward>
void evaluate_as(const EvaluateArgs& args, Tile tile, Scratch scratch) {
  if (!Backward && is_single_row(args)) return single_row_forward<T>(args, tile);
  if (table_may_serve(args, tile.rows.size(), tile.outputs.size())) {
    return table<Backward>(args, tile, scratch);
  }
  exact<T, Backward>(args, tile, scratch);
}

template <bool Backward>
void evaluate(const EvaluateArgs& args, Tile tile, cpu::ScratchBlock block) {
  if (args.dtype == Dtype::kFloat32) evaluate_as<float, Backward>(args, tile, Scratch(block));
  if (args.dtype == Dtype::kFloat64) evaluate_as<double, Backward>(args, tile, Scratch(block));
}

// Independent multiply-adds and nothing else: the ceiling that the benchmark compares with.
double multiply_add_loop(Index steps) {
  using Chains = Vec<float, 6>;
  volatile float opaque = 0.5f;
  const Chains half(opaque);
  Chains first, second;
  for (int k = 0; k < 6; ++k) {
    first.part[k] = Floats(opaque).part[0];
    second.part[k] = Floats(opaque).part[0];
  }
  for (Index step = 0; step < steps; ++step) {
    first = first * half + half;
    second = second * half + half;
  }
  opaque = sum_lanes((first + second).sum_parts());
  return 2.0 * Chains::kSize * steps;
}

}  // namespace

extern const cpu::TiedKernels kTiedKernels;
extern const cpu::Kernels kKernels = {KSTGP_NAME(KSTGP_TARGET),
                                      &kTiedKernels,
                                      solve<false>,
                                      solve<true>,
                                      evaluate<false>,
                                      evaluate<true>,
                                      fused_forward,
                                      fused_backward,
                                      solve_along_inputs,
                                      solves_along_inputs,
                                      should_fuse,
                                      fused_cost,
                                      solve_cost,
                                      input_cost,
                                      table_may_serve,
                                      report_table,
                                      multiply_add_loop};

}  // namespace kstgp::KSTGP_TARGET
