// This is the backward pass of a layer that sums over its inputs.
#include "layouts.h"
#include "piece_gradient.cuh"
#include "solve_neuron.cuh"

namespace kstgp::gpu {
namespace {

// Fewer would not repay loading a piece and writing its gradient.
constexpr int kFewestBatches = 4;
// The fused kernel always sums the lengthscale's gradient, which more rows would make dear.
constexpr int kMostFusedRows = 64;

template <class T>
struct SummedBackwardJob {
  EvaluateArgs args;
  StoredArray<T> x, factors;  // [rows, inputs]
  StoredArray<T> grad_y;      // [rows, outputs]
  ThreadLayout layout;
  Range rows, inputs;  // One launch covers this chunk.
  int input_tiles, output_tiles;
  Split row_split;
  PartialSums<T> grad_x;       // [output tiles, chunk's rows, chunk's inputs]
  PartialSums<T> grad_curves;  // [row splits, chunk's inputs, fields, outputs]
  SolveArgs neurons;           // Only a fused kernel reads these.
};

template <class T, class Gradient>
struct Exchange {
  typename Gradient::Totals totals;
  T grad_x[2][kBatch<T>][kThreads + 1];  // Batches alternate, so each needs only one barrier.
};

// Computes both gradients in one pass:
//   grad_x[r, i] = sum over o of grad_y[r, o] curve[i, o]'(x[r, i])
//   grad_curves[i, f, o] =
//       sum over r of factors[r, i] grad_y[r, o] d curve[i, o](x[r, i]) / d field f
// Each thread keeps one piece and its gradient in registers, and runs over a range of rows. Its
// neighbours have the input's other outputs, so x's gradient is summed through shared memory, and
// then across the tiles of outputs. With Fused, a block has all rows, and ends with its curves'
// backward solve.
template <class T, int P, Form F, bool KernelGrads, bool Fused = false>
KSTGP_KERNEL(4)
summed_backward_kernel(SummedBackwardJob<T> job) {
  using Gradient = PieceGradient<T, P, F, KernelGrads>;
  constexpr int kRows = kBatch<T>;
  auto& shared = hardware::shared<Exchange<T, Gradient>>();
  const EvaluateArgs& args = job.args;
  const ThreadLayout& layout = job.layout;
  const ThreadRole role(layout);

  IndexDecoder block{blockIdx.x};
  const Index own_input = Index(block.take(job.input_tiles)) * layout.inputs + role.input;
  const int output_tile = block.take(job.output_tiles), row_partial = block.rest;
  const Range rows = job.rows.part(row_partial, job.row_split.length);
  const Index input = job.inputs.begin + own_input;
  const Index output = Index(output_tile) * layout.outputs + role.output;
  const bool has_input = role.used && input < job.inputs.end;
  const bool live = has_input && output < args.outputs;

  const auto piece = live ? Piece<T, P>::load(args, input, output, role.piece) : Piece<T, P>{};
  Gradient gradient(piece, shared.totals, args.order);
  const int neighbours = layout.outputs * layout.pieces, place = threadIdx.x % neighbours;
  const Region<T> grad_x = job.grad_x[output_tile];
  int side = 0;
  for (Index first = rows.begin; first < rows.end; first += layout.groups * kRows, side ^= 1) {
    const Index row = first + role.member * kRows;
    const int count = has_input ? batch_count(rows.end - row, kRows) : 0;
    T own[kRows] = {};
    if (live && count) {
      T x[kRows], g[kRows], factored[kRows];
      const StridedOffsets at{row * args.inputs + input, args.inputs};
      job.x.load(at, count, x);
      job.grad_y.load(StridedOffsets{row * args.outputs + output, args.outputs}, count, g);
      const bool has_factors = F == Form::kDerivative && job.factors.data;
      if (has_factors) job.factors.load(at, count, factored);
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
        factored[k] = has_factors ? factored[k] * g[k] : g[k];
      }
      gradient.add(x, g, factored, own);
    }
    if (!job.grad_x.wanted()) continue;
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) shared.grad_x[side][k][threadIdx.x] = own[k];
    __syncthreads();
    KSTGP_GPU_ROLLED for (int k = place; k < count; k += neighbours) {
      const T* terms = shared.grad_x[side][k] + (threadIdx.x - place);
      T sum = 0;
      for (int other = 0; other < neighbours; ++other) sum += terms[other];
      grad_x.array.store(grad_x.first + (row + k - job.rows.begin) * grad_x.pitch + own_input, sum);
    }
  }
  if (!job.grad_curves.wanted()) return;
  const Region<T> target = job.grad_curves[row_partial];
  gradient.finish(args, layout, role, live, target, own_input * target.pitch + output);
  if constexpr (Fused) {
    __syncthreads();
    if (live && role.member == 0) solve_fused<true>(job.neurons, input, output);
  }
}

// Returns the length of the fewest equal runs that hold at most about `most`, in whole `unit`s.
Index even_chunk(Index size, Index most, Index unit) {
  const Index units = std::max<Index>(ceil_div(size, unit), 1);
  return ceil_div(units, ceil_div(units, std::max<Index>(most / unit, 1))) * unit;
}

template <class T, int P, Form F>
void run(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
         const Context& context) {
  ThreadLayout layout{1, 0, int(ceil_div(args.points, P)), 0, 0};
  layout.outputs = pick_width(args.outputs, kWarp / layout.pieces, kThreads / layout.pieces);
  const int columns = kThreads / (layout.outputs * layout.pieces);
  layout.inputs = pick_width(args.inputs, columns, columns);
  layout.groups = columns / layout.inputs;
  const int output_tiles = std::max<Index>(ceil_div(args.outputs, layout.outputs), 1);

  // The partials of x's gradient grow with rows x inputs x outputs, so a large call runs in chunks:
  // of inputs, which are independent, and of rows only where one tile of inputs is too much.
  const Index curves_bytes = context.workspace_limit / 4;
  Index chunk_rows = std::max<Index>(args.rows, 1), chunk_inputs = args.inputs;
  const bool has_partials = args.grad_x && output_tiles > 1;
  if (has_partials) {
    const Index most = partials_within<T>(context.workspace_limit - curves_bytes, output_tiles);
    chunk_rows = even_chunk(args.rows, most / layout.inputs, 1);
    chunk_inputs = smaller(even_chunk(args.inputs, most / chunk_rows, layout.inputs), args.inputs);
  }
  const Index curves_size = curves_region<T>(args, {0, chunk_inputs}).size();
  const Split row_split = split_axis(
      chunk_rows, layout.groups * kBatch<T> * kFewestBatches,
      ceil_div(chunk_inputs, layout.inputs) * output_tiles,
      args.grad_curves ? partials_within<T>(curves_bytes, curves_size) : chunk_rows, context);
  T* x_workspace =
      allocate<T>(has_partials ? output_tiles * chunk_rows * chunk_inputs : 0, context);
  T* curves_workspace = allocate<T>(
      args.grad_curves ? PartialSums<T>::workspace_size(row_split.count, curves_size) : 0, context);

  auto kernel = summed_backward_kernel<T, P, F, false>;
  if constexpr (F != Form::kDerivative) {
    if (args.kernel_grads) kernel = summed_backward_kernel<T, P, F, true>;
  }
  bool fused = false;
  if constexpr (F == Form::kCauchy && P == kFusedPoints) {
    fused = neurons && args.points == P && args.rows <= smaller(chunk_rows, kMostFusedRows) &&
            row_split.count == 1;
    if (fused) kernel = summed_backward_kernel<T, P, F, true, true>;
  }
  for (Index i = 0; i < ceil_div(args.inputs, chunk_inputs); ++i) {
    const Range inputs = Range{0, args.inputs}.part(i, chunk_inputs);
    const int input_tiles = ceil_div(inputs.size(), layout.inputs);
    // With no rows, one launch still has to write zeros.
    for (Index r = 0; r == 0 || r < ceil_div(args.rows, chunk_rows); ++r) {
      const Range rows = Range{0, args.rows}.part(r, chunk_rows);
      const Region<T> grad_x{{args.grad_x, storage},
                             rows.begin * args.inputs + inputs.begin,
                             args.inputs,
                             rows.size(),
                             inputs.size(),
                             false};
      const SummedBackwardJob<T> job{
          args,
          {args.x, storage},
          {args.row_factors, storage},
          {args.y, storage},
          layout,
          rows,
          inputs,
          input_tiles,
          output_tiles,
          row_split,
          {grad_x, output_tiles, x_workspace},
          {curves_region<T>(args, inputs, r > 0), row_split.count, curves_workspace},
          fused ? *neurons : SolveArgs{}};
      const Index blocks = Index(input_tiles) * output_tiles * row_split.count;
      launch(kernel, "summed_backward", blocks, job, context);
      job.grad_x.sum(context);
      job.grad_curves.sum(context);
    }
  }
  if (neurons && !fused) solve(*neurons, true, context);
}

}  // namespace

void summed_backward(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
                     const Context& context) {
  if (args.inputs == 0) return;
  for_piece_type(args, [&](auto type) {
    using Type = decltype(type);
    run<typename Type::T, Type::kPoints, Type::kForm>(args, neurons, storage, context);
  });
}

}  // namespace kstgp::gpu
