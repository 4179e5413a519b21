#include "driver.h"

#include "accumulator.h"
#include "tied/driver.h"

// The build defines KSTGP_HAS_<SET> for each object that it links.
namespace kstgp {
#define KSTGP_DECLARE(target)         \
  namespace target {                  \
  extern const cpu::Kernels kKernels; \
  }
KSTGP_DECLARE(avx512)
KSTGP_DECLARE(avx2)
KSTGP_DECLARE(baseline)
KSTGP_DECLARE(generic512)
}  // namespace kstgp

namespace kstgp::cpu {
namespace {

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> usable = [] {
    std::vector<const Kernels*> found;
#ifdef KSTGP_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      found.push_back(&avx512::kKernels);
    }
#endif
#ifdef KSTGP_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(&avx2::kKernels);
    }
#endif
#ifdef KSTGP_HAS_BASELINE
    found.push_back(&baseline::kKernels);
#endif
#ifdef KSTGP_HAS_GENERIC512
    found.push_back(&generic512::kKernels);
#endif
    return found;
  }();
  return usable;
}

bool run_solve(const Kernels& kernels, const SolveArgs& args, bool backward, int threads) {
  SolveKernel kernel = backward ? kernels.solve_backward : kernels.solve;
  if (!args.control_y.data) kernel = backward ? kernels.tied->solve_backward : kernels.tied->solve;
  if (!args.inputs || !args.outputs) return true;
  const Partition cut = partition_solve(kernels, args, threads);
  std::atomic<bool> valid{true};
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) {
    if (!kernel(args, cut.tile(task, 1, args.inputs, args.outputs), scratch)) valid = false;
  });
  return valid;
}

// The cut that is cheapest with the copies of both passes counted.
Partition partition_both(const Kernels& kernels, EvaluateArgs args, int threads) {
  args.grad_x = args.grad_curves = 1;
  args.kernel_grads = false;
  return partition_evaluate(kernels, args, false, threads);
}

// One pass of an evaluation, cut into tasks.
class Evaluation {
 public:
  Evaluation(const Kernels& kernels, const EvaluateArgs& args, bool backward, Partition cut)
      : Evaluation(backward ? kernels.evaluate_backward : kernels.evaluate, args, cut,
                   Copies(args, backward, cut)) {}

  void run(int task, ScratchBlock scratch) const {
    const Index plan_bytes = args_.plan_bytes / cut_.tasks() / 64 * 64;
    const Tile tile = cut_.tile(task, args_.rows, args_.inputs, args_.outputs);
    EvaluateArgs own = args_;
    own.plans = plan_bytes ? args_.plans + task * plan_bytes : 0, own.plan_bytes = plan_bytes;
    own.y = y_.open(cut_.input_part(task), tile.rows, tile.outputs);
    own.grad_x = grad_x_.open(cut_.output_part(task), tile.rows, tile.inputs);
    own.grad_curves = grad_curves_.open(cut_.row_part(task), tile.inputs, tile.outputs);
    if (tile.rows.size() && tile.inputs.size() && tile.outputs.size()) kernel_(own, tile, scratch);
  }

  void add_copies() const {
    for (const Accumulator* array : {&y_, &grad_x_, &grad_curves_}) array->add_copies(cut_.tasks());
  }

 private:
  Evaluation(EvaluateKernel kernel, const EvaluateArgs& args, Partition cut, Copies copies)
      : kernel_(kernel),
        args_(args),
        cut_(cut),
        y_(args.y, copies.y, args.dtype, args.rows, 1, args.outputs),
        grad_x_(args.grad_x, copies.grad_x, args.dtype, args.rows, 1, args.inputs),
        grad_curves_(args.grad_curves, copies.grad_curves, args.dtype, args.inputs,
                     field_count(args.points), args.outputs) {}

  const EvaluateKernel kernel_;
  const EvaluateArgs args_;
  const Partition cut_;
  const Accumulator y_, grad_x_, grad_curves_;
};

void run_evaluate(const Kernels& kernels, const EvaluateArgs& args, bool backward, int threads) {
  // Kept plans belong to their tiles, so both passes then take the same ones.
  const Partition cut =
      args.plans_both_passes && kernels.table_may_serve(args, args.rows, args.outputs)
          ? partition_both(kernels, args, threads)
          : partition_evaluate(kernels, args, backward, threads);
  const Evaluation evaluation(kernels, args, backward, cut);
  run_tasks(cut.tasks(), [&](int task, ScratchBlock scratch) { evaluation.run(task, scratch); });
  evaluation.add_copies();
}

EvaluateArgs member_of(EvaluateArgs args, Index member) {
  const auto skip = [&](Address& array, Index elements) {
    if (array) array += member * elements * element_bytes(args.dtype);
  };
  for (Address* like_x : {&args.x, &args.grad_x}) skip(*like_x, args.rows * args.inputs);
  for (Address* like_curves : {&args.curves, &args.grad_curves}) {
    skip(*like_curves, args.inputs * field_count(args.points) * args.outputs);
  }
  skip(args.y, args.rows * args.outputs);
  return args;
}

}  // namespace

const Kernels& kernels(int instruction_set) { return *usable_kernels().at(instruction_set); }

void report_progress(Index kernel_values) { TaskProgress::add(kernel_values); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* usable : usable_kernels()) names.push_back(usable->name);
  return names;
}

bool has_openmp() {
#ifdef KSTGP_HAS_OPENMP
  return true;
#else
  return false;
#endif
}

bool solve(const SolveArgs& args, int instruction_set, int threads) {
  return run_solve(kernels(instruction_set), args, false, threads);
}

void solve_backward(const SolveArgs& args, int instruction_set, int threads) {
  run_solve(kernels(instruction_set), args, true, threads);
}

void evaluate(const EvaluateArgs& args, int instruction_set, int threads) {
  if (args.layout == Layout::kFeatures)
    return evaluate_features(args, false, instruction_set, threads);
  run_evaluate(kernels(instruction_set), args, false, threads);
}

void evaluate_backward(const EvaluateArgs& args, int instruction_set, int threads) {
  if (args.layout == Layout::kFeatures)
    return evaluate_features(args, true, instruction_set, threads);
  run_evaluate(kernels(instruction_set), args, true, threads);
}

void evaluate_members(const EvaluateArgs& args, Index members, bool backward, int instruction_set,
                      int threads) {
  const Kernels& chosen = kernels(instruction_set);
  // The members deserve as many threads as one layer with all their inputs would get.
  EvaluateArgs all = args;
  all.inputs *= members;
  const int tasks = partition_evaluate(chosen, all, backward, threads).tasks();
  share_members(
      members, tasks,
      [&](Index member, ScratchBlock scratch) {
        Evaluation(chosen, member_of(args, member), backward, Partition{}).run(0, scratch);
      },
      [&](Index member) { run_evaluate(chosen, member_of(args, member), backward, threads); });
}

TableReport report_table(const EvaluateArgs& args, int instruction_set) {
  const Kernels& chosen = kernels(instruction_set);
  TableReport report{};
  if (!args.inputs || !args.outputs) return report;
  run_tasks(1, [&](int, ScratchBlock scratch) { report = chosen.report_table(args, scratch); });
  return report;
}

double multiply_add_loop(Index steps, int instruction_set, int threads) {
  const Kernels& chosen = kernels(instruction_set);
  std::atomic<double> each{0};
  run_tasks(threads, [&](int, ScratchBlock) { each = chosen.multiply_add_loop(steps); });
  return each * threads;
}

}  // namespace kstgp::cpu
