// These kernels compute the tied layer's features, which are the values of its cardinal curves. The
// n curves of one input share their centres and kernel, which are read from the first. A feature is
// thus a weighted sum of n + 2 terms: the kernel values, 1 and x - centre[0]. The arrays are:
//   x and grad_x [rows, inputs], curves [inputs, fields, n], y [inputs, n, rows]
#include "layouts.h"
#include "piece.cuh"
#include "point_counts.cuh"

namespace kstgp::gpu {
namespace {

constexpr int kTileInputs = 8;  // They fill one 32-byte sector of a row of x.
constexpr int kFewestBatches = 4;

// Reads the fields of one input's curves.
template <class Count>
struct Basis {
  using T = typename Count::T;
  int runtime_points;
  const T* fields;  // [fields, n]

  KSTGP_INLINE Basis(const EvaluateArgs& args, Index input)
      : runtime_points(args.points),
        fields(reinterpret_cast<const T*>(args.curves) + input * field_count(points()) * points()) {
  }

  KSTGP_INLINE int points() const { return Count::points(runtime_points); }
  KSTGP_INLINE T operator()(int field, int curve = 0) const {
    return fields[field * points() + curve];
  }
  KSTGP_INLINE Kernel<T> kernel() const {
    return Kernel<T>::from((*this)(kLengthscale), (*this)(kAlpha));
  }
};

// Computes y[i, j, r] = basis[i, j](x[r, i]). Each block stages a tile of x in shared memory. Each
// thread then takes one row, and computes an input's kernel values once for all n curves.
template <class Count>
KSTGP_KERNEL(8)
features_forward_kernel(EvaluateArgs args) {
  using T = typename Count::T;
  auto& tile = hardware::shared<T[kThreads][kTileInputs + 1]>();
  const int points = Count::points(args.points);
  IndexDecoder block{blockIdx.x};
  const int input_tile = block.take(ceil_div(args.inputs, kTileInputs));
  const Range inputs = Range{0, args.inputs}.part(input_tile, kTileInputs);
  const Range rows = Range{0, args.rows}.part(block.rest, kThreads);

  const T* x = reinterpret_cast<const T*>(args.x) + rows.begin * args.inputs + inputs.begin;
  const int column = threadIdx.x % kTileInputs;
  for (int row = threadIdx.x / kTileInputs; row < rows.size(); row += kThreads / kTileInputs) {
    if (column < inputs.size()) tile[row][column] = x[row * args.inputs + column];
  }
  __syncthreads();
  if (threadIdx.x >= rows.size()) return;

  KSTGP_GPU_ROLLED for (Index input = inputs.begin; input < inputs.end; ++input) {
    const Basis<Count> basis(args, input);
    const Kernel<T> kernel = basis.kernel();
    const T at = tile[threadIdx.x][input - inputs.begin], offset = at - basis(kCentres);
    T values[Count::kCapacity];
    if (args.cauchy) {
      for (int j = 0; j < points; ++j) values[j] = cauchy_value(kernel, at - basis(kCentres + j));
    } else {
      for (int j = 0; j < points; ++j) values[j] = precise_value(kernel, at - basis(kCentres + j));
    }
    T* y = reinterpret_cast<T*>(args.y) + input * points * args.rows + rows.begin + threadIdx.x;
    for (int curve = 0; curve < points; ++curve) {
      T sum = basis(kLevel, curve) + basis(kSlope, curve) * offset;
      for (int j = 0; j < points; ++j) sum += basis(kCentres + points + j, curve) * values[j];
      y[curve * args.rows] = sum;
    }
  }
}

template <class T>
struct FeaturesBackwardJob {
  EvaluateArgs args;
  int lanes;  // Each term has so many threads.
  Split row_split;
  PartialSums<T> grad_curves;  // [row splits, inputs, fields, n]
};

// Gathers the gradients that pass through one term of one input's features.
template <class Count>
class TermGradient {
 public:
  using T = typename Count::T;
  static constexpr int kRows = kBatch<T>;

  // Terms n and n + 1 are the level's and the slope's.
  KSTGP_INLINE TermGradient(const Basis<Count>& basis, int term)
      : basis_(basis),
        term_(term),
        is_point_(term < basis.points()),
        field_(is_point_                ? kCentres + basis.points() + term
               : term == basis.points() ? kLevel
                                        : kSlope),
        kernel_(basis.kernel()),
        centre_(basis(kCentres + (is_point_ ? term : 0))),
        inverse_square_(T(1) / (basis(kLengthscale) * basis(kLengthscale))) {
    for (int curve = 0; curve < basis.points(); ++curve) by_coefficient_[curve] = 0;
  }

  // `g` points at the first curve's incoming gradient of the first row.
  KSTGP_INLINE void add(const EvaluateArgs& args, const T (&x)[kRows], const T* g, int stride,
                        int count, T (&grad_x)[kRows]) {
    T log[kRows] = {}, value[kRows], pull[kRows], by_value[kRows] = {};
    if (args.cauchy) {
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
        value[k] = cauchy_value(kernel_, x[k] - centre_);
        pull[k] = (x[k] - centre_) * value[k];
      }
    } else {
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
        log[k] = kernel_.log_base(x[k] - centre_);
        value[k] = kernel_.from_log(log[k]);
        pull[k] = kernel_.pull(x[k] - centre_);
      }
    }
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
      if (!is_point_) value[k] = field_ == kLevel ? T(1) : x[k] - centre_;
    }
    KSTGP_GPU_UNROLL for (int curve = 0; curve < basis_.points(); ++curve, g += args.rows) {
      const T coefficient = basis_(field_, curve);
      T sum = 0;
      KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
        const T incoming = k < count ? g[k * stride] : T(0);
        by_value[k] += coefficient * incoming;
        sum += incoming * value[k];
      }
      by_coefficient_[curve] += sum;
    }
    T by_centre = 0, by_lengthscale = 0, by_alpha = 0;
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) {
      const T d = x[k] - centre_, scaled = by_value[k] * value[k];
      const T push = scaled * pull[k] * inverse_square_;
      grad_x[k] = is_point_ ? -push : field_ == kSlope ? by_value[k] : T(0);
      by_centre -= grad_x[k];
      if (args.kernel_grads) {
        by_lengthscale += push * d;
        if (!args.cauchy) by_alpha -= scaled * kernel_.gap(d, pull[k], log[k]);
      }
    }
    by_centre_ += by_centre;
    by_lengthscale_ += by_lengthscale;
    by_alpha_ += by_alpha;
  }

  // Every thread of the block calls this. Point j's part of the kernel's gradient goes to curve
  // j, and so does its centre's; the line's origin goes to the first centre.
  KSTGP_INLINE void finish(double (&sums)[kThreads], int lanes, bool leads, const Region<T>& target,
                           Index offset) const {
    const int points = basis_.points();
    const auto publish = [&](double own) {
      __syncthreads();
      sums[threadIdx.x] = own;
      __syncthreads();
    };
    const auto total = [&](int term) {
      double sum = 0;
      KSTGP_GPU_ROLLED for (int lane = 0; lane < lanes; ++lane) sum += sums[term * lanes + lane];
      return sum;
    };
    const auto write = [&](int field, int curve, double sum) {
      target.write(offset + field * points + curve, sum);
    };
    KSTGP_GPU_UNROLL for (int curve = 0; curve < points; ++curve) {
      publish(by_coefficient_[curve]);
      if (leads) write(field_, curve, total(term_));
    }
    const bool writes = leads && is_point_;
    publish(by_lengthscale_);
    if (writes) write(kLengthscale, term_, total(term_) / basis_(kLengthscale));
    publish(by_alpha_);
    if (writes) write(kAlpha, term_, total(term_));
    publish(by_centre_);
    if (!writes) return;
    const double by_centre = total(term_) + (term_ == 0 ? total(points + 1) : 0);
    KSTGP_GPU_ROLLED for (int curve = 0; curve < points; ++curve) {
      write(kCentres + term_, curve, curve == term_ ? by_centre : 0);
    }
  }

 private:
  const Basis<Count> basis_;
  const int term_;
  const bool is_point_;
  const int field_;  // This field holds the term's coefficients.
  const Kernel<T> kernel_;
  const T centre_, inverse_square_;
  double by_centre_ = 0, by_lengthscale_ = 0, by_alpha_ = 0;
  double by_coefficient_[Count::kCapacity];
};

template <class T>
struct BackwardMemory {
  double sums[kThreads];
  T grad_x[2][kBatch<T>][kThreads];  // Batches alternate, so each needs only one barrier.
};

// Computes the gradients of features_forward_kernel, where args.y holds the incoming gradient g:
//   grad_x[r, i] = sum over j of g[i, j, r] basis[i, j]'(x[r, i])
//   grad_curves[i, f, j] = sum over r of g[i, j, r] d basis[i, j](x[r, i]) / d field f
// Each block handles one input and one range of rows, and each thread one term for some of those
// rows. Blocks that read the same sectors of x are neighbours in the grid.
template <class Count>
KSTGP_KERNEL(3)
features_backward_kernel(FeaturesBackwardJob<typename Count::T> job) {
  using T = typename Count::T;
  constexpr int kRows = kBatch<T>;
  auto& shared = hardware::shared<BackwardMemory<T>>();
  const EvaluateArgs& args = job.args;
  const int points = Count::points(args.points), lanes = job.lanes;
  IndexDecoder block{blockIdx.x};
  const Index input = block.take(args.inputs);
  const Range rows = Range{0, args.rows}.part(block.rest, job.row_split.length);
  const int lane = threadIdx.x % lanes, term = threadIdx.x / lanes;
  const bool live = term < points + 2;

  TermGradient<Count> gradient(Basis<Count>(args, input), term);
  const StoredArray<T> all_x{args.x, Storage::kCompute};
  const T* g = reinterpret_cast<const T*>(args.y) + input * points * args.rows;
  int side = 0;
  for (Index first = rows.begin; first < rows.end; first += lanes * kRows, side ^= 1) {
    const int size = batch_count(rows.end - first, lanes * kRows);
    const int count = live ? (size - lane + lanes - 1) / lanes : 0;
    T x[kRows], own[kRows] = {};
    if (count) {
      all_x.load(StridedOffsets{(first + lane) * args.inputs + input, lanes * args.inputs}, count,
                 x);
      gradient.add(args, x, g + first + lane, lanes, count, own);
    }
    if (!args.grad_x) continue;
    KSTGP_GPU_UNROLL for (int k = 0; k < kRows; ++k) shared.grad_x[side][k][threadIdx.x] = own[k];
    __syncthreads();
    KSTGP_GPU_ROLLED for (int row = threadIdx.x; row < size; row += kThreads) {
      const T* terms = shared.grad_x[side][row / lanes] + row % lanes;
      T sum = 0;
      for (int other = 0; other < points + 2; ++other) sum += terms[other * lanes];
      reinterpret_cast<T*>(args.grad_x)[(first + row) * args.inputs + input] = sum;
    }
  }
  if (!job.grad_curves.wanted()) return;
  const Region<T> target = job.grad_curves[block.rest];
  gradient.finish(shared.sums, lanes, live && lane == 0, target, input * target.pitch);
}

template <class Count>
void run_backward(const EvaluateArgs& args, const Context& context) {
  using T = typename Count::T;
  const int lanes = kThreads / (args.points + 2);
  const Region<T> grad_curves = curves_region<T>(args, {0, args.inputs});
  const Split rows =
      split_axis(args.rows, lanes * kBatch<T> * kFewestBatches, args.inputs,
                 partials_within<T>(context.workspace_limit, grad_curves.size()), context);
  const FeaturesBackwardJob<T> job{args, lanes, rows, {grad_curves, rows.count, context}};
  launch(features_backward_kernel<Count>, "features_backward", args.inputs * rows.count, job,
         context);
  job.grad_curves.sum(context);
}

}  // namespace

void features(const EvaluateArgs& args, bool backward, const Context& context) {
  if (args.inputs == 0) return;
  for_point_count(args.dtype, args.points, [&](auto count) {
    using Count = decltype(count);
    if (backward) return run_backward<Count>(args, context);
    const Index blocks = ceil_div(args.inputs, kTileInputs) * ceil_div(args.rows, kThreads);
    launch(features_forward_kernel<Count>, "features_forward", blocks, args, context);
  });
}

}  // namespace kstgp::gpu
