// A curve is a sum over its points, so a long one is cut into pieces of P points that each fit in
// a thread's registers. Only the first piece has the line; the last is padded with zero weights.
#pragma once

#include "partial_sums.cuh"

namespace kstgp::gpu {

// A thread takes so many rows at once.
template <class T>
constexpr int kBatch = std::is_same_v<T, float> ? 8 : 2;

template <class T, int P>
struct Piece {
  T level, slope, lengthscale;
  Kernel<T> kernel;
  T centre[P], weight[P];
  bool weights_cancel;  // If this is set, the piece is evaluated in software.

  static KSTGP_INLINE Piece load(const EvaluateArgs& args, Index input, Index output, int index) {
    const T* fields = reinterpret_cast<const T*>(args.curves) +
                      input * field_count(args.points) * args.outputs + output;
    const auto field = [&](int number) { return fields[number * args.outputs]; };
    Piece piece;
    piece.level = index == 0 ? field(kLevel) : T(0);
    piece.slope = index == 0 ? field(kSlope) : T(0);
    piece.lengthscale = field(kLengthscale);
    piece.kernel = Kernel<T>::from(piece.lengthscale, field(kAlpha));
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      const int point = index * P + j;
      piece.centre[j] = field(kCentres + (point < args.points ? point : args.points - 1));
      piece.weight[j] = point < args.points ? field(kCentres + args.points + point) : T(0);
    }
    piece.weights_cancel =
        std::is_same_v<T, float> && piece.cancels(smaller(args.points - index * P, P));
    return piece;
  }

  // Adds the piece's values at x to `sums`.
  template <int Size>
  KSTGP_INLINE void add_values(T (&x)[Size], T (&sums)[Size]) const {
    if (std::is_same_v<T, float> && weights_cancel) {
      add_precise_values(x, sums);
    } else {
      KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) sums[k] += value<false>(x[k]);
    }
  }

 private:
  template <int Size>
  KSTGP_INLINE void add_precise_values(T (&x)[Size], T (&sums)[Size]) const {
    // This rare path is kept short. Registers have no run-time index, so the rows rotate.
    KSTGP_GPU_ROLLED for (int turn = 0; turn < Size; ++turn) {
      const T first = x[0], sum = sums[0] + value<true>(first);
      KSTGP_GPU_UNROLL for (int k = 1; k < Size; ++k) x[k - 1] = x[k], sums[k - 1] = sums[k];
      x[Size - 1] = first, sums[Size - 1] = sum;
    }
  }

  template <bool Precise>
  KSTGP_INLINE T value(T x) const {
    T sum = level + slope * (x - centre[0]);
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      const T d = x - centre[j];
      sum += weight[j] *
             (Precise ? precise_value(kernel, d) : kernel.from_log(kernel.unlimited_log_base(d)));
    }
    return sum;
  }

  // Tells whether the weights dwarf the curve, and so would multiply the hardware's error (some
  // 6e-8 for each) to over half of the outputs' tolerance. That takes rough values under a long
  // lengthscale, so most curves are cleared without being sampled.
  KSTGP_INLINE bool cancels(int points) const {
    constexpr T kLongLengthscale = 2, kLargeWeights = 150;  // in units of spacing and of rms
    T lowest = centre[0], highest = centre[0];
    KSTGP_GPU_UNROLL for (int j = 1; j < P; ++j) {
      lowest = fmin(lowest, centre[j]), highest = fmax(highest, centre[j]);
    }
    const T span = highest - lowest;
    if (lengthscale * T(points - 1) <= kLongLengthscale * span) return false;
    T weights = 0, values = 0;
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) weights += weight[j] * weight[j];
    KSTGP_GPU_ROLLED for (int k = 0; k < 3; ++k) {
      const T sample = value<false>(lowest + span * (T(1) / 6 + T(k) * (T(1) / 3)));
      values += sample * sample;
    }
    return weights > kLargeWeights * kLargeWeights / 3 * values;
  }
};

// Calls visit(T, P) with the compute type and the piece size that pads the least.
template <class Visit>
void for_piece_type(const EvaluateArgs& args, Visit visit) {
  if (args.dtype == Dtype::kFloat64) return visit(double(), std::integral_constant<int, 2>());
  const auto padded = [&](int size) { return ceil_div(args.points, size) * size; };
  if (padded(4) < smaller(padded(6), padded(8))) {
    return visit(float(), std::integral_constant<int, 4>());
  }
  if (padded(6) < padded(8)) return visit(float(), std::integral_constant<int, 6>());
  visit(float(), std::integral_constant<int, 8>());
}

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
template <class T, int P, bool KernelGrads>
class PieceGradient {
 public:
  static constexpr int kFields = field_count(P);
  using Totals = double[kFields][kThreads + 1];  // in shared memory

  KSTGP_INLINE PieceGradient(const Piece<T, P>& piece, Totals& totals)
      : piece_(piece),
        totals_(totals),
        inverse_square_(T(1) / (piece.lengthscale * piece.lengthscale)) {
    KSTGP_GPU_UNROLL for (int field = 0; field < kFields; ++field) {
      totals_[field][threadIdx.x] = 0;
      sums_[field] = 0;
    }
  }

  // Adds rows with incoming gradients g, and sets grad_x = g piece'(x).
  template <int Size>
  KSTGP_INLINE void add(const T (&x)[Size], const T (&g)[Size], T (&grad_x)[Size]) {
    KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) grad_x[k] = add_row(x[k], g[k]);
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

  KSTGP_INLINE T add_row(T x, T g) {
    const Kernel<T>& kernel = piece_.kernel;
    sums_[kLevel] += g;
    sums_[kSlope] += g * (x - piece_.centre[0]);
    T descent = 0;
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      const T d = x - piece_.centre[j];
      // The gap multiplies k by the logarithm, which then has to stay finite.
      const T log = KernelGrads ? kernel.log_base(d) : kernel.unlimited_log_base(d);
      const T k = kernel.from_log(log), pull = kernel.pull(d), steep = k * pull;
      sums_[kCentres + j] += g * steep;
      sums_[kCentres + P + j] += g * k;
      descent += piece_.weight[j] * steep;
      if constexpr (KernelGrads) {
        const T weighted = g * piece_.weight[j];
        sums_[kLengthscale] += weighted * (steep * d);
        sums_[kAlpha] -= weighted * (k * kernel.gap(d, pull, log));
      }
    }
    return g * (piece_.slope - descent * inverse_square_);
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
  T inverse_square_;
  T sums_[kFields];
  int batches_ = 0;
};

}  // namespace kstgp::gpu
