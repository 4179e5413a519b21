// One neuron per lane: from control points to a curve's line and weights, and back.
// docs/architecture.md derives the backward pass.
#pragma once

#include "kernel.h"

namespace kstgp::KSTGP_TARGET {

// GCC unrolls a long or nested loop only if it is told to, and has its bound in a variable.
#define KSTGP_EACH_POINT(i) KSTGP_UNROLL for (int i = 0, n = points(); i < n; ++i)

// Where a neuron's vectors and matrix lie. A target may give any type with operator[] instead.
template <class V, int Size>
using InPlace = V[Size];

// A curve's fields (args.h), or their gradients.
template <class V, int Capacity, template <class, int> class Array = InPlace>
struct CurveFields {
  V level, slope, lengthscale, alpha;
  Array<V, Capacity> centre, weight;
};

// Fixed says that there are exactly Capacity points, which lets every loop unroll. Policy is one of
// the kernels of kernel.h.
template <class V, int Capacity, bool Fixed, template <class, int> class Array = InPlace,
          template <class> class Policy = Kernel>
struct Neuron {
  using T = Scalar<V>;
  using Fields = CurveFields<V, Capacity, Array>;

  // The caller fills these, and the curve's centre, lengthscale and alpha.
  int runtime_points;
  Array<V, Capacity> value;
  V noise;
  Fields curve;

  // K above the diagonal; its factors L (below) and 1 / D (on it), with K + noise I = L D L^T.
  Array<V, Capacity * Capacity> matrix;

  KSTGP_INLINE int points() const { return Fixed ? Capacity : runtime_points; }

  // Fills the curve's level, slope and weights. `value` becomes the residual about the line. A
  // caller that knows that no gradient of the kernel will follow saves a little time by saying so.
  KSTGP_INLINE void solve(bool linear_mean, T gain, bool for_kernel_grads = true) {
    curve.level = curve.slope = V(T(0));
    if (linear_mean) subtract_line(for_kernel_grads);
    curve.level *= gain;
    curve.slope *= gain;
    KSTGP_EACH_POINT(i) value[i] *= gain;
    factor_covariance();
    KSTGP_EACH_POINT(i) curve.weight[i] = value[i];
    substitute(curve.weight);
    curve.level += poison();
  }

  // It needs the centres, the kernel's settings and the noise.
  KSTGP_INLINE void factor_covariance() {
    const auto kernel = Policy<V>::from(curve.lengthscale, curve.alpha);
    KSTGP_UNROLL KSTGP_GPU_UNROLL for (int i = 1, n = points(); i < n; ++i) {
      KSTGP_UNROLL KSTGP_GPU_UNROLL for (int j = 0; j < i; ++j) {
        at(j, i) = precise_value(kernel, curve.centre[i] - curve.centre[j]);
      }
    }
    factor_with_jitter();
  }

  // K's entry for j < i, once it is factored.
  KSTGP_INLINE V covariance(int i, int j) { return at(j, i); }

  // Multiplies the vector by the inverse of the factored matrix.
  KSTGP_INLINE void substitute(Array<V, Capacity>& vector) {
    KSTGP_UNROLL for (int i = 1, n = points(); i < n; ++i) {
      V sum = vector[i];
      KSTGP_UNROLL for (int j = 0; j < i; ++j) sum -= at(i, j) * vector[j];
      vector[i] = sum;
    }
    KSTGP_UNROLL for (int i = points() - 1; i >= 0; --i) {
      V sum = vector[i] * at(i, i);
      KSTGP_UNROLL for (int j = points() - 1; j > i; --j) sum -= at(j, i) * vector[j];
      vector[i] = sum;
    }
  }

  // 0 for a positive lengthscale and alpha and a noise of zero or more, all finite; otherwise NaN.
  KSTGP_INLINE V poison() const {
    const V zero(T(0)), nan(T(__builtin_nanf("")));
    const V finite = curve.lengthscale * zero + curve.alpha * zero + noise * zero;
    return select(zero < at_most(curve.lengthscale, curve.alpha), select(noise < zero, nan, finite),
                  nan);
  }

  // Call after solve(). `grad` comes in as the gradient of the curve. It leaves with that of
  // control_x in `centre`, of control_y in `weight`, and of lengthscale and alpha. Returns noise's.
  KSTGP_INLINE V backward(Fields& grad, bool linear_mean, T gain, bool kernel_grads) {
    substitute(grad.weight);
    const auto kernel = Policy<V>::from(curve.lengthscale, curve.alpha);
    const V inverse = T(1) / curve.lengthscale, inverse_square = inverse * inverse;
    V grad_noise(T(0));
    KSTGP_GPU_UNROLL KSTGP_EACH_POINT(i) {
      grad_noise -= grad.weight[i] * curve.weight[i];
      KSTGP_UNROLL KSTGP_GPU_UNROLL for (int j = 0; j < i; ++j) {
        const V d = curve.centre[i] - curve.centre[j];
        const V pull = kernel.pull(d, at(j, i));
        const V pair =
            (grad.weight[i] * curve.weight[j] + grad.weight[j] * curve.weight[i]) * at(j, i);
        const V push = pair * pull * inverse_square;
        grad.centre[i] += push;
        grad.centre[j] -= push;
        if (kernel_grads) {
          grad.lengthscale -= push * d * inverse;
          if constexpr (!Policy<V>::kIsCauchy) {
            grad.alpha += pair * kernel.gap(d, pull, kernel.log_base(d));
          }
        }
      }
    }
    if (linear_mean) line_backward(grad);
    KSTGP_EACH_POINT(i) grad.weight[i] *= gain;
    return grad_noise;
  }

 private:
  static constexpr int kLineOverResidual = 64;
  V mean_offset_, inverse_spread_;

  KSTGP_INLINE V& at(int row, int column) { return matrix[row * points() + column]; }

  // Measured from the first point, coinciding points have a spread of exactly zero.
  KSTGP_INLINE V offset(int i) const { return curve.centre[i] - curve.centre[0]; }

  struct Line {
    V mean, slope;
  };

  // Leaves the values' residuals about their least-squares line, and returns that line.
  KSTGP_INLINE Line remove_line(Array<V, Capacity>& values) const {
    V sum(T(0)), moment(T(0));
    KSTGP_EACH_POINT(i) sum += values[i];
    const V mean = sum / T(points());
    KSTGP_EACH_POINT(i) {
      values[i] -= mean;
      moment += (offset(i) - mean_offset_) * values[i];
    }
    const V slope = moment * inverse_spread_;
    KSTGP_EACH_POINT(i) values[i] -= slope * (offset(i) - mean_offset_);
    return {mean, slope};
  }

  KSTGP_INLINE void subtract_line(bool for_kernel_grads) {
    V offsets(T(0)), spread(T(0));
    KSTGP_EACH_POINT(i) offsets += offset(i);
    mean_offset_ = offsets / T(points());
    KSTGP_EACH_POINT(i) {
      spread += (offset(i) - mean_offset_) * (offset(i) - mean_offset_);
      curve.weight[i] = value[i];  // The weights' place is free until the solve.
    }
    inverse_spread_ = select(V(Limits<T>::kSmallestSpread) < spread, T(1) / spread, V(T(0)));
    const Line line = remove_line(value);
    curve.slope = line.slope;
    curve.level = line.mean - line.slope * mean_offset_;
    if constexpr (sizeof(T) == 4) {
      if (for_kernel_grads)
        refine_residuals(line.slope * line.slope * spread + line.mean * line.mean * T(points()));
    }
  }

  // The kernel's gradients are proportional to the residuals. Over a wide domain the line is so
  // much larger that float32 rounds their digits away, so those lanes subtract it in float64.
  KSTGP_INLINE void refine_residuals(V line_squares) {
    V residual_squares(T(0));
    KSTGP_EACH_POINT(i) residual_squares += value[i] * value[i];
    const auto cancelled =
        residual_squares * T(kLineOverResidual * kLineOverResidual) < line_squares;
    if (!any(cancelled)) return;
    KSTGP_EACH_POINT(i) {
      curve.weight[i] = residual_in_float64(curve.weight[i], curve.level, curve.slope,
                                            curve.centre[i], curve.centre[0]);
    }
    remove_line(curve.weight);  // This takes out the rounding of the level and the slope.
    KSTGP_EACH_POINT(i) value[i] = select(cancelled, curve.weight[i], value[i]);
  }

  KSTGP_INLINE void line_backward(Fields& grad) const {
    KSTGP_EACH_POINT(i) {
      grad.level -= grad.weight[i];
      grad.slope -= grad.weight[i] * offset(i);
    }
    const V by_mean = grad.level / T(points());
    const V by_slope = (grad.slope - grad.level * mean_offset_) * inverse_spread_;
    V grad_offsets(T(0));
    KSTGP_EACH_POINT(i) {
      const V deviation = offset(i) - mean_offset_;
      grad.weight[i] += by_mean + by_slope * deviation;
      const V grad_offset = by_slope * value[i] - curve.slope * grad.weight[i];
      grad.centre[i] += grad_offset;
      grad_offsets += grad_offset;
    }
    grad.centre[0] -= grad_offsets;
  }

  // Returns the smallest pivot.
  KSTGP_INLINE V factor(V diagonal) {
    V smallest = diagonal;
    KSTGP_GPU_UNROLL KSTGP_EACH_POINT(i) {
      KSTGP_UNROLL KSTGP_GPU_UNROLL for (int j = 0; j < i;
                                         ++j) {  // Row i holds L D until the next loop.
        V sum = at(j, i);
        KSTGP_UNROLL for (int k = 0; k < j; ++k) sum -= at(i, k) * at(j, k);
        at(i, j) = sum;
      }
      V pivot = diagonal;
      KSTGP_UNROLL for (int j = 0; j < i; ++j) {
        const V multiplier = at(i, j) * at(j, j);
        pivot -= multiplier * at(i, j);
        at(i, j) = multiplier;
      }
      at(i, i) = T(1) / pivot;
      smallest = at_most(pivot, smallest);
    }
    return smallest;
  }

  // With next to no noise, rounding can leave the matrix indefinite. Only the lanes where it did
  // get more noise, so a well-posed neuron is never disturbed.
  KSTGP_INLINE void factor_with_jitter() {
    const V epsilon(Limits<T>::kEpsilon);
    V jitter(T(0));
    for (int attempt = 0; attempt < 12; ++attempt) {
      const auto broken = factor(T(1) + (noise + jitter)) < epsilon;
      if (!any(broken)) return;
      jitter = select(broken, T(4) * (jitter + epsilon), jitter);
    }
  }
};

}  // namespace kstgp::KSTGP_TARGET
