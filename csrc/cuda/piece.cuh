// A curve is a sum over its points, so a long one is cut into pieces of P points that each fit in
// a thread's registers. Only the first piece has the line; the last is padded with zero weights.
#pragma once

#include "partial_sums.cuh"

namespace kstgp::gpu {

// A thread takes so many rows at once.
template <class T>
constexpr int kBatch = std::is_same_v<T, float> ? 8 : 2;

// A kernel is compiled for one form of the covariance function. The Cauchy form knows that alpha is
// 1. In the derivative form, the derivative of order args.order stands in for each curve.
enum class Form { kFitted, kCauchy, kDerivative };

template <class T, int P>
struct Piece {
  T level, slope, lengthscale;
  Kernel<T> kernel;
  T centre[P], weight[P];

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
    return piece;
  }
};

template <class Real, int Size, Form Kind>
struct PieceType {
  using T = Real;
  static constexpr int kPoints = Size;
  static constexpr Form kForm = Kind;
};

// Calls visit(PieceType) with the size that pads the least. The rarer forms have fewer sizes, which
// keeps the build short, and in float64 the fitted form serves the Cauchy kernel.
template <class Args, class Visit>
void for_piece_type(const Args& args, Visit visit) {
  if (args.dtype == Dtype::kFloat64) {
    if (args.order > 0) return visit(PieceType<double, 2, Form::kDerivative>());
    return visit(PieceType<double, 2, Form::kFitted>());
  }
  if (args.order > 0) return visit(PieceType<float, 6, Form::kDerivative>());
  const auto padded = [&](int size) { return ceil_div(args.points, size) * size; };
  if (args.cauchy) {
    if (padded(6) < padded(8)) return visit(PieceType<float, 6, Form::kCauchy>());
    return visit(PieceType<float, 8, Form::kCauchy>());
  }
  if (padded(4) < smaller(padded(6), padded(8))) return visit(PieceType<float, 4, Form::kFitted>());
  if (padded(6) < padded(8)) return visit(PieceType<float, 6, Form::kFitted>());
  visit(PieceType<float, 8, Form::kFitted>());
}

// Returns k(d) for a kernel whose alpha is 1.
template <class T>
KSTGP_INLINE T cauchy_value(const Kernel<T>& kernel, T d) {
  return quotient(T(1), d * kernel.scale * d + T(1));
}

// Returns the kernel's derivatives of orders `order - 1` and `order`.
template <class T>
KSTGP_INLINE KernelDerivatives<T> derivatives_at(const Kernel<T>& kernel, T d, int order) {
  const T k = kernel.from_log(kernel.unlimited_log_base(d));
  const T inverse = cauchy_value(kernel, d);
  return kernel_derivatives(kernel.scale, -kernel.minus_alpha, d, k, inverse, order);
}

}  // namespace kstgp::gpu
