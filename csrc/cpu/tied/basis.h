// Solves a tied layer's basis, one input per lane. An input's cardinal curves, whose control values
// are the rows of the identity, share one matrix, so it is factored once for them all. That
// makes float64 affordable, which keeps the solve's rounding out of every output's curves.
#pragma once

#include "../transpose.h"
#include "../vector_math.h"

#include "../../math/solve.h"

namespace kstgp::KSTGP_TARGET {

// The neurons of a vector of inputs, and their way to and from memory.
template <class T, int Capacity, bool Fixed, template <class> class Policy = Kernel>
class CardinalNeurons {
 public:
  using V = Vec<T>;
  using Wide = Vec<double, sizeof(double) / sizeof(T)>;  // It has as many lanes.

  // Fills the tile's curves, or with `backward` takes their gradient to each curve's parameters.
  static bool run(const SolveArgs& args, Tile tile, Scratch scratch, bool backward) {
    CardinalNeurons neurons(args, scratch);
    Wide poison(0);
    for_pieces(tile.inputs, V::kSize, [&](Range inputs) {
      neurons.read_shared(inputs);
      if (backward) neurons.template move_fields<false>(tile.outputs);
      for (Index curve = tile.outputs.begin; curve < tile.outputs.end; ++curve) {
        neurons.solve(curve, curve == tile.outputs.begin);
        backward ? neurons.backward(curve) : neurons.keep(curve);
        cpu::report_progress(V::kSize * args.points * args.points);
      }
      if (!backward) neurons.template move_fields<true>(tile.outputs);
      poison += neurons.neuron_.poison();
    });
    return sum_lanes(poison.sum_parts()) == 0;
  }

 private:
  using Solver = Neuron<Wide, Capacity, Fixed, InPlace, Policy>;

  CardinalNeurons(const SolveArgs& args, Scratch& scratch)
      : args_(args),
        neuron_(*scratch.take<Solver>(1)),
        grad_(*scratch.take<typename Solver::Fields>(1)),
        fields_(scratch.take<V>(field_count(args.points) * args.points)) {
    neuron_.runtime_points = args.points;
  }

  KSTGP_INLINE int points() const { return neuron_.points(); }

  template <class From, class To>
  static KSTGP_INLINE void convert(const From& source, To& target) {
    typedef Scalar<From> Source __attribute__((vector_size(sizeof(From))));
    typedef Scalar<To> Target __attribute__((vector_size(sizeof(To))));
    Source lanes;
    __builtin_memcpy(&lanes, source.part, sizeof lanes);
    const Target converted = __builtin_convertvector(lanes, Target);
    __builtin_memcpy(target.part, &converted, sizeof converted);
  }

  // Spare lanes repeat the last input.
  Wide read(const Strided& parameter, int point = 0) const {
    const T* data = pointer<T>(parameter.data) + point * parameter.point_stride;
    Wide values;
    for (int lane = 0; lane < V::kSize; ++lane) {
      const Index input = smaller(inputs_.begin + lane, inputs_.end - 1);
      values.lanes()[lane] = data[input * parameter.input_stride];
    }
    return values;
  }

  void read_shared(Range inputs) {
    inputs_ = inputs;
    for (int j = 0; j < points(); ++j) neuron_.curve.centre[j] = read(args_.control_x, j);
    neuron_.curve.lengthscale = read(args_.lengthscale);
    neuron_.curve.alpha = args_.alpha.data ? read(args_.alpha) : Wide(1);
    neuron_.noise = read(args_.noise);
    if constexpr (sizeof(T) == 4) {
      // Float32 would round this much noise away. Without it, a singular system's weights could
      // grow far beyond what the passes can cancel.
      const Wide least(Limits<float>::kEpsilon / 2), noise = neuron_.noise;
      neuron_.noise = select((Wide(0) <= noise) & (noise < least), least, noise);
    }
  }

  // Moves these curves from fields_, which is [fields, curves, lanes], to args.curves, or back.
  template <bool Store>
  void move_fields(Range curves) const {
    const Index size = field_count(points()) * points();
    const Index run = curves.size() == points() ? size : curves.size();
    for (Index first = curves.begin; first < size; first += larger(run, points())) {
      T *lanes = fields_[first].lanes(), *array = pointer<T>(args_.curves) + inputs_.begin * size;
      if (Store) transpose<false>(lanes, V::kSize, array + first, size, run, inputs_.size());
      if (Store) continue;
      for (Index k = 0; inputs_.size() < V::kSize && k < run; ++k) fields_[first + k] = V(0);
      transpose<false>(array + first, size, lanes, V::kSize, inputs_.size(), run);
    }
  }

  // Calls visit(a member of `fields`, its place in fields_).
  template <class Visit>
  KSTGP_INLINE void pair_with(typename Solver::Fields& fields, Index curve, Visit visit) const {
    const auto place = [&](int field) -> V& { return fields_[field * points() + curve]; };
    visit(fields.level, place(kLevel)), visit(fields.slope, place(kSlope));
    visit(fields.lengthscale, place(kLengthscale)), visit(fields.alpha, place(kAlpha));
    for (int j = 0; j < points(); ++j) {
      visit(fields.centre[j], place(kCentres + j));
      visit(fields.weight[j], place(kCentres + points() + j));
    }
  }

  KSTGP_LOOP void solve(Index curve, bool is_first) {
    for (int j = 0; j < points(); ++j) neuron_.value[j] = Wide(j == curve);
    neuron_.solve(args_.linear_mean, args_.gain, true, !is_first);
  }

  void keep(Index curve) {
    pair_with(neuron_.curve, curve, [](Wide& field, V& place) { convert(field, place); });
  }

  KSTGP_LOOP void backward(Index curve) {
    pair_with(grad_, curve, [](Wide& field, V& place) { convert(place, field); });
    const Wide grad_noise = neuron_.backward(grad_, args_.linear_mean, args_.gain,
                                             args_.grad_lengthscale || args_.grad_alpha);
    const auto write = [&](Address gradient, const Wide* source, int count) {
      if (!gradient) return;
      V narrow[Capacity];
      for (int k = 0; k < count; ++k) convert(source[k], narrow[k]);
      T* target = pointer<T>(gradient) + (curve * args_.inputs + inputs_.begin) * count;
      transpose<false>(narrow->lanes(), V::kSize, target, count, count, inputs_.size());
    };
    write(args_.grad_control_x, grad_.centre, points());
    write(args_.grad_control_y, grad_.weight, points());
    write(args_.grad_lengthscale, &grad_.lengthscale, 1);
    write(args_.grad_alpha, &grad_.alpha, 1);
    write(args_.grad_noise, &grad_noise, 1);
  }

  const SolveArgs& args_;
  Solver& neuron_;
  typename Solver::Fields& grad_;
  V* fields_;
  Range inputs_{};
};

template <bool Backward>
bool solve_basis(const SolveArgs& args, Tile tile, cpu::ScratchBlock block) {
  auto run = CardinalNeurons<float, kMaxPoints, false>::run;
  if (args.points == 6) run = CardinalNeurons<float, 6, true>::run;
  if (args.points == 6 && !args.alpha.data)
    run = CardinalNeurons<float, 6, true, CauchyKernel>::run;
  if (args.dtype == Dtype::kFloat64) run = CardinalNeurons<double, kMaxPoints, false>::run;
  return run(args, tile, Scratch(block), Backward);
}

}  // namespace kstgp::KSTGP_TARGET
