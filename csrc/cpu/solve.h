// Runs math/solve.h over a layer, one neuron per lane.
#pragma once

#include <initializer_list>

#include "scratch.h"
#include "vector_math.h"

#include "../math/solve.h"

namespace kstgp::KSTGP_TARGET {

// The neurons in the lanes of one V, and their way to and from memory.
template <class V>
class NeuronLanes {
 public:
  using T = Scalar<V>;

  // Takes the next neurons of a panel of outputs, going on to later inputs until the lanes are
  // full, so that narrow layers fill them too. Spare lanes repeat the last neuron.
  NeuronLanes(const SolveArgs& args, Range inputs, Range outputs, Index first) : args_(args) {
    count_ = smaller(inputs.size() * outputs.size() - first, V::kSize);
    Index input = inputs.begin + first / outputs.size();
    Index output = outputs.begin + first % outputs.size();
    adjacent_ = output + V::kSize <= outputs.end;
    for (int lane = 0; lane < V::kSize; ++lane) {
      input_[lane] = input;
      output_[lane] = output;
      if (lane + 1 < count_ && ++output == outputs.end) {
        output = outputs.begin;
        ++input;
      }
    }
  }

  // A panel walks one stream per lane and tensor, which is more than the hardware will follow.
  KSTGP_INLINE void prefetch(Address array, Index output_stride, Index input_stride) const {
    if (!array || !adjacent_) return;
    const T* ahead = pointer<T>(array) + output_[0] * output_stride + input_[0] * input_stride;
    for (int lane = 0; lane < V::kSize; ++lane) {
      __builtin_prefetch(ahead + lane * output_stride + 96 / sizeof(T));
    }
  }

  KSTGP_INLINE void prefetch_curves() const {
    const int fields = field_count(args_.points);
    const T* ahead =
        pointer<T>(args_.curves) + (input_[0] + 1) * fields * args_.outputs + output_[0];
    for (int field = 0; adjacent_ && field < fields; ++field, ahead += args_.outputs) {
      for (int lane = 0; lane < V::kSize; lane += 64 / sizeof(T)) __builtin_prefetch(ahead + lane);
    }
  }

  KSTGP_INLINE void gather(const Strided& parameter, V* target, int points) const {
    const T* data = pointer<const T>(parameter.data);
    const auto source = [&](int lane) {
      return data + output_[lane] * parameter.output_stride + input_[lane] * parameter.input_stride;
    };
    if constexpr (sizeof(T) == 4) {
      if (points >= 4 && parameter.point_stride == 1) {
        return for_quads(points, [&](int lane, int j) {
          Float4 quad[4];
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) quad[k] = load4(source(lane + k) + j);
          transpose4(quad);
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) store4(target[j + k].lanes() + lane, quad[k]);
        });
      }
    }
    for (int lane = 0; lane < V::kSize; ++lane) {
      for (int j = 0; j < points; ++j) {
        target[j].lanes()[lane] = source(lane)[j * parameter.point_stride];
      }
    }
  }

  KSTGP_INLINE void add_bias(V& level) const {
    if (!args_.bias || input_[0] != 0) return;
    for (int lane = 0; lane < count_ && input_[lane] == 0; ++lane) {
      level.lanes()[lane] += pointer<const T>(args_.bias)[output_[lane]];
    }
  }

  KSTGP_INLINE void scatter(const V* source, Address gradient, int points) const {
    if (!gradient) return;
    const auto target = [&](int lane) {
      return pointer<T>(gradient) + (output_[lane] * args_.inputs + input_[lane]) * points;
    };
    if constexpr (sizeof(T) == 4) {
      if (points >= 4 && count_ == V::kSize) {
        return for_quads(points, [&](int lane, int j) {
          Float4 quad[4];
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) quad[k] = load4(source[j + k].lanes() + lane);
          transpose4(quad);
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) store4(target(lane + k) + j, quad[k]);
        });
      }
    }
    for (int lane = 0; lane < count_; ++lane) {
      for (int j = 0; j < points; ++j) target(lane)[j] = source[j].lanes()[lane];
    }
  }

  // Copies `count` consecutive fields to or from args.curves.
  template <bool Store>
  void move_fields(V* fields, int first, int count) const {
    for (int lane = 0; lane < (adjacent_ ? 1 : V::kSize); ++lane) {
      T* place = pointer<T>(args_.curves) + output_[lane] +
                 (input_[lane] * field_count(args_.points) + first) * args_.outputs;
      for (int field = 0; field < count; ++field, place += args_.outputs) {
        if (adjacent_) {
          if (Store) fields[field].store(place);
          if (!Store) fields[field] = V::load(place);
        } else {
          if (Store && lane < count_) *place = fields[field].lanes()[lane];
          if (!Store) fields[field].lanes()[lane] = *place;
        }
      }
    }
  }

  template <bool Store, int Capacity>
  KSTGP_INLINE void move_curve(CurveFields<V, Capacity>& curve) const {
    V head[kCentres];
    if (Store) {
      head[kLevel] = curve.level, head[kSlope] = curve.slope;
      head[kLengthscale] = curve.lengthscale, head[kAlpha] = curve.alpha;
    }
    move_fields<Store>(head, 0, kCentres);
    move_fields<Store>(curve.centre, kCentres, args_.points);
    move_fields<Store>(curve.weight, kCentres + args_.points, args_.points);
    if (!Store) {
      curve.level = head[kLevel], curve.slope = head[kSlope];
      curve.lengthscale = head[kLengthscale], curve.alpha = head[kAlpha];
    }
  }

 private:
  // Covers lanes x points with 4 x 4 blocks. The last one overlaps instead of overrunning.
  template <class Visit>
  static KSTGP_INLINE void for_quads(int points, Visit visit) {
    for (int lane = 0; lane < V::kSize; lane += 4) {
      for (int j = 0; j < points; j += 4) visit(lane, smaller(j, points - 4));
    }
  }

  const SolveArgs& args_;
  Index input_[V::kSize], output_[V::kSize];
  int count_;
  bool adjacent_;
};

template <class T, int Capacity, bool Fixed, template <class> class Policy = Kernel>
bool solve_tile(const SolveArgs& args, Tile tile, Scratch scratch, bool backward) {
  using V = Vec<T, 2>;
  auto& neuron = *scratch.take<Neuron<V, Capacity, Fixed, InPlace, Policy>>(1);
  auto& grad = *scratch.take<CurveFields<V, Capacity>>(1);
  neuron.runtime_points = args.points;
  V poison(0);
  for_pieces(tile.outputs, V::kSize, [&](Range panel) {
    for (Index first = 0; first < tile.inputs.size() * panel.size(); first += V::kSize) {
      const NeuronLanes<V> lanes(args, tile.inputs, panel, first);
      lanes.gather(args.control_x, neuron.curve.centre, neuron.points());
      lanes.gather(args.control_y, neuron.value, neuron.points());
      lanes.gather(args.lengthscale, &neuron.curve.lengthscale, 1);
      if (args.alpha.data) lanes.gather(args.alpha, &neuron.curve.alpha, 1);
      if (!args.alpha.data) neuron.curve.alpha = V(1);
      lanes.gather(args.noise, &neuron.noise, 1);
      lanes.prefetch_curves();
      for (const Strided* points : {&args.control_x, &args.control_y}) {
        lanes.prefetch(points->data, points->output_stride, points->input_stride);
      }
      for (const Address gradient : {args.grad_control_x, args.grad_control_y}) {
        lanes.prefetch(gradient, args.inputs * args.points, args.points);
      }
      neuron.solve(args.linear_mean, args.gain);
      poison += neuron.poison();
      cpu::report_progress(V::kSize * args.points * args.points);
      if (!backward) {
        lanes.add_bias(neuron.curve.level);
        lanes.template move_curve<true>(neuron.curve);
        continue;
      }
      lanes.template move_curve<false>(grad);
      const V grad_noise = neuron.backward(grad, args.linear_mean, args.gain,
                                           args.grad_lengthscale || args.grad_alpha);
      lanes.scatter(grad.centre, args.grad_control_x, neuron.points());
      lanes.scatter(grad.weight, args.grad_control_y, neuron.points());
      lanes.scatter(&grad.lengthscale, args.grad_lengthscale, 1);
      lanes.scatter(&grad.alpha, args.grad_alpha, 1);
      lanes.scatter(&grad_noise, args.grad_noise, 1);
    }
  });
  return sum_lanes(poison.sum_parts()) == 0;
}

template <bool Backward>
bool solve(const SolveArgs& args, Tile tile, cpu::ScratchBlock block) {
  auto kernel = solve_tile<float, kMaxPoints, false>;
  if (args.points == 4) kernel = solve_tile<float, 4, true>;
  if (args.points == 6) kernel = solve_tile<float, 6, true>;
  if (args.points == 6 && !args.alpha.data) kernel = solve_tile<float, 6, true, CauchyKernel>;
  if (args.points == 8) kernel = solve_tile<float, 8, true>;
  if (args.dtype == Dtype::kFloat64) kernel = solve_tile<double, kMaxPoints, false>;
  return kernel(args, tile, Scratch(block), Backward);
}

}  // namespace kstgp::KSTGP_TARGET
