// Carries a jet through a summed Cauchy layer in one pass; _ops/jets.py has the formulas. As for
// the features, lanes run along the rows.
#pragma once

#include "../curve.h"
#include "kernels.h"

namespace kstgp::KSTGP_TARGET {

// The kernel and its first three derivatives at a distance d. Those that go unused cost nothing.
template <class T>
struct CauchyJet {
  Vec<T> k, first, second, third;

  KSTGP_INLINE CauchyJet(Vec<T> scale, Vec<T> d) : k(T(1) / (d * scale * d + T(1))) {
    const Vec<T> damping = scale * k, pull = damping * d, squared = pull * pull;
    first = T(-2) * pull * k;
    second = (T(8) * squared - T(2) * damping) * k;
    third = (T(24) * squared - T(12) * damping) * first;
  }
};

template <class T>
class JetPass {
 public:
  explicit JetPass(const cpu::JetArgs& args) : args_(args) {}

  template <bool Backward>
  void run(Range rows) const {
    for_pieces(rows, kMostRows, [&](Range some) {
      for (Index input = 0; input < args_.inputs; ++input) {
        for (Index output = 0; output < args_.outputs; ++output) {
          const auto curve = Curve<T>::single(args_, input, output);
          Backward ? backward(curve, input, output, some) : forward(curve, input, output, some);
          cpu::report_progress(some.size() * args_.points);
        }
      }
    });
  }

 private:
  using V = Vec<T>;
  static constexpr Index kMostRows = 4096;  // All curves go over these while they are in the cache.

  // A block of rows of one term of one variable.
  struct Line {
    T* data;
    Index size;

    KSTGP_INLINE int count(int r) const { return smaller<Index>(size - r * kLanes<T>, kLanes<T>); }
    KSTGP_INLINE V load(int r) const { return V::load(data + r * kLanes<T>, count(r)); }
    KSTGP_INLINE void add(int r, V value) const { value.add_to(data + r * kLanes<T>, count(r)); }
  };

  Line line(Address array, Index width, Index term, Index variable, Range block) const {
    return {pointer<T>(array) + (term * width + variable) * args_.rows + block.begin, block.size()};
  }

  // Calls visit(first, second, first, second) with the terms of an input and then of an output, for
  // each direction in which the input varies.
  template <class Visit>
  KSTGP_INLINE void for_directions(Index input, Visit visit) const {
    const Index count = args_.directions;
    if (!args_.is_mixed) return visit(1, 2, 1 + input, 1 + count + input);
    for (Index k = 0; k < count; ++k) visit(1 + k, 1 + count + k, 1 + k, 1 + count + k);
  }

  static KSTGP_INLINE V scale_of(const Curve<T>& curve) {
    return CauchyKernel<V>::from(curve.lengthscale, curve.alpha).scale;
  }

  void forward(const Curve<T>& curve, Index input, Index output, Range rows) const {
    // A broken neuron is marked by a level of NaN, which its derivatives must show too.
    const V scale = scale_of(curve), mark = T(0) * curve.level;
    V slopes[kBlock], bends[kBlock];
    for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
      const int vectors = ceil_div(block.size(), kLanes<T>);
      const auto in = [&](Index term) { return line(args_.x, args_.inputs, term, input, block); };
      const auto out = [&](Index term) {
        return line(args_.y, args_.outputs, term, output, block);
      };
      const Line xs = in(0), values = out(0);
      for (int r = 0; r < vectors; ++r) {
        const V x = xs.load(r);
        V value = curve.line(x), slope = curve.slope + mark, bend = mark;
        for (int j = 0; j < curve.points; ++j) {
          const CauchyJet<T> jet(scale, x - curve.centre[j]);
          value += curve.weight[j] * jet.k;
          slope += curve.weight[j] * jet.first;
          bend += curve.weight[j] * jet.second;
        }
        values.add(r, value), slopes[r] = slope, bends[r] = bend;
      }
      for_directions(input, [&](Index x1, Index x2, Index y1, Index y2) {
        const Line first = in(x1), second = in(x2), of_first = out(y1), of_second = out(y2);
        for (int r = 0; r < vectors; ++r) {
          const V d = first.load(r);
          of_first.add(r, slopes[r] * d);
          of_second.add(r, slopes[r] * second.load(r) + bends[r] * d * d);
        }
      });
    });
  }

  // The gradients of a curve's value, slope and bend at a block of rows, and what they lead to.
  struct Block {
    int vectors;
    V x[kBlock], of_value[kBlock], of_slope[kBlock], of_bend[kBlock];
    V slopes[kBlock], bends[kBlock], of_x[kBlock];
  };

  void backward(const Curve<T>& curve, Index input, Index output, Range rows) const {
    double totals[field_count(kMaxPoints)] = {};  // Each block's sums are in T.
    Block own;
    for_pieces(rows, kBlock * kLanes<T>, [&](Range block) {
      const int vectors = own.vectors = ceil_div(block.size(), kLanes<T>);
      const auto in = [&](Index term) { return line(args_.x, args_.inputs, term, input, block); };
      const auto out = [&](Index term) {
        return line(args_.y, args_.outputs, term, output, block);
      };
      const Line xs = in(0), of_values = out(0);
      for (int r = 0; r < vectors; ++r) {
        own.x[r] = xs.load(r), own.of_value[r] = of_values.load(r);
        own.of_slope[r] = own.of_bend[r] = V(0);
      }
      for_directions(input, [&](Index x1, Index x2, Index y1, Index y2) {
        const Line first = in(x1), second = in(x2), of_first = out(y1), of_second = out(y2);
        for (int r = 0; r < vectors; ++r) {
          const V d = first.load(r), g = of_second.load(r);
          own.of_slope[r] += of_first.load(r) * d + g * second.load(r), own.of_bend[r] += g * d * d;
        }
      });
      if (!args_.grad_x) return add_fields<false>(curve, own, totals);
      add_fields<true>(curve, own, totals);
      const auto grad = [&](Index term) {
        return line(args_.grad_x, args_.inputs, term, input, block);
      };
      const Line of_xs = grad(0);
      for (int r = 0; r < vectors; ++r) of_xs.add(r, own.of_x[r]);
      for_directions(input, [&](Index x1, Index x2, Index y1, Index y2) {
        const Line first = in(x1), of_first = out(y1), of_second = out(y2);
        const Line by_first = grad(x1), by_second = grad(x2);
        for (int r = 0; r < vectors; ++r) {
          const V g = of_second.load(r), bent = T(2) * g * own.bends[r] * first.load(r);
          by_first.add(r, of_first.load(r) * own.slopes[r] + bent);
          by_second.add(r, g * own.slopes[r]);
        }
      });
    });
    for (int field = 0; args_.grad_curves && field < field_count(curve.points); ++field) {
      fields_of<T>(args_, args_.grad_curves, input, output)[field * args_.outputs] += totals[field];
    }
  }

  // Adds a block's share to the gradients of the curve's fields. With ForRows it completes the
  // block.
  template <bool ForRows>
  static KSTGP_INLINE void add_fields(const Curve<T>& curve, Block& own, double* totals) {
    const V scale = scale_of(curve);
    V by_level(0), by_slope(0);
    for (int r = 0; r < own.vectors; ++r) {
      by_level += own.of_value[r];
      by_slope += own.of_value[r] * (own.x[r] - curve.centre[0]) + own.of_slope[r];
      if (!ForRows) continue;
      own.of_x[r] = own.of_value[r] * curve.slope, own.slopes[r] = curve.slope, own.bends[r] = V(0);
    }
    totals[kLevel] += sum_lanes(by_level), totals[kSlope] += sum_lanes(by_slope);
    totals[kCentres] -= sum_lanes(by_level * curve.slope);
    for (int j = 0; j < curve.points; ++j) {
      const V centre = curve.centre[j], weight = curve.weight[j];
      V by_weight(0), by_centre(0);
      for (int r = 0; r < own.vectors; ++r) {
        const CauchyJet<T> jet(scale, own.x[r] - centre);
        const V g0 = own.of_value[r], g1 = own.of_slope[r], g2 = own.of_bend[r];
        const V moved = g0 * jet.first + g1 * jet.second + g2 * jet.third;
        by_weight += g0 * jet.k + g1 * jet.first + g2 * jet.second, by_centre += moved;
        if (!ForRows) continue;
        own.of_x[r] += weight * moved;
        own.slopes[r] += weight * jet.first, own.bends[r] += weight * jet.second;
      }
      totals[kCentres + j] -= sum_lanes(weight * by_centre);
      totals[kCentres + curve.points + j] += sum_lanes(by_weight);
    }
  }

  const cpu::JetArgs& args_;
};

}  // namespace kstgp::KSTGP_TARGET
