// How a backward pass gathers a piece's gradient, over the threads that share its rows.
#pragma once

#include "piece.cuh"

namespace kstgp::gpu {

// Describes how a block's threads are laid out, with the fastest axis first. The threads of one
// piece form a team. They differ in `run` and `group`, and divide the piece's rows among them.
struct ThreadLayout {
  int run, outputs, pieces, inputs, groups;

  KSTGP_HOST_DEVICE int piece_stride() const { return run * outputs; }
  KSTGP_HOST_DEVICE int group_stride() const { return piece_stride() * pieces * inputs; }
  KSTGP_HOST_DEVICE int team_size() const { return run * groups; }
};

// Says what the calling thread works on.
struct ThreadRole {
  int output, piece, input;
  int member;  // This is its index within its team.
  int leader;  // This thread is the team's member 0.
  bool used;

  KSTGP_INLINE explicit ThreadRole(const ThreadLayout& layout) {
    IndexDecoder thread{threadIdx.x};
    const int place = thread.take(layout.run);
    output = thread.take(layout.outputs);
    piece = thread.take(layout.pieces);
    input = thread.take(layout.inputs);
    const int group = thread.rest;
    member = place + layout.run * group;
    leader = threadIdx.x - place - layout.group_stride() * group;
    used = group < layout.groups;
  }
};

// Gathers the gradient of a piece's fields over rows. The solve multiplies any rounding in it by
// up to 1 / noise, so the sums in registers are short, and are then added to doubles.
template <class T, int P, Form F, bool KernelGrads>
class PieceGradient {
 public:
  static constexpr int kFields = field_count(P);
  using Totals = double[kFields][kThreads + 1];  // in shared memory

  KSTGP_INLINE PieceGradient(const Piece<T, P>& piece, Totals& totals, int order)
      : piece_(piece),
        totals_(totals),
        order_(order),
        inverse_square_(T(1) / (piece.lengthscale * piece.lengthscale)) {
    KSTGP_GPU_UNROLL for (int field = 0; field < kFields; ++field) {
      totals_[field][threadIdx.x] = 0;
      sums_[field] = 0;
    }
  }

  // Adds rows with incoming gradients g, and sets grad_x = g piece'(x). The sums take
  // `factored`, which is g times the rows' factors if there are any.
  template <int Size>
  KSTGP_INLINE void add(const T (&x)[Size], const T (&g)[Size], const T (&factored)[Size],
                        T (&grad_x)[Size]) {
    KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) grad_x[k] = g[k] * add_row(x[k], factored[k]);
    if (++batches_ * Size == kLongestSum) flush();
  }

  // Every thread of the block calls this. The live ones add up their team's totals, a few fields
  // each, and write them to the curve whose first field is at `offset`.
  KSTGP_INLINE void finish(const EvaluateArgs& args, const ThreadLayout& layout,
                           const ThreadRole& role, bool live, const Region<T>& target,
                           Index offset) {
    flush();
    __syncthreads();
    for (int own = role.member; live && own < kFields; own += layout.team_size()) {
      const int point = role.piece * P + (own - kCentres) % P;
      if (own < kCentres ? role.piece > 0 : point >= args.points) continue;
      const int pieces = own == kLengthscale || own == kAlpha ? layout.pieces : 1;
      double sum = 0;
      for (int piece = 0; piece < pieces; ++piece) {
        sum += team_total(totals_[own] + role.leader + piece * layout.piece_stride(), layout);
      }
      const int field =
          own < kCentres ? own : kCentres + (own - kCentres) / P * args.points + point;
      target.write(offset + field * args.outputs, sum);
    }
  }

 private:
  static constexpr int kLongestSum = 64;

  // Returns the piece's slope at x.
  KSTGP_INLINE T add_row(T x, T g) {
    const Kernel<T>& kernel = piece_.kernel;
    if constexpr (F == Form::kDerivative) {
      sums_[kSlope] += order_ == 1 ? g : T(0);
    } else {
      sums_[kLevel] += g;
      sums_[kSlope] += g * (x - piece_.centre[0]);
    }
    T descent = 0;
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      const T d = x - piece_.centre[j];
      T k, steep;  // The latter is -lengthscale^2 dk/dd.
      if constexpr (F == Form::kDerivative) {
        const auto pair = derivatives_at(kernel, d, order_ + 1);
        k = pair.lower, steep = -piece_.lengthscale * piece_.lengthscale * pair.upper;
      } else if constexpr (F == Form::kCauchy) {
        k = cauchy_value(kernel, d), steep = k * (d * k);
      } else {
        // The gap multiplies k by the logarithm, which then has to stay finite.
        const T log = KernelGrads ? kernel.log_base(d) : kernel.unlimited_log_base(d);
        const T pull = kernel.pull(d);
        k = kernel.from_log(log), steep = k * pull;
        if constexpr (KernelGrads) {
          sums_[kAlpha] -= (g * piece_.weight[j]) * (k * kernel.gap(d, pull, log));
        }
      }
      sums_[kCentres + j] += g * steep;
      sums_[kCentres + P + j] += g * k;
      descent += piece_.weight[j] * steep;
      if constexpr (KernelGrads) sums_[kLengthscale] += (g * piece_.weight[j]) * (steep * d);
    }
    return (F == Form::kDerivative ? T(0) : piece_.slope) - descent * inverse_square_;
  }

  KSTGP_INLINE void flush() {
    if constexpr (KernelGrads) sums_[kLengthscale] *= inverse_square_ / piece_.lengthscale;
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      sums_[kCentres + j] *= piece_.weight[j] * inverse_square_;
    }
    sums_[kCentres] -= piece_.slope * sums_[kLevel];  // This centre is the line's origin.
    KSTGP_GPU_UNROLL for (int field = 0; field < kFields; ++field) {
      totals_[field][threadIdx.x] += sums_[field];
      sums_[field] = 0;
    }
    batches_ = 0;
  }

  static KSTGP_INLINE double team_total(const double* leader, const ThreadLayout& layout) {
    double sum = 0;
    KSTGP_GPU_ROLLED for (int group = 0; group < layout.groups; ++group) {
      KSTGP_GPU_ROLLED for (int place = 0; place < layout.run; ++place) {
        sum += leader[group * layout.group_stride() + place];
      }
    }
    return sum;
  }

  const Piece<T, P>& piece_;
  Totals& totals_;
  int order_;
  T inverse_square_;
  T sums_[kFields];
  int batches_ = 0;
};

}  // namespace kstgp::gpu
