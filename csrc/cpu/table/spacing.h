// Chooses a grid's spacing from its neurons, so that the interpolation error stays well inside the
// tolerances. docs/architecture.md explains the rule; the tests hold it to them.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

// With r = spacing / scale, a bump of unit weight is interpolated to about kCubicError r^4 (from
// each cell's cubic) and kStencilError r^8 (from its eight nodes).
constexpr float kCubicError = 6e-4f, kStencilError = 1.0f;
// The error allowed, relative to the curves' values, or in the backward to their slopes x scale.
// A slope's own error is some ten times a value's, and so is its tolerance. From the fourth
// derivative on, the estimates of `growth` are rougher, and get half of the slope's budget.
constexpr float kValueBudget = 4e-6f, kSlopeBudget = 6e-6f;
// Cells per scale of the sharpest neuron served. At the most, any weights that float32 can carry
// are safe.
constexpr float kFewestCells = 3.5f, kMostCells = 10.0f;
// The gradients of the control points need at least this many on average, whatever the weights,
// and those of the kernel more. Crowded points (see `crowding`) raise both.
constexpr float kPointGradientCells = 4.6f, kKernelGradientCells = 6.0f;
// A table rounds up to three times as much as the exact kernel, which matters once the terms of a
// curve are this much larger than their sum.
constexpr float kMostCancellation = 80;

// A bump's derivative has finer detail than the bump, so each order raises those counts by this
// share.
constexpr float kRefinementPerOrder = 0.3f;

// How much larger a bump's derivative is than its slope, in units of its scale. Its poles lie at
// sqrt(2) scales, so the derivative of order p has a size of about p! / sqrt(2)^p, and the errors
// of the cubic and the stencil follow that of order p + 4 and p + 8.
inline float growth(int order, int beyond) {
  float factor = 1;
  for (int p = 2; p <= order; ++p) factor *= (p + beyond) * 0.70710678f;
  return factor;
}

// The passes that a grid must be fine enough for.
struct Passes {
  bool forward, backward;
};

class Spacing {
 public:
  static constexpr Index kBytesPerOutput = 7 * sizeof(float);

  Spacing(const EvaluateArgs& args, Passes passes, Index input, Range outputs, Scratch& scratch)
      : args_(args),
        passes_(passes),
        input_(input),
        outputs_(outputs),
        vectors_(ceil_div(outputs.size(), kFloatLanes)),
        scales_(scratch.take<Floats>(vectors_ + 1)),
        samples_(scratch.take<Sample>(vectors_)) {
    squared_scales(args, input, outputs, scales_->lanes());
    Floats(__builtin_nanf("")).store(scales_->lanes() + outputs.size());
  }

  // These are squared, and filled up with NaN.
  const float* scales() const { return scales_->lanes(); }

  // Weights that cancel make a small curve with a large error, so each curve's size is sampled at
  // rows of the window. Every lane takes other rows, and a narrow layer takes more of them.
  KSTGP_LOOP void sample_sizes(const float* column, Index rows, float low, float high) {
    const int samples = ceil_div(kFewestSamples, outputs_.size());
    const Index stride = larger((rows - kFloatLanes) / (samples * vectors_), 1);
    Index row = 0;
    for (Index v = 0; v < vectors_; ++v) {
      const Index first = outputs_.begin + v * kFloatLanes;
      const auto curve =
          Curve<float>::across(args_, input_, {first, smaller(first + kFloatLanes, outputs_.end)});
      // The next input's fields come in their order in memory, a share with each vector.
      const Index share = field_count(args_.points) * kFloatLanes;
      prefetch_bytes(fields_of<float>(args_, args_.curves, input_ + 1, v * share),
                     share * sizeof(float));
      Sample sums{0.0f, 0.0f, 0.0f, 0.0f, gives_point_gradients() ? crowding(curve) : 1.0f};
      for (int j = 0; j < curve.points; ++j) sums.weight += curve.weight[j] * curve.weight[j];
      for (int sample = 0; sample < samples; ++sample) {
        const Floats x = at_least(at_most(Floats::load(column + row), high), low);
        row = row + stride + kFloatLanes <= rows ? row + stride : 0;
        add_sample(curve, x, scales_[v], 1.0f / samples, sums);
      }
      samples_[v] = sums;
    }
  }

  // The spacing for the neurons whose squared scale is at least `finest`, which is one of theirs.
  // It is 0 where no grid will do. Curves so small that only the finest grid suits them rely on its
  // even cells to follow their tails, so no widening grid will do for those.
  float widest(float finest, bool widening) const {
    Floats cubic(0), stencil(0), unweighted(0), value(0), slope(0), terms(0), count(0);
    for (Index v = 0; v < vectors_; ++v) {
      const auto served = Floats(finest) <= scales_[v];
      const auto only_served = [&](Floats term) { return select(served, term, 0.0f); };
      const Floats sharpness = finest / scales_[v];
      const Floats eighth = (sharpness * sharpness) * (sharpness * sharpness);
      const Sample& sample = samples_[v];
      cubic += only_served(sample.weight * eighth);
      stencil += only_served(sample.weight * eighth * eighth);
      unweighted += only_served(sample.crowding * eighth * eighth);
      value += only_served(sample.value);
      slope += only_served(sample.slope);
      terms += only_served(sample.terms);
      count += only_served(1.0f);
    }
    if (passes_.forward && sum_lanes(terms) > power<2>(kMostCancellation) * sum_lanes(value))
      return 0;
    // Errors of different neurons add as squares. Every bound is on r^8, and a NaN from a broken
    // neuron or from weights of zero gives the finest grid.
    const auto within = [&](int order, float size) {
      const float budget = order > 3 ? kSlopeBudget / 2 : order ? kSlopeBudget : kValueBudget;
      const float bound =
          smaller(__builtin_sqrtf(size / sum_lanes(stencil)) *
                      (budget / (kStencilError * growth(order, 8))),
                  size / sum_lanes(cubic) * power<2>(budget / (kCubicError * growth(order, 4))));
      return larger(0.0f, bound);
    };
    float bound = passes_.forward ? within(args_.order, sum_lanes(value)) : 1;
    if (passes_.backward) bound = smaller(bound, within(args_.order + 1, sum_lanes(slope)));
    const float refinement = 1 + kRefinementPerOrder * args_.order, most = refinement * kMostCells;
    if (widening && bound < power<8>(1 / most)) return 0;
    if (gives_point_gradients()) {
      const float cells =
          refinement * (args_.kernel_grads ? kKernelGradientCells : kPointGradientCells);
      bound = smaller(bound,
                      __builtin_sqrtf(sum_lanes(count) / sum_lanes(unweighted)) / power<8>(cells));
    }
    const float r = __builtin_sqrtf(__builtin_sqrtf(__builtin_sqrtf(bound)));
    return __builtin_sqrtf(finest) * smaller(larger(1 / most, r), 1 / (refinement * kFewestCells));
  }

 private:
  static constexpr int kFewestSamples = 12;

  bool gives_point_gradients() const {
    return passes_.backward && (args_.grad_curves || args_.plans_both_passes);
  }

  // One vector of neurons, all squared: their weights, and their curves' mean value, slope and
  // terms. At an order above 0, the curves' derivatives stand in for them.
  struct Sample {
    Floats weight, value, slope, terms, crowding;
  };

  template <int N, class Number>
  static constexpr Number power(Number base) {
    if constexpr (N > 1) return power<N / 2>(base * base);
    return base;
  }

  // How much the solve magnifies the error of a curve's gradient, squared. It grows with the kernel
  // matrix's row sums, here estimated from each point's neighbours with a kernel of 1 / (1 + d^2).
  static KSTGP_INLINE Floats crowding(const Curve<float>& curve) {
    const Floats inverse = 1.0f / curve.lengthscale;
    Floats overlap(0);
    for (int j = 1; j < curve.points; ++j) {
      for (int other = larger(j - 3, 0); other < j; ++other) {
        const Floats d = (curve.centre[j] - curve.centre[other]) * inverse;
        overlap += 1.0f / (1.0f + d * d);
      }
    }
    const Floats excess = at_least(overlap * (1.5f / curve.points), 1.0f);
    return power<8>(excess);
  }

  KSTGP_INLINE void add_sample(const Curve<float>& curve, Floats x, Floats squared_scale,
                               float share, Sample& sums) const {
    const int order = args_.order;
    Floats d[kMaxPoints + kInterleave], k[kMaxPoints + kInterleave];
    for (int j = 0; j < curve.points; ++j) d[j] = x - curve.centre[j];
    Vec<float, kInterleave>(0).store(d + curve.points);
    const Kernel<Floats> kernel = curve.kernel();
    if (!curve.cauchy) kernel_values(kernel, d, k, curve.points);
    // Derivatives are taken in units of the scale, where they are comparable with the weights.
    const Floats unit = square_root(squared_scale), per_unit = 1.0f / unit;
    Floats value = order ? order == 1 ? curve.slope * unit : 0.0f : curve.line(x);
    Floats slope = order ? 0.0f : curve.slope * unit;
    for (int j = 0; j < curve.points; ++j) {
      const Floats inverse = 1.0f / (d[j] * kernel.scale * d[j] + 1.0f);
      const auto bump =
          kernel_derivatives(kernel.scale * squared_scale, curve.alpha, d[j] * per_unit,
                             curve.cauchy ? inverse : k[j], inverse, order + 1);
      const Floats term = curve.weight[j] * bump.lower;
      value += term, slope += curve.weight[j] * bump.upper;
      sums.terms += share * term * term;
    }
    // The cap keeps a few large curves, or a large offset, from hiding the others' errors.
    const Floats cap = 4.0f * sums.weight;
    sums.value += share * at_most(square(value), cap * power<2>(growth(order, 0)));
    sums.slope += share * at_most(square(slope), cap * power<2>(growth(order + 1, 0)));
  }

  const EvaluateArgs& args_;
  Passes passes_;
  Index input_;
  Range outputs_;
  Index vectors_;
  Floats* scales_;
  Sample* samples_;
};

}  // namespace kstgp::KSTGP_TARGET
