// A piece in the shape that a forward pass evaluates, for each form of the covariance function.
#pragma once

#include "piece.cuh"

namespace kstgp::gpu {

// This is the fitted form.
template <class T, int P, Form F>
struct PieceValues : Piece<T, P> {
  using Base = Piece<T, P>;
  using Base::centre, Base::kernel, Base::lengthscale, Base::level, Base::slope, Base::weight;
  bool weights_cancel;  // If this is set, the piece is evaluated in software.

  static KSTGP_INLINE PieceValues load(const EvaluateArgs& args, Index input, Index output,
                                       int index) {
    PieceValues piece{Base::load(args, input, output, index), false};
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

// Two values of the Cauchy kernel a / (a + d^2) share one reciprocal, which is the scarcest
// instruction. Distances are in units of a power of two near the lengthscale. That rounds nothing,
// and with x held within kFarthest units no square overflows.
template <int P>
struct PieceValues<float, P, Form::kCauchy> {
  static_assert(P % 2 == 0);
  static constexpr float kFarthest = 4e18f;
  float level, slope, origin;
  float per_unit, limit, a;
  float centre[P], weight[P];  // in units, and times a

  static KSTGP_INLINE PieceValues load(const EvaluateArgs& args, Index input, Index output,
                                       int index) {
    const auto piece = Piece<float, P>::load(args, input, output, index);
    const int exponent = __float_as_int(piece.lengthscale) & 0x7F800000;
    PieceValues own;
    own.level = piece.level, own.slope = piece.slope, own.origin = piece.centre[0];
    own.per_unit = __int_as_float(0x7F000000 - exponent);
    own.limit = __int_as_float(exponent) * kFarthest;
    const float width = piece.lengthscale * own.per_unit;
    own.a = 2 * width * width;
    KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
      own.centre[j] = within(piece.centre[j] * own.per_unit, kFarthest / 2);
      own.weight[j] = piece.weight[j] * own.a;
    }
    return own;
  }

  template <int Size>
  KSTGP_INLINE void add_values(float (&x)[Size], float (&sums)[Size]) const {
    KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) {
      const float held = within(x[k], limit);  // This drops a NaN, but the line keeps it.
      float sum = level + slope * (x[k] - origin);
      KSTGP_GPU_UNROLL for (int j = 0; j < P; j += 2) {
        const float d = held * per_unit - centre[j], e = held * per_unit - centre[j + 1];
        const float first = a + d * d, second = a + e * e;
        const float shared = hardware::reciprocal(first * second);
        sum += weight[j] * (second * shared);
        sum += weight[j + 1] * (first * shared);
      }
      sums[k] += sum;
    }
  }

 private:
  static KSTGP_INLINE float within(float value, float most) {
    return fminf(fmaxf(value, -most), most);
  }
};

template <class T, int P>
struct PieceValues<T, P, Form::kDerivative> : Piece<T, P> {
  int order;

  static KSTGP_INLINE PieceValues load(const EvaluateArgs& args, Index input, Index output,
                                       int index) {
    return {Piece<T, P>::load(args, input, output, index), args.order};
  }

  template <int Size>
  KSTGP_INLINE void add_values(T (&x)[Size], T (&sums)[Size]) const {
    // An invalid kernel has a NaN level, which must show here too.
    const T line = (order == 1 ? this->slope : T(0)) + T(0) * this->level;
    KSTGP_GPU_UNROLL for (int k = 0; k < Size; ++k) {
      T sum = line;
      KSTGP_GPU_UNROLL for (int j = 0; j < P; ++j) {
        sum += this->weight[j] * derivatives_at(this->kernel, x[k] - this->centre[j], order).upper;
      }
      sums[k] += sum;
    }
  }
};

}  // namespace kstgp::gpu
