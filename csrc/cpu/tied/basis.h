// Solves a tied layer's basis, one input per lane. An input's cardinal curves, whose control values
// are the rows of the identity, share one matrix, so it is factored once for them all. That
// makes float64 affordable, which keeps the solve's rounding out of every output's curves.
#pragma once

#include "../transpose.h"
#include "../vector_math.h"
#include "product.h"

#include "../../math/solve.h"

namespace kstgp::KSTGP_TARGET {

// The cardinal curves of a vector of inputs. The formulas are those of Neuron, with all that the
// curves share taken out of the loop over them.
template <class T, int Capacity, bool Fixed, template <class> class Policy = Kernel>
class CardinalCurves {
 public:
  using V = Vec<T>;
  using Wide = Vec<double, sizeof(double) / sizeof(T)>;  // It has as many lanes.

  // Fills these inputs' curves, or with `backward` takes their gradient to the shared parameters.
  static bool run(const SolveArgs& args, Range inputs, Scratch scratch, bool backward) {
    CardinalCurves curves(args, scratch);
    Wide poison(0);
    for_pieces(inputs, V::kSize, [&](Range some) {
      curves.factor(some);
      backward ? curves.backward() : curves.forward();
      poison += curves.shared_.poison();
      cpu::report_progress(V::kSize * args.points * args.points * args.points);
    });
    return sum_lanes(poison.sum_parts()) == 0;
  }

 private:
  using Solver = Neuron<Wide, Capacity, Fixed, InPlace, Policy>;

  // One cardinal curve. Its residuals are its control values less their least-squares line.
  struct Cardinal {
    Wide level, slope, residual[Capacity], weight[Capacity];
  };

  CardinalCurves(const SolveArgs& args, Scratch& scratch)
      : args_(args),
        shared_(*scratch.take<Solver>(1)),
        pairs_(scratch.take<Wide>(args.points * args.points)),
        fields_(scratch.take<V>(field_count(args.points) * args.points)) {
    shared_.runtime_points = args.points;
  }

  KSTGP_INLINE int points() const { return Fixed ? Capacity : args_.points; }
  KSTGP_INLINE int size() const { return field_count(points()) * points(); }
  KSTGP_INLINE V& field(int index, int curve) const { return fields_[index * points() + curve]; }
  KSTGP_INLINE T* stored() const { return pointer<T>(args_.curves) + inputs_.begin * size(); }

  template <class To, class From>
  static KSTGP_INLINE To converted(const From& source) {
    // Each register of doubles has as many lanes as a share of the narrow vector.
    typedef Scalar<From> Source __attribute__((vector_size(kLanes<double> * sizeof(Scalar<From>))));
    typedef Scalar<To> Target __attribute__((vector_size(kLanes<double> * sizeof(Scalar<To>))));
    To result;
    KSTGP_UNROLL for (int first = 0; first < V::kSize; first += kLanes<double>) {
      Source lanes;
      __builtin_memcpy(&lanes, source.lanes() + first, sizeof lanes);
      const Target changed = __builtin_convertvector(lanes, Target);
      __builtin_memcpy(result.lanes() + first, &changed, sizeof changed);
    }
    return result;
  }

  // Spare lanes repeat the last input.
  KSTGP_INLINE void gather(const Strided& parameter, int count, V* target) const {
    for (int lane = 0; lane < V::kSize; ++lane) {
      const Index input = smaller(inputs_.begin + lane, inputs_.end - 1);
      const T* own = pointer<T>(parameter.data) + input * parameter.input_stride;
      for (int j = 0; j < count; ++j) target[j].lanes()[lane] = own[j * parameter.point_stride];
    }
  }

  KSTGP_LOOP void factor(Range inputs) {
    inputs_ = inputs;
    V centres[Capacity], lengthscale, alpha(1), noise;
    gather(args_.control_x, points(), centres);
    gather(args_.lengthscale, 1, &lengthscale), gather(args_.noise, 1, &noise);
    if (args_.alpha.data) gather(args_.alpha, 1, &alpha);
    if constexpr (sizeof(T) == 4) {
      // Float32 would round this much noise away. Without it, a singular system's weights could
      // grow far beyond what the passes can cancel.
      const V least(Limits<float>::kEpsilon / 2);
      noise = select((V(0) <= noise) & (noise < least), least, noise);
    }
    auto& curve = shared_.curve;
    KSTGP_EACH_POINT(i) curve.centre[i] = converted<Wide>(centres[i]);
    curve.lengthscale = converted<Wide>(lengthscale), curve.alpha = converted<Wide>(alpha);
    shared_.noise = converted<Wide>(noise);
    shared_.factor_covariance();

    // Measured from the first point, coinciding points have a spread of exactly zero.
    Wide offsets(0), spread(0);
    KSTGP_EACH_POINT(i) offsets += curve.centre[i] - curve.centre[0];
    mean_offset_ = offsets / double(points());
    KSTGP_EACH_POINT(i) {
      deviation_[i] = curve.centre[i] - curve.centre[0] - mean_offset_;
      spread += square(deviation_[i]);
    }
    const auto has_line = Wide(Limits<double>::kSmallestSpread) < spread;
    inverse_spread_ = args_.linear_mean ? select(has_line, 1.0 / spread, Wide(0)) : Wide(0);
    share_ = args_.linear_mean ? 1.0 / points() : 0;
  }

  KSTGP_INLINE void solve(int index, Cardinal& curve) const {
    const double mean = args_.gain * share_;
    curve.slope = args_.gain * deviation_[index] * inverse_spread_;
    curve.level = mean - curve.slope * mean_offset_;
    KSTGP_EACH_POINT(i) {
      curve.residual[i] = ((i == index ? args_.gain : 0) - mean) - curve.slope * deviation_[i];
      curve.weight[i] = curve.residual[i];
    }
    shared_.substitute(curve.weight);
  }

  KSTGP_LOOP void forward() {
    const Wide poison = shared_.poison();
    for (int index = 0; index < points(); ++index) {
      Cardinal curve;
      solve(index, curve);
      field(kLevel, index) = converted<V>(curve.level + poison);
      field(kSlope, index) = converted<V>(curve.slope);
      KSTGP_EACH_POINT(i) field(kCentres + points() + i, index) = converted<V>(curve.weight[i]);
    }
    const auto repeat = [&](int which, Wide value) {
      const V narrow = converted<V>(value);
      KSTGP_EACH_POINT(index) field(which, index) = narrow;
    };
    repeat(kLengthscale, shared_.curve.lengthscale), repeat(kAlpha, shared_.curve.alpha);
    KSTGP_EACH_POINT(i) repeat(kCentres + i, shared_.curve.centre[i]);
    transpose<false>(fields_->lanes(), V::kSize, stored(), size(), size(), inputs_.size());
  }

  // The sum of a shared field's gradients over the curves.
  KSTGP_INLINE Wide shared_gradient(int which) const {
    V sum(0);
    KSTGP_EACH_POINT(index) sum += field(which, index);
    return converted<Wide>(sum);
  }

  KSTGP_LOOP void backward() {
    for (int k = 0; inputs_.size() < V::kSize && k < size(); ++k) fields_[k] = V(0);
    transpose<false>(stored(), size(), fields_->lanes(), V::kSize, inputs_.size(), size());
    Wide of_offsets[Capacity], of_noise(0);
    KSTGP_EACH_POINT(i) of_offsets[i] = Wide(0);
    for (int k = 0; k < points() * points(); ++k) pairs_[k] = Wide(0);
    for (int index = 0; index < points(); ++index) add_curve(index, of_offsets, of_noise);

    const auto& curve = shared_.curve;
    const auto kernel = Policy<Wide>::from(curve.lengthscale, curve.alpha);
    const Wide inverse = 1.0 / curve.lengthscale;
    Wide of_centres[Capacity];
    Wide of_lengthscale = shared_gradient(kLengthscale), of_alpha = shared_gradient(kAlpha);
    KSTGP_EACH_POINT(i) of_centres[i] = shared_gradient(kCentres + i) + of_offsets[i];
    KSTGP_EACH_POINT(i) {
      of_centres[0] -= of_offsets[i];
      KSTGP_UNROLL for (int j = 0; j < i; ++j) {
        const Wide d = curve.centre[i] - curve.centre[j], k = shared_.covariance(i, j);
        const Wide pull = kernel.pull(d, k), pair = pairs_[i * points() + j] * k;
        const Wide push = pair * pull * square(inverse);
        of_centres[i] += push, of_centres[j] -= push;
        of_lengthscale -= push * d * inverse;
        if constexpr (!Policy<Wide>::kIsCauchy) {
          if (args_.grad_alpha) of_alpha += pair * kernel.gap(d, pull, kernel.log_base(d));
        }
      }
    }
    write(args_.grad_control_x, of_centres, points());
    write(args_.grad_lengthscale, &of_lengthscale, 1);
    write(args_.grad_alpha, &of_alpha, 1), write(args_.grad_noise, &of_noise, 1);
  }

  // Adds one curve's part to the gradients of the points' offsets, the noise and the matrix.
  KSTGP_PRODUCT_LOOP void add_curve(int index, Wide* of_offsets, Wide& of_noise) const {
    Cardinal curve;
    solve(index, curve);
    Wide of_residuals[Capacity];
    KSTGP_EACH_POINT(i) of_residuals[i] = converted<Wide>(field(kCentres + points() + i, index));
    shared_.substitute(of_residuals);
    Wide of_mean = converted<Wide>(field(kLevel, index));
    Wide of_slope = converted<Wide>(field(kSlope, index)) - of_mean * mean_offset_;
    KSTGP_EACH_POINT(i) {
      of_noise -= of_residuals[i] * curve.weight[i];
      of_mean -= of_residuals[i], of_slope -= of_residuals[i] * deviation_[i];
      KSTGP_UNROLL for (int j = 0; j < i; ++j) {
        Wide& pair = pairs_[i * points() + j];
        pair = pair + of_residuals[i] * curve.weight[j] + of_residuals[j] * curve.weight[i];
      }
    }
    const Wide by_mean = of_mean * share_, by_slope = of_slope * inverse_spread_;
    KSTGP_EACH_POINT(i) {
      const Wide of_value = of_residuals[i] + by_mean + by_slope * deviation_[i];
      of_offsets[i] = of_offsets[i] + by_slope * curve.residual[i] - curve.slope * of_value;
    }
  }

  KSTGP_INLINE void write(Address gradient, const Wide* source, int count) const {
    if (!gradient) return;
    V narrow[Capacity];
    for (int k = 0; k < count; ++k) narrow[k] = converted<V>(source[k]);
    T* target = pointer<T>(gradient) + inputs_.begin * count;
    for (Index lane = 0; lane < inputs_.size(); ++lane) {
      for (int k = 0; k < count; ++k) *target++ = narrow[k].lanes()[lane];
    }
  }

  const SolveArgs& args_;
  Solver& shared_;
  Wide* const pairs_;  // The matrix's gradient below the diagonal, with its mirror image's.
  V* const fields_;    // [fields, curves]
  Range inputs_{};
  Wide deviation_[Capacity], mean_offset_, inverse_spread_;
  double share_ = 0;  // of a control value in the mean
};

template <bool Backward>
bool solve_basis(const SolveArgs& args, Tile tile, cpu::ScratchBlock block) {
  auto run = CardinalCurves<float, kMaxPoints, false>::run;
  if (args.points == 6) run = CardinalCurves<float, 6, true>::run;
  if (args.points == 6 && !args.alpha.data) run = CardinalCurves<float, 6, true, CauchyKernel>::run;
  if (args.dtype == Dtype::kFloat64) run = CardinalCurves<double, kMaxPoints, false>::run;
  return run(args, tile.inputs, Scratch(block), Backward);
}

}  // namespace kstgp::KSTGP_TARGET
