// These kernels compute the features of rows, and their gradients:
//   feature[r, f, i] = level[f, i] + slope[f, i] (x[r, i] - centre[0, i])
//                      + sum over j of weight[f, j, i] k(x[r, i] - centre[j, i])
// A thread holds a block of one input's basis in registers, and runs down its rows a few at a time.
// Neighbouring threads take neighbouring inputs.
#include "features.h"
#include "piece.cuh"

namespace kstgp::gpu {
namespace {

struct FeatureJob {
  FeatureShape shape;
  FeatureArgs args;
};

// A thread's input, and the rows that it takes: every `lanes`-th of its block's, Depth at a time.
template <int Depth>
struct Place {
  const FeatureShape& shape;
  int lanes;
  Index row_block, first_input, input, input_offset;
  Range rows;

  KSTGP_INLINE explicit Place(const FeatureJob& job)
      : shape(job.shape), lanes(kThreads / shape.columns) {
    IndexDecoder block{blockIdx.x};
    first_input = Index(block.take(ceil_div(shape.inputs, shape.columns))) * shape.columns;
    input = input_offset = first_input + threadIdx.x % shape.columns;
    row_block = block.rest;
    rows = Range{0, job.args.rows}.part(row_block, job.args.block_rows);
    if (const PatchSteps& steps = shape.patches; steps.positions) {
      const unsigned tap = input % steps.taps, across = steps.taps_across;
      input_offset = input / steps.taps * steps.by_channel + tap / across * steps.by_tap_down +
                     tap % across * steps.by_tap_across;
    }
  }

  KSTGP_INLINE Index first_row() const {
    return input < shape.inputs ? rows.begin + threadIdx.x / shape.columns : rows.end;
  }

  // Calls visit(k, row) for the rows that exist.
  template <class Visit>
  KSTGP_INLINE void each_row(Index first, Visit visit) const {
    KSTGP_GPU_UNROLL for (int k = 0; k < Depth; ++k) {
      if (first + k * lanes < rows.end) visit(k, first + k * lanes);
    }
  }

  // These are walks for StoredArray. A chunk of patches has fewer than 2^31 rows.
  KSTGP_INLINE auto in_x(Index first) const {
    return [=](auto visit) {
      const PatchSteps& steps = shape.patches;
      if (!steps.positions) return in_rows(first)(visit);
      const unsigned positions = steps.positions, across = steps.positions_across;
      each_row(first, [&](int k, unsigned row) {
        const unsigned position = row % positions;
        visit(k, row / positions * steps.by_image + position / across * steps.by_down +
                     position % across * steps.by_across + input_offset);
      });
    };
  }

  KSTGP_INLINE auto in_rows(Index first) const {
    return [=](auto visit) {
      each_row(first, [&](int k, Index row) { visit(k, row * shape.inputs + input); });
    };
  }

  template <int P>
  KSTGP_INLINE auto in_matrix(Index first, int first_curve) const {
    return [=](auto visit) {
      each_row(first, [&](int k, Index row) {
        Index offset = row * shape.width + first_curve * shape.inputs + input;
        KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f, offset += shape.inputs) {
          if (first_curve + f < shape.curves) visit(k * P + f, offset);
        }
      });
    };
  }

  // Writes the constant feature and the zeros after it, which are at most 16 columns.
  template <class T>
  KSTGP_INLINE void store_padding(const StoredArray<T>& matrix) const {
    const Index used = shape.curves * shape.inputs, column = used + threadIdx.x % 16;
    if (first_input > 0 || column >= shape.width) return;
    KSTGP_GPU_ROLLED for (Index row = rows.begin + threadIdx.x / 16; row < rows.end;
                          row += kThreads / 16) {
      matrix.store(row * shape.width + column, T(column == used && shape.order == 0));
    }
  }
};

// Up to P curves over P points. A curve's fields are its level, its slope and its weights, and the
// line belongs to the first points. Spare curves repeat the last, and spare points have no weight.
template <class Type>
struct Block {
  using T = typename Type::T;
  static constexpr int P = Type::kPoints, kTerms = P + 2;
  // More rows at once keep more loads in flight, for as long as the registers last.
  static constexpr int kDepth = (P <= 6 ? 2 : 1) * (Type::kForm == Form::kCauchy ? 2 : 1);
  T origin, lengthscale;
  Kernel<T> kernel;
  T centre[P], field[P][kTerms];

  KSTGP_INLINE Block(const FeatureJob& job, Index input, int first_curve, int first_point) {
    const FeatureShape& shape = job.shape;
    const T* fields = reinterpret_cast<const T*>(job.args.basis) + smaller(input, shape.inputs - 1);
    const auto load = [&](int curve, int index) {
      return fields[(curve * field_count(shape.points) + index) * shape.inputs];
    };
    const auto point = [&](int j) { return int(smaller(first_point + j, shape.points - 1)); };
    origin = load(0, kCentres), lengthscale = load(0, kLengthscale);
    kernel = Kernel<T>::from(lengthscale, load(0, kAlpha));
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) centre[j] = load(0, kCentres + point(j));
    KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) {
      const int curve = smaller(first_curve + f, shape.curves - 1);
      field[f][0] = first_point ? T(0) : load(curve, kLevel);
      field[f][1] = first_point ? T(0) : load(curve, kSlope);
      KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
        const T weight = load(curve, kCentres + shape.points + point(j));
        field[f][2 + j] = first_point + j < shape.points ? weight : T(0);
      }
    }
  }

  KSTGP_INLINE void line_terms(T x, int order, T (&terms)[kTerms]) const {
    constexpr bool kIsDerivative = Type::kForm == Form::kDerivative;
    terms[0] = kIsDerivative ? T(0) : T(1);
    terms[1] = kIsDerivative ? T(order == 1) : x - origin;
  }

  KSTGP_INLINE T value(T d, int order) const {
    if constexpr (Type::kForm == Form::kDerivative) return derivatives_at(kernel, d, order).upper;
    if constexpr (Type::kForm == Form::kCauchy) return cauchy_value(kernel, d);
    return precise_value(kernel, d);
  }

  KSTGP_INLINE T mixed(int f, const T (&terms)[kTerms]) const {
    T sum = field[f][0] * terms[0];
    KSTGP_GPU_UNROLL for (int t = 1; t < kTerms; ++t) sum += field[f][t] * terms[t];
    return sum;
  }

  KSTGP_INLINE void add_values(const T (&x)[kDepth], int order, T (&values)[kDepth * P]) const {
    KSTGP_GPU_UNROLL for (int k = 0; k < kDepth; ++k) {
      T terms[kTerms];
      line_terms(x[k], order, terms);
      KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) terms[2 + j] = value(x[k] - centre[j], order);
      KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) values[k * P + f] += mixed(f, terms);
    }
  }
};

// Only derivatives have factors.
template <class Type, class Walk, class T, int Depth>
KSTGP_INLINE void load_factors(const FeatureArgs& args, Walk walk, T (&factors)[Depth]) {
  KSTGP_GPU_UNROLL for (T& factor : factors) factor = 1;
  if (Type::kForm == Form::kDerivative && args.factors) {
    walk([&](int k, Index offset) { factors[k] = reinterpret_cast<T*>(args.factors)[offset]; });
  }
}

// Each block fills the matrix for one block of rows and a few inputs. OnePass promises that one
// Block holds the whole basis.
template <class Type, bool OnePass>
KSTGP_KERNEL(OnePass&& Type::kPoints <= 6 ? 3 : 2)
features_forward_kernel(FeatureJob job) {
  using T = typename Type::T;
  constexpr int P = Type::kPoints, kDepth = Block<Type>::kDepth;
  const FeatureShape& shape = job.shape;
  const Place<kDepth> place(job);
  const StoredArray<T> all_x{job.args.x, shape.x_storage};
  const StoredArray<T> matrix{job.args.matrix, shape.matrix_storage};
  KSTGP_GPU_ROLLED for (int curve = 0; curve < (OnePass ? 1 : shape.curves); curve += P) {
    const Block<Type> block(job, place.input, curve, 0);
    KSTGP_GPU_ROLLED for (Index first = place.first_row(); first < place.rows.end;
                          first += kDepth * place.lanes) {
      T bits[kDepth], x[kDepth], factors[kDepth], values[kDepth * P] = {};
      all_x.fetch(place.in_x(first), bits);
      load_factors<Type>(job.args, place.in_rows(first), factors);
      all_x.widen_fetched(bits, x);
      if constexpr (OnePass) block.add_values(x, shape.order, values);
      KSTGP_GPU_ROLLED for (int point = 0; !OnePass && point < shape.points; point += P) {
        Block<Type>(job, place.input, curve, point).add_values(x, shape.order, values);
      }
      KSTGP_GPU_UNROLL for (int k = 0; k < kDepth * P; ++k) values[k] *= factors[k / P];
      matrix.scatter(place.template in_matrix<P>(first, curve), values);
    }
  }
  place.store_padding(matrix);
}

// A thread's sums over its rows, for one Block.
template <class Type>
struct BlockSums {
  using T = typename Type::T;
  static constexpr int P = Type::kPoints, kTerms = P + 2, kFields = kCentres + 2 * P;
  T by_lengthscale, by_alpha;
  T by_field[P][kTerms] = {}, by_centre[P] = {};

  // Returns the block's part of x's gradient, and puts the features in place of their gradients.
  KSTGP_INLINE T add_row(const FeatureJob& job, const Block<Type>& block, T x, T factor, T* g) {
    const Kernel<T>& kernel = block.kernel;
    T terms[kTerms], pulled = 0;
    block.line_terms(x, job.shape.order, terms);
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      const T d = x - block.centre[j];
      T weight = 0, k, k_pull;
      KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) weight += block.field[f][2 + j] * g[f];
      if constexpr (Type::kForm == Form::kDerivative) {
        const auto pair = derivatives_at(kernel, d, job.shape.order + 1);
        k = pair.lower, k_pull = -block.lengthscale * block.lengthscale * pair.upper;
      } else if constexpr (Type::kForm == Form::kCauchy) {
        k = cauchy_value(kernel, d), k_pull = k * (d * k);
      } else {
        const T log = kernel.log_base(d), pull = kernel.pull(d);
        k = kernel.from_log(log), k_pull = k * pull;
        if (job.args.kernel_grads) by_alpha -= weight * k * kernel.gap(d, pull, log);
      }
      const T push = weight * k_pull;
      terms[2 + j] = k, pulled += push, by_centre[j] += push * factor;
      if constexpr (Type::kForm != Form::kDerivative) by_lengthscale += push * d;
    }
    T grad_x = -pulled * inverse_square(block);
    KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) {
      if constexpr (Type::kForm != Form::kDerivative) grad_x += block.field[f][1] * g[f];
      KSTGP_GPU_UNROLL for (int t = 0; t < kTerms; ++t) by_field[f][t] += g[f] * factor * terms[t];
      g[f] = block.mixed(f, terms) * factor;
    }
    return grad_x;
  }

  // Every thread of the block calls this. The first curve takes the shared fields' gradients.
  template <int Depth>
  KSTGP_INLINE void store(const FeatureJob& job, const Place<Depth>& place,
                          const Block<Type>& block, int first_curve, int first_point,
                          T (&shared)[kFields][kThreads]) const {
    T by_origin = 0;  // The first centre is also the line's origin.
    KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) by_origin -= block.field[f][1] * by_field[f][0];
    KSTGP_GPU_UNROLL for (int f = 0; f < P; ++f) {
      if (first_curve + f >= job.shape.curves) return;
      const auto publish = [&](int field, T value) { shared[field][threadIdx.x] = value; };
      const T scale = inverse_square(block);
      const bool has_kernel = f == 0 && job.args.kernel_grads;
      __syncthreads();
      publish(kLevel, by_field[f][0]), publish(kSlope, by_field[f][1]);
      publish(kLengthscale, has_kernel ? quotient(by_lengthscale * scale, block.lengthscale) : 0);
      publish(kAlpha, has_kernel ? by_alpha : 0);
      KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
        publish(kCentres + j, f ? T(0) : by_centre[j] * scale + (j ? T(0) : by_origin));
        publish(kCentres + P + j, by_field[f][2 + j]);
      }
      __syncthreads();
      store_curve(job, place, first_curve + f, first_point, shared);
    }
  }

 private:
  static KSTGP_INLINE T inverse_square(const Block<Type>& block) {
    return T(-2) * block.kernel.minus_alpha * block.kernel.scale;
  }

  template <int Depth>
  static KSTGP_INLINE void store_curve(const FeatureJob& job, const Place<Depth>& place, int curve,
                                       int first_point, const T (&shared)[kFields][kThreads]) {
    const FeatureShape& shape = job.shape;
    const int column = threadIdx.x % shape.columns;
    if (place.input >= shape.inputs) return;
    T* target = reinterpret_cast<T*>(job.args.partials) + place.input +
                (place.row_block * shape.curves + curve) * field_count(shape.points) * shape.inputs;
    KSTGP_GPU_ROLLED for (int own = threadIdx.x / shape.columns; own < kFields;
                          own += place.lanes) {
      const int point = first_point + (own - kCentres) % P;
      if (own < kCentres ? own < kLengthscale && first_point > 0 : point >= shape.points) continue;
      const int field =
          own < kCentres ? own : kCentres + (own - kCentres) / P * shape.points + point;
      double sum = 0;
      KSTGP_GPU_ROLLED for (int k = column; k < kThreads; k += shape.columns) sum += shared[own][k];
      target[field * shape.inputs] = T(sum);
    }
  }
};

// Computes, with g the features' gradient in the matrix,
//   grad_x[r, i] = sum over f of g[r, f, i] basis[f, i]'(x[r, i])
//   partials[f, field, i] = sum over r of g[r, f, i] d basis[f, i](x[r, i]) / d field
// Each block handles one block of rows and a few inputs, once for each Block of the basis.
template <class Type>
KSTGP_KERNEL(2)
features_backward_kernel(FeatureJob job) {
  using T = typename Type::T;
  constexpr int P = Type::kPoints, kDepth = P <= 6 ? Block<Type>::kDepth : 1;
  auto& shared = hardware::shared<T[BlockSums<Type>::kFields][kThreads]>();
  const FeatureShape& shape = job.shape;
  const FeatureArgs& args = job.args;
  const Place<kDepth> place(job);
  const StoredArray<T> all_x{args.x, shape.x_storage}, matrix{args.matrix, shape.matrix_storage};
  KSTGP_GPU_ROLLED for (int curve = 0; curve < shape.curves; curve += P) {
    T by_lengthscale = 0, by_alpha = 0;
    KSTGP_GPU_ROLLED for (int point = 0; point < shape.points; point += P) {
      const Block<Type> block(job, place.input, curve, point);
      BlockSums<Type> sums{by_lengthscale, by_alpha};
      KSTGP_GPU_ROLLED for (Index first = place.first_row(); first < place.rows.end;
                            first += kDepth * place.lanes) {
        T x[kDepth], factors[kDepth], g[kDepth * P], grad_x[kDepth];
        all_x.fetch(place.in_x(first), x);
        matrix.fetch(place.template in_matrix<P>(first, curve), g);
        load_factors<Type>(args, place.in_rows(first), factors);
        all_x.widen_fetched(x, x);
        matrix.widen_fetched(g, g);
        KSTGP_GPU_UNROLL for (int k = 0; k < kDepth; ++k) {
          grad_x[k] = sums.add_row(job, block, x[k], factors[k], g + k * P);
        }
        if (args.remakes) matrix.scatter(place.template in_matrix<P>(first, curve), g);
        if (!args.grad_x) continue;
        if (curve + point > 0) {
          const T* earlier = reinterpret_cast<const T*>(args.grad_x);
          place.in_rows(first)([&](int k, Index offset) { grad_x[k] += earlier[offset]; });
        }
        StoredArray<T>{args.grad_x, args.grad_x_storage}.scatter(place.in_rows(first), grad_x);
      }
      by_lengthscale = sums.by_lengthscale, by_alpha = sums.by_alpha;
      if (args.partials) sums.store(job, place, block, curve, point, shared);
    }
  }
  if (args.remakes) place.store_padding(matrix);
}

}  // namespace

bool is_one_pass(const FeatureShape& shape) {
  int most = 0;
  for_piece_type(shape, [&](auto type) { most = decltype(type)::kPoints; });
  return shape.points <= most && shape.curves <= most;
}

void features(const FeatureShape& shape, const FeatureArgs& args, bool backward,
              const Context& context) {
  const Index blocks = ceil_div(shape.inputs, shape.columns) * ceil_div(args.rows, args.block_rows);
  const bool one_pass = is_one_pass(shape);
  FeatureShape held = shape;  // Several passes take blocks of six, since larger ones would spill.
  if (!one_pass) held.points = 6;
  for_piece_type(held, [&](auto type) {
    using Type = decltype(type);
    auto kernel = backward ? features_backward_kernel<Type> : features_forward_kernel<Type, true>;
    if constexpr (Type::kPoints == 6 || std::is_same_v<typename Type::T, double>) {
      if (!backward && !one_pass) kernel = features_forward_kernel<Type, false>;
    }
    launch(kernel, backward ? "features_backward" : "features_forward", blocks,
           FeatureJob{shape, args}, context);
  });
}

}  // namespace kstgp::gpu
