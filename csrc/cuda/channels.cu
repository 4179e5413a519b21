// These kernels evaluate one curve for each channel of x [outer, channels, inner]. A row here is a
// pair of outer and inner indices. Neighbouring threads have neighbouring elements, whether those
// are the next rows or the next channels.
#include "layouts.h"
#include "piece_gradient.cuh"
#include "piece_values.cuh"

namespace kstgp::gpu {
namespace {

constexpr int kFewestBatches = 2;

template <class T>
struct ChannelsJob {
  EvaluateArgs args;
  StoredArray<T> x, y, grad_x;  // [outer, channels, inner]; in the backward, y holds g
  ThreadLayout layout;
  int channel_tiles;
  Split row_split;
  PartialSums<T> grad_curves;  // [row splits, fields, channels]
};

// Steps through a thread's rows, which are every team_size-th one of its block's. It needs no
// division as it goes. Reading runs one batch ahead, so that memory works while the thread
// computes.
template <class T>
class RowIterator {
 public:
  static constexpr int kRows = kBatch<T>;
  using Batch = T[kRows];
  using Exchange = T[2][kRows][kThreads];  // Batches alternate, so each needs only one barrier.

  const ThreadRole role;
  Index channel;
  int row_partial;
  bool live;

  KSTGP_INLINE explicit RowIterator(const ChannelsJob<T>& job)
      : role(job.layout), layout_(job.layout), inner_(job.args.inner) {
    const EvaluateArgs& args = job.args;
    IndexDecoder block{blockIdx.x};
    channel = Index(block.take(job.channel_tiles)) * layout_.outputs + role.output;
    row_partial = block.rest;
    live = role.used && channel < args.outputs;

    const Range rows = Range{0, args.rows}.part(row_partial, job.row_split.length);
    const Index row = rows.begin + role.member, step = layout_.team_size();
    batches_ = ceil_div(rows.size(), step * kRows);
    own_.remaining = live && row < rows.end ? ceil_div(rows.end - row, step) : 0;
    own_.within = row % inner_;
    own_.offset = (row / inner_ * args.outputs + channel) * inner_ + own_.within;
    within_step_ = step % inner_;
    offset_step_ = step / inner_ * args.outputs * inner_ + within_step_;
    other_channels_ = (args.outputs - 1) * inner_;
    ahead_ = own_;
  }

  // Tells whether another batch follows. Every thread of the block has the same number of them.
  KSTGP_INLINE bool next() { return batches_-- > 0; }

  // Starts to read the next batch of one array, or of two. Rows that do not exist give zeros.
  KSTGP_INLINE void fetch(const StoredArray<T>& array, Batch& bits) {
    array.fetch([&](auto visit) { walk(ahead_, visit); }, bits);
  }
  KSTGP_INLINE void fetch(const StoredArray<T>& first, Batch& first_bits,
                          const StoredArray<T>& second, Batch& second_bits) {
    Position copy = ahead_;
    first.fetch([&](auto visit) { walk(copy, visit); }, first_bits);
    fetch(second, second_bits);
  }

  // Stores the sum of `values` over a curve's pieces. Every thread of the block calls this.
  KSTGP_INLINE void store_sum(const StoredArray<T>& array, Batch& values, Exchange& exchange) {
    if (layout_.pieces > 1) {
      auto& side = exchange[batches_ & 1];
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) side[k][threadIdx.x] = values[k];
      __syncthreads();
      if (role.piece > 0 || !live) return;
      KSTGP_GPU_ROLLED for (int piece = 1; piece < layout_.pieces; ++piece) {
        const int other = threadIdx.x + piece * layout_.piece_stride();
        KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) values[k] += side[k][other];
      }
    }
    array.scatter([&](auto visit) { walk(own_, visit); }, values);
  }

 private:
  struct Position {
    Index offset, within, remaining;  // `within` runs along inner.
  };

  // Calls visit(k, offset) for each of a batch's rows that exists, and moves past them.
  template <class Visit>
  KSTGP_INLINE void walk(Position& at, Visit visit) const {
    const int count = batch_count(at.remaining, kRows);
    at.remaining -= kRows;
    if (within_step_ == 0 && count == kRows) {
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k, at.offset += offset_step_)
          visit(k, at.offset);
      return;
    }
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
      if (k < count) visit(k, at.offset);
      at.within += within_step_;
      const bool wraps = at.within >= inner_;
      at.within -= wraps ? inner_ : 0;
      at.offset += offset_step_ + (wraps ? other_channels_ : 0);
    }
  }

  const ThreadLayout& layout_;
  Index inner_, other_channels_, offset_step_, within_step_, batches_;
  Position own_, ahead_;  // where the next store and the next fetch start
};

template <class Own, class T>
KSTGP_INLINE Own piece_of(const RowIterator<T>& iterator, const EvaluateArgs& args) {
  return iterator.live ? Own::load(args, 0, iterator.channel, iterator.role.piece) : Own{};
}

// Computes y[a, c, b] = base(x[a, c, b]) + curve[c](x[a, c, b]). Each thread keeps one piece of one
// channel's curve in registers, and runs over its rows in batches. A curve's pieces are added in
// shared memory.
template <class T, int P, Form F>
KSTGP_KERNEL(5)
channels_forward_kernel(ChannelsJob<T> job) {
  auto& exchange = hardware::shared<typename RowIterator<T>::Exchange>();
  RowIterator<T> iterator(job);
  T next_x[kBatch<T>];
  iterator.fetch(job.x, next_x);
  const auto piece = piece_of<PieceValues<T, P, F>>(iterator, job.args);
  while (iterator.next()) {
    T x[kBatch<T>], y[kBatch<T>] = {};
    job.x.widen_fetched(next_x, x);
    iterator.fetch(job.x, next_x);
    if (iterator.live) piece.add_values(x, y);
    if (F != Form::kDerivative) {
      with_base<T>(job.args.base, [&](auto function) {
        KSTGP_GPU_UNROLL for (int k = 0; k < kBatch<T>; ++k) {
          if (is_infinite(x[k])) y[k] = 0;
          if (iterator.role.piece == 0) y[k] += function(x[k]).value;
        }
      });
    }
    iterator.store_sum(job.y, y, exchange);
  }
}

template <class T, class Gradient>
struct BackwardMemory {
  typename Gradient::Totals totals;
  typename RowIterator<T>::Exchange exchange;
};

// Computes the gradients of channels_forward_kernel:
//   grad_x[a, c, b] = g[a, c, b] (base + curve[c])'(x[a, c, b])
//   grad_curves[f, c] = sum over a and b of g[a, c, b] d curve[c](x[a, c, b]) / d field f
// Each thread keeps one piece and its gradient in registers. Each block writes one partial sum.
template <class T, int P, Form F, bool KernelGrads>
KSTGP_KERNEL(3)
channels_backward_kernel(ChannelsJob<T> job) {
  using Gradient = PieceGradient<T, P, F, KernelGrads>;
  auto& shared = hardware::shared<BackwardMemory<T, Gradient>>();
  RowIterator<T> iterator(job);
  T next_x[kBatch<T>], next_g[kBatch<T>];
  iterator.fetch(job.x, next_x, job.y, next_g);
  const auto piece = piece_of<Piece<T, P>>(iterator, job.args);
  Gradient gradient(piece, shared.totals, job.args.order);
  while (iterator.next()) {
    T x[kBatch<T>], g[kBatch<T>], grad_x[kBatch<T>] = {};
    job.x.widen_fetched(next_x, x);
    job.y.widen_fetched(next_g, g);
    iterator.fetch(job.x, next_x, job.y, next_g);
    T of_base[kBatch<T>] = {};
    if (F != Form::kDerivative) {
      with_base<T>(job.args.base, [&](auto function) {
        KSTGP_GPU_UNROLL for (int k = 0; k < kBatch<T>; ++k) {
          if (iterator.role.piece == 0) of_base[k] = g[k] * function(x[k]).slope;
          if (is_infinite(x[k])) x[k] = g[k] = 0;
        }
      });
    }
    if (iterator.live) gradient.add(x, g, g, grad_x);
    if (!job.grad_x.data) continue;
    if (F != Form::kDerivative) {
      KSTGP_GPU_UNROLL for (int k = 0; k < kBatch<T>; ++k) grad_x[k] += of_base[k];
    }
    iterator.store_sum(job.grad_x, grad_x, shared.exchange);
  }
  if (!job.grad_curves.wanted()) return;
  gradient.finish(job.args, job.layout, iterator.role, iterator.live,
                  job.grad_curves[iterator.row_partial], iterator.channel);
}

template <class T, int P, Form F>
void run(const EvaluateArgs& args, Storage storage, bool backward, const Context& context) {
  const int pieces = ceil_div(args.points, P), lanes = kThreads / pieces;
  const int adjacent = pieces == 1 ? kWarp : lanes;
  ThreadLayout layout{int(smaller(args.inner, adjacent)), 0, pieces, 1, 0};
  layout.outputs = pick_width(args.outputs, adjacent / layout.run, lanes / layout.run);
  layout.groups = lanes / layout.piece_stride();
  const int channel_tiles = ceil_div(args.outputs, layout.outputs);

  const Region<T> grad_curves = curves_region<T>(args, {0, 1});
  const Index most_partials = args.grad_curves
                                  ? partials_within<T>(context.workspace_limit, grad_curves.size())
                                  : args.rows;
  const Split rows = split_axis(args.rows, layout.team_size() * kBatch<T> * kFewestBatches,
                                channel_tiles, most_partials, context);
  const ChannelsJob<T> job{args,
                           {args.x, storage},
                           {args.y, storage},
                           {args.grad_x, storage},
                           layout,
                           channel_tiles,
                           rows,
                           {grad_curves, rows.count, context}};
  auto kernel =
      backward ? channels_backward_kernel<T, P, F, false> : channels_forward_kernel<T, P, F>;
  if constexpr (F != Form::kDerivative) {
    if (backward && args.kernel_grads) kernel = channels_backward_kernel<T, P, F, true>;
  }
  const char* name = backward ? "channels_backward" : "channels_forward";
  launch(kernel, name, Index(channel_tiles) * rows.count, job, context);
  job.grad_curves.sum(context);
}

}  // namespace

void channels(const EvaluateArgs& given, Storage storage, bool backward, const Context& context) {
  if (given.outputs == 0) return;
  EvaluateArgs args = given;
  args.inner = std::max<Index>(args.inner, 1);  // There are no rows then, but it is a divisor.
  for_piece_type(args, [&](auto type) {
    using Type = decltype(type);
    run<typename Type::T, Type::kPoints, Type::kForm>(args, storage, backward, context);
  });
}

}  // namespace kstgp::gpu
