// The first and the last launch of a tied layer's step. Each does two jobs that do not depend on
// each other: its first blocks solve the basis, and the others go between control_y and the
// weights. A solve inside the features' kernel would save no launch, and every block of rows would
// repeat it.
#include "features.h"
#include "point_counts.cuh"
#include "storage.cuh"

namespace kstgp::gpu {
namespace {

constexpr int kMostCurves = 8, kSolvedInputs = kThreads / kMostCurves;

struct EndJob {
  FeatureShape shape;
  EndArgs args;
  Index solvers;  // So many blocks solve.

  // Returns the control point at which a curve is 1.
  KSTGP_INLINE int point_of(int curve) const {
    return curve + (curve >= shape.points / 2) * (shape.points - shape.curves);
  }
};

// Each thread solves one cardinal curve. With Backward it adds up that curve's partial sums, and
// the block then adds up its curves' gradients for their points.
template <class Count, bool Backward>
KSTGP_INLINE void solve_basis(const EndJob& job, float (&shared)[kMostCurves][kThreads]) {
  constexpr int kPoints = Count::kCapacity, kFields = field_count(kPoints);
  const FeatureShape& shape = job.shape;
  const EndArgs& args = job.args;
  const int curve = threadIdx.x / kSolvedInputs;
  const Index input = Index(blockIdx.x) * kSolvedInputs + threadIdx.x % kSolvedInputs;
  const auto read = [](Address array, Index k) { return reinterpret_cast<const float*>(array)[k]; };
  if (input < shape.inputs && curve < shape.curves) {
    Neuron<float, kPoints, true> neuron{};
    for (int j = 0; j < kPoints; ++j) {
      neuron.curve.centre[j] = read(args.control_x, input * kPoints + j);
      neuron.value[j] = j == job.point_of(curve);
    }
    neuron.curve.lengthscale = read(args.lengthscale, input);
    neuron.curve.alpha = shape.cauchy ? 1 : read(args.alpha, input);
    neuron.noise = read(args.noise, input);
    float* fields = reinterpret_cast<float*>(args.basis) + curve * kFields * shape.inputs + input;
    const auto each_field = [](auto& own, auto visit) {
      visit(kLevel, own.level), visit(kSlope, own.slope);
      visit(kLengthscale, own.lengthscale), visit(kAlpha, own.alpha);
      KSTGP_GPU_UNROLL for (int j = 0; j < kPoints; ++j) {
        visit(kCentres + j, own.centre[j]), visit(kCentres + kPoints + j, own.weight[j]);
      }
    };
    double sums[kFields] = {};
    KSTGP_GPU_ROLLED for (int partial = 0; Backward && partial < args.partial_count; ++partial) {
      KSTGP_GPU_UNROLL for (int k = 0; k < kFields; ++k) sums[k] += fields[k * shape.inputs];
      fields += shape.curves * kFields * shape.inputs;
    }
    CurveFields<float, kPoints> grad;
    each_field(grad, [&](int k, float& value) { value = sums[k]; });
    neuron.solve(shape.linear_mean, shape.gain, false);
    if constexpr (Backward) {
      neuron.backward(grad, shape.linear_mean, shape.gain, false);
      for (int j = 0; j < kPoints; ++j) shared[j][threadIdx.x] = grad.centre[j];
    } else {
      each_field(neuron.curve, [&](int k, float value) { fields[k * shape.inputs] = value; });
    }
  }
  if constexpr (Backward) {
    __syncthreads();
    const int point = curve;
    if (input >= shape.inputs || point >= kPoints) return;
    float sum = 0;
    for (int other = 0; other < shape.curves; ++other) {
      sum += shared[point][other * kSolvedInputs + threadIdx.x % kSolvedInputs];
    }
    reinterpret_cast<float*>(args.grad_control_x)[input * kPoints + point] = sum;
  }
}

// A block takes a few outputs, and runs along all of their inputs.
template <class Count, bool Backward, class T = typename Count::T>
KSTGP_INLINE void move_weights(const EndJob& job, T (&levels)[kThreads]) {
  // Up to so many of an input's coefficients are read before any is written.
  constexpr int kRun = Count::kFixed ? Count::kCapacity : 4;
  const FeatureShape& shape = job.shape;
  const EndArgs& args = job.args;
  const int columns = shape.weight_columns, column = threadIdx.x % columns;
  const Index output = (blockIdx.x - job.solvers) * (kThreads / columns) + threadIdx.x / columns;
  const Index start = output * shape.width, constant = start + shape.curves * shape.inputs;
  const bool exists = output < shape.outputs, leaves_out = shape.curves < shape.points;
  const StoredArray<T> weights{args.weights, args.weight_storage};
  T* const bias = args.bias ? reinterpret_cast<T*>(args.bias) + output : nullptr;
  T level = Backward && exists ? weights.load(constant) : T(0);
  if (Backward && exists && bias && column == 0) *bias = level;
  KSTGP_GPU_ROLLED for (Index i = column; exists && args.control_y && i < shape.inputs;
                        i += columns) {
    T* own = reinterpret_cast<T*>(args.control_y) + (output * shape.inputs + i) * shape.points;
    const T total = args.totals ? reinterpret_cast<const T*>(args.totals)[i] : T(shape.gain);
    T middle = Backward ? level * total : leaves_out ? own[shape.points / 2] : T(0);
    KSTGP_GPU_ROLLED for (int first = 0; first < shape.curves; first += kRun) {
      const StridedOffsets offsets{start + first * shape.inputs + i, shape.inputs};
      const int count = batch_count(shape.curves - first, kRun);
      T values[kRun] = {};
      if constexpr (Backward) weights.load(offsets, count, values);
      KSTGP_GPU_UNROLL for (int k = 0; k < kRun; ++k) {
        if (k >= count) continue;
        if constexpr (Backward) {
          own[job.point_of(first + k)] = values[k], middle -= values[k];
        } else {
          values[k] = own[job.point_of(first + k)] - middle;
        }
      }
      if constexpr (!Backward) weights.store(offsets, count, values);
    }
    if (Backward && leaves_out) own[shape.points / 2] = middle;
    if (!Backward) level += middle * total;
  }
  if constexpr (!Backward) {
    levels[threadIdx.x] = level;
    for (int half = columns / 2; half > 0; half /= 2) {
      __syncthreads();
      if (column < half) levels[threadIdx.x] += levels[threadIdx.x + half];
    }
    level = levels[threadIdx.x];
    for (Index k = constant + column; exists && k < start + shape.width; k += columns) {
      weights.store(k, k > constant ? T(0) : bias ? level + *bias : level);
    }
  }
}

template <class T>
union EndMemory {
  float grads[kMostCurves][kThreads];
  T levels[kThreads];
};

template <class Count, bool Backward>
KSTGP_KERNEL(2)
feature_ends_kernel(EndJob job) {
  auto& shared = hardware::shared<EndMemory<typename Count::T>>();
  if (blockIdx.x >= job.solvers) return move_weights<Count, Backward>(job, shared.levels);
  if constexpr (Count::kFixed) solve_basis<Count, Backward>(job, shared.grads);
}

}  // namespace

bool fuses_solve(const FeatureShape& shape) {
  bool fuses = false;
  for_point_count(shape.dtype, shape.points, [&](auto count) { fuses = count.kFixed; });
  return fuses;
}

void feature_ends(const FeatureShape& shape, const EndArgs& args, bool backward,
                  const Context& context) {
  const Index solvers = args.basis ? ceil_div(shape.inputs, kSolvedInputs) : 0;
  const Index movers = args.weights ? ceil_div(shape.outputs, kThreads / shape.weight_columns) : 0;
  for_point_count(shape.dtype, shape.points, [&](auto count) {
    using Count = decltype(count);
    launch(backward ? feature_ends_kernel<Count, true> : feature_ends_kernel<Count, false>,
           backward ? "finish" : "prepare", solvers + movers, EndJob{shape, args, solvers},
           context);
  });
}

}  // namespace kstgp::gpu
