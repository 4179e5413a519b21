// One curve for each channel of x [outer, channels, inner]. A thread keeps one piece in registers
// and walks over its channel's rows (the pairs of outer and inner). Neighbouring threads have
// neighbouring elements, whether those are the next rows or the next channels.
#include "layouts.h"
#include "piece.cuh"

namespace kstgp::gpu {
namespace {

constexpr int kFewestBatches = 2;

template <class T>
struct ChannelsJob {
  EvaluateArgs args;
  Stored<T> x, y, grad_x;
  Seating seating;
  int channel_tiles;
  Split row_split;
  Shares<T> grad_curves;
};

// A thread's rows: every team_size-th one of its block's. It needs no division as it goes.
template <class T>
class Walk {
 public:
  static constexpr int kRows = kBatch<T>;
  using Batch = T[kRows];
  using Exchange = T[2][kRows][kThreads];  // Batches alternate, so each needs only one barrier.

  const Seat seat;
  Index channel;
  int row_share;
  bool live;

  KSTGP_INLINE explicit Walk(const ChannelsJob<T>& job)
      : seat(job.seating), seating_(job.seating), inner_(job.args.inner) {
    const EvaluateArgs& args = job.args;
    Digits block{blockIdx.x};
    channel = Index(block.take(job.channel_tiles)) * seating_.outputs + seat.output;
    row_share = block.rest;
    live = seat.used && channel < args.outputs;

    const Range rows = Range{0, args.rows}.part(row_share, job.row_split.length);
    const Index row = rows.begin + seat.member, step = seating_.team_size();
    batches_ = ceil_div(rows.size(), step * kRows);
    remaining_ = live && row < rows.end ? ceil_div(rows.end - row, step) : 0;
    within_ = row % inner_;
    offset_ = (row / inner_ * args.outputs + channel) * inner_ + within_;
    within_step_ = step % inner_;
    offset_step_ = step / inner_ * args.outputs * inner_ + within_step_;
    other_channels_ = (args.outputs - 1) * inner_;
  }

  // Moves to the next batch. Every thread of the block has the same number of them.
  KSTGP_INLINE bool next() {
    if (batches_-- == 0) return false;
    count_ = batch_count(remaining_, kRows);
    remaining_ -= kRows;
    if (within_step_ == 0) {
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
        offsets_[k] = offset_;
        offset_ += offset_step_;
      }
      return true;
    }
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
      offsets_[k] = offset_;
      within_ += within_step_;
      const bool wraps = within_ >= inner_;
      within_ -= wraps ? inner_ : 0;
      offset_ += offset_step_ + (wraps ? other_channels_ : 0);
    }
    return true;
  }

  KSTGP_INLINE bool has_rows() const { return count_ > 0; }

  KSTGP_INLINE void load(const Stored<T>& array, Batch& values) const {
    array.load(offsets_, count_, values);
  }

  // Stores the sum of `values` over a curve's pieces. Every thread of the block calls this.
  KSTGP_INLINE void store_sum(const Stored<T>& array, Batch& values, Exchange& exchange) const {
    if (seating_.pieces > 1) {
      auto& side = exchange[batches_ & 1];
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) side[k][threadIdx.x] = values[k];
      __syncthreads();
      if (seat.piece > 0 || !live) return;
      KSTGP_GPU_ROLLED for (int piece = 1; piece < seating_.pieces; ++piece) {
        const int other = threadIdx.x + piece * seating_.piece_stride();
        KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) values[k] += side[k][other];
      }
    }
    array.store(offsets_, count_, values);
  }

 private:
  const Seating& seating_;
  Index inner_, other_channels_;
  Index batches_, remaining_;
  Index offset_, offset_step_, within_, within_step_;  // within: the index along inner
  Index offsets_[kRows];
  int count_;
};

template <class T, int P>
KSTGP_INLINE Piece<T, P> piece_of(const Walk<T>& walk, const EvaluateArgs& args) {
  return walk.live ? Piece<T, P>::load(args, 0, walk.channel, walk.seat.piece) : Piece<T, P>{};
}

template <class T, int P>
KSTGP_KERNEL(5)
channels_forward_kernel(ChannelsJob<T> job) {
  auto& exchange = hardware::shared<typename Walk<T>::Exchange>();
  Walk<T> walk(job);
  const auto piece = piece_of<T, P>(walk, job.args);
  while (walk.next()) {
    T x[kBatch<T>], y[kBatch<T>] = {};
    if (walk.has_rows()) {
      walk.load(job.x, x);
      piece.add_values(x, y);
    }
    walk.store_sum(job.y, y, exchange);
  }
}

template <class T, class Gradient>
struct BackwardMemory {
  typename Gradient::Totals totals;
  typename Walk<T>::Exchange exchange;
};

template <class T, int P, bool KernelGrads>
KSTGP_KERNEL(3)
channels_backward_kernel(ChannelsJob<T> job) {
  using Gradient = PieceGradient<T, P, KernelGrads>;
  auto& shared = hardware::shared<BackwardMemory<T, Gradient>>();
  Walk<T> walk(job);
  const auto piece = piece_of<T, P>(walk, job.args);
  Gradient gradient(piece, shared.totals);
  while (walk.next()) {
    T x[kBatch<T>], g[kBatch<T>], grad_x[kBatch<T>] = {};
    if (walk.has_rows()) {
      walk.load(job.x, x);
      walk.load(job.y, g);
      gradient.add(x, g, grad_x);
    }
    if (job.grad_x.data) walk.store_sum(job.grad_x, grad_x, shared.exchange);
  }
  if (!job.grad_curves.wanted()) return;
  gradient.finish(job.args, job.seating, walk.seat, walk.live, job.grad_curves[walk.row_share],
                  walk.channel);
}

template <class T, int P>
void run(const EvaluateArgs& args, Storage storage, bool backward, const Context& context) {
  const int pieces = ceil_div(args.points, P), lanes = kThreads / pieces;
  const int adjacent = pieces == 1 ? kWarp : lanes;
  Seating seating{int(smaller(args.inner, adjacent)), 0, pieces, 1, 0};
  seating.outputs = pick_width(args.outputs, adjacent / seating.run, lanes / seating.run);
  seating.groups = lanes / seating.piece_stride();
  const int channel_tiles = ceil_div(args.outputs, seating.outputs);

  const Region<T> grad_curves = curves_region<T>(args, {0, 1});
  const Index most_shares =
      args.grad_curves ? shares_within<T>(context.workspace_limit, grad_curves.size()) : args.rows;
  const Split rows = split_axis(args.rows, seating.team_size() * kBatch<T> * kFewestBatches,
                                channel_tiles, most_shares, context);
  const ChannelsJob<T> job{args,
                           {args.x, storage},
                           {args.y, storage},
                           {args.grad_x, storage},
                           seating,
                           channel_tiles,
                           rows,
                           {grad_curves, rows.count, context}};
  const auto kernel = !backward           ? channels_forward_kernel<T, P>
                      : args.kernel_grads ? channels_backward_kernel<T, P, true>
                                          : channels_backward_kernel<T, P, false>;
  const char* name = backward ? "channels_backward" : "channels_forward";
  launch(kernel, name, Index(channel_tiles) * rows.count, job, context);
  job.grad_curves.sum(context);
}

}  // namespace

void channels(const EvaluateArgs& given, Storage storage, bool backward, const Context& context) {
  if (given.outputs == 0) return;
  EvaluateArgs args = given;
  args.inner = std::max<Index>(args.inner, 1);  // There are no rows then, but it is a divisor.
  for_piece_type(args, [&](auto real, auto size) {
    run<decltype(real), decltype(size)::value>(args, storage, backward, context);
  });
}

}  // namespace kstgp::gpu
