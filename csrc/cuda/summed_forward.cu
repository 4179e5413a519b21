// This is the forward pass of a layer that sums over its inputs.
#include "layouts.h"
#include "piece_values.cuh"
#include "solve_neuron.cuh"

namespace kstgp::gpu {
namespace {

constexpr int kStageTerms = 8;  // They fill one 32-byte sector of a row of x.

template <class T>
struct SummedJob {
  EvaluateArgs args;
  StoredArray<T> x, factors;  // [rows, inputs]
  int pieces;
  int width, groups;  // A block is `width` outputs by `groups` batches of rows.
  int stage_terms;
  int output_tiles;
  Split terms;
  PartialSums<T> y;   // [term splits, rows, outputs]
  SolveArgs neurons;  // Only a fused kernel reads these.
};

template <class T, int P, Form F>
struct Stage {
  static constexpr int kValues = 4 * kThreads * kBatch<T>;
  static constexpr int kPadding = 16 / sizeof(T);  // It moves each term's x to other banks.

  // An odd number of 16-byte words lets a warp read 32 pieces without bank conflicts.
  union alignas(16) Slot {
    PieceValues<T, P, F> piece;
    char size[(sizeof(piece) + 15) / 16 * 16 | 16];
  };
  struct alignas(16) Batch {
    T x[kBatch<T>];
  };

  Slot slots[kStageTerms * kWarp];                    // [term, output]
  alignas(16) T x[kValues + kStageTerms * kPadding];  // [term, row]
};

template <class T, int P, Form F>
KSTGP_INLINE void fill_stage(Stage<T, P, F>& stage, const SummedJob<T>& job, Range terms,
                             Range rows, Range outputs, int pitch) {
  const Index first_input = terms.begin / job.pieces;
  const int first_piece = terms.begin - first_input * job.pieces, count = terms.size();

  const int output = threadIdx.x % job.width, group = threadIdx.x / job.width;
  if (group < job.groups && output < outputs.size()) {
    KSTGP_GPU_ROLLED for (int term = group; term < count; term += job.groups) {
      const int piece = first_piece + term;
      stage.slots[term * job.width + output].piece = PieceValues<T, P, F>::load(
          job.args, first_input + piece / job.pieces, outputs.begin + output, piece % job.pieces);
    }
  }

  const int term = threadIdx.x % kStageTerms;
  if (term >= count) return;
  const Index input = first_input + (first_piece + term) / job.pieces;
  for (int row = threadIdx.x / kStageTerms; row < job.groups * kBatch<T>;
       row += kThreads / kStageTerms) {
    stage.x[term * pitch + row] =
        row < rows.size() ? job.x.load((rows.begin + row) * job.args.inputs + input) : T(0);
  }
}

// Computes y[r, o] = sum over i of factors[r, i] curve[i, o](x[r, i]). Each block handles one tile
// of y and one range of terms, where a term is one piece of one input's curves. It stages a few
// terms at a time in shared memory, with their x. Each thread sums them for one output and one
// batch of rows. With Fused, all rows fit one tile, and a block first solves the curves that it
// alone reads.
template <class T, int P, Form F, bool Fused>
KSTGP_KERNEL(Fused ? 4 : 5)
summed_forward_kernel(SummedJob<T> job) {
  using Batch = typename Stage<T, P, F>::Batch;
  constexpr int kRows = kBatch<T>;
  auto& stage = hardware::shared<Stage<T, P, F>>();
  const EvaluateArgs& args = job.args;
  const int pitch = job.groups * kRows + stage.kPadding;

  IndexDecoder block{blockIdx.x};
  const Range outputs = Range{0, args.outputs}.part(block.take(job.output_tiles), job.width);
  const int partial = block.take(job.terms.count);
  const Range terms = Range{0, args.inputs * job.pieces}.part(partial, job.terms.length);
  const Range rows = Range{0, args.rows}.part(block.rest, job.groups * kRows);

  const int output = threadIdx.x % job.width, row = threadIdx.x / job.width * kRows;
  const bool live = output < outputs.size() && row < rows.size();
  if constexpr (Fused) {
    const int group = threadIdx.x / job.width;
    if (group < job.groups && output < outputs.size()) {
      KSTGP_GPU_ROLLED for (Index input = terms.begin + group; input < terms.end;
                            input += job.groups) {
        solve_fused<false>(job.neurons, input, outputs.begin + output);
      }
    }
    __syncthreads();
  }
  const int own_rows = batch_count(rows.size() - row, kRows);
  T totals[kRows] = {};
  for (Index first = terms.begin; first < terms.end; first += job.stage_terms) {
    const Range staged{first, smaller(first + job.stage_terms, terms.end)};
    fill_stage(stage, job, staged, rows, outputs, pitch);
    __syncthreads();
    T sums[kRows] = {};  // Two short sums round less than one long one.
    const int count = live ? staged.size() : 0;
    KSTGP_GPU_ROLLED for (int term = 0; term < count; ++term) {
      const auto piece = stage.slots[term * job.width + output].piece;
      Batch batch = *reinterpret_cast<const Batch*>(stage.x + term * pitch + row);
      if constexpr (F == Form::kDerivative) {
        T values[kRows] = {}, factors[kRows];
        piece.add_values(batch.x, values);
        const Index offset = (rows.begin + row) * args.inputs + (first + term) / job.pieces;
        if (job.factors.data)
          job.factors.load(StridedOffsets{offset, args.inputs}, own_rows, factors);
        KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
          sums[k] += job.factors.data ? factors[k] * values[k] : values[k];
        }
      } else {
        piece.add_values(batch.x, sums);
      }
    }
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) totals[k] += sums[k];
    __syncthreads();
  }
  if (!live) return;
  const Region<T> y = job.y[partial];
  const StridedOffsets offsets{y.first + (rows.begin + row) * y.pitch + outputs.begin + output,
                               y.pitch};
  y.array.store(offsets, own_rows, totals);
}

template <class T, int P, Form F>
void run(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
         const Context& context) {
  const int pieces = ceil_div(args.points, P);
  const int width = pick_width(args.outputs, kWarp, kThreads), groups = kThreads / width;
  const int tile_rows = groups * kBatch<T>;
  const int stage_terms = smaller(kStageTerms, Stage<T, P, F>::kValues / tile_rows);
  const int output_tiles = ceil_div(args.outputs, width);
  const Index tiles = output_tiles * ceil_div(args.rows, tile_rows);
  // Few rows leave few tiles, and then the terms are split among blocks as well.
  const Region<T> y{{args.y, storage}, 0, args.outputs, args.rows, args.outputs, false};
  const Split terms = split_axis(args.inputs * pieces, stage_terms, tiles,
                                 partials_within<T>(context.workspace_limit, y.size()), context);
  const SummedJob<T> job{args,
                         {args.x, storage},
                         {args.row_factors, storage},
                         pieces,
                         width,
                         groups,
                         stage_terms,
                         output_tiles,
                         terms,
                         {y, terms.count, context},
                         neurons ? *neurons : SolveArgs{}};
  auto kernel = summed_forward_kernel<T, P, F, false>;
  if constexpr (F == Form::kCauchy && P == kFusedPoints) {
    if (neurons && args.points == P && args.rows <= tile_rows) {
      kernel = summed_forward_kernel<T, P, F, true>;
      neurons = nullptr;
    }
  }
  if (neurons) solve(*neurons, false, context);
  launch(kernel, "summed_forward", tiles * terms.count, job, context);
  job.y.sum(context);
}

}  // namespace

void summed_forward(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
                    const Context& context) {
  if (args.rows == 0 || args.outputs == 0) {
    if (neurons) solve(*neurons, false, context);
    return;
  }
  for_piece_type(args, [&](auto type) {
    using Type = decltype(type);
    run<typename Type::T, Type::kPoints, Type::kForm>(args, neurons, storage, context);
  });
}

}  // namespace kstgp::gpu
