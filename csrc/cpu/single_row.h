// The forward pass of solved curves for one row, as a served model runs it. Nothing is worth
// preparing for one value of x, so each curve is read in place and the sums stay in registers.
#pragma once

#include "fitted_loops.h"

namespace kstgp::KSTGP_TARGET {

inline bool is_single_row(const EvaluateArgs& args) {
  return args.rows == 1 && args.layout == Layout::kSummed && !args.order;
}

// One input's vector of curves at x. Their fields lie `stride` elements apart.
template <class T>
KSTGP_INLINE Vec<T> curves_at(const EvaluateArgs& args, Vec<T> x, const T* fields, Index stride) {
  using V = Vec<T>;
  const int points = args.points;
  const auto load = [=](int field) { return V::load(fields + field * stride); };
  V sum = load(kLevel) + load(kSlope) * (x - load(kCentres));
  if (args.cauchy) {
    const auto kernel = CauchyKernel<V>::from(load(kLengthscale), V(1));
    for (int j = 0; j < points; ++j) {
      sum += load(kCentres + points + j) * kernel.value(x - load(kCentres + j));
    }
    return sum;
  }
  with_fitted_policy(Kernel<V>::from(load(kLengthscale), load(kAlpha)), [&](const auto& policy) {
    // Points go together, since one alone would wait on its own results.
    for_packs<6>(
        points, KSTGP_PACK_LAMBDA(first, parts) {
          const auto kernel = repeat<parts.kCount>(policy);
          Vec<T, parts.kCount> distance, weight;
          KSTGP_UNROLL for (int k = 0; k < parts.kCount; ++k) {
            distance.part[k] = (x - load(kCentres + first + k)).part[0];
            weight.part[k] = load(kCentres + points + first + k).part[0];
          }
          sum += dot_parts(weight, kernel.from_log(kernel.log_base(distance)));
        });
  });
  return sum;
}

template <class T>
KSTGP_LOOP void single_row_forward(const EvaluateArgs& args, Tile tile) {
  using V = Vec<T>;
  // Before this input, a whole vector can be read from any field. Its spare lanes are dropped.
  const Index last_inputs = ceil_div(kLanes<T>, field_count(args.points) * args.outputs);
  const Index first_partial = args.inputs - last_inputs;
  V padded[field_count(kMaxPoints)];
  // The sums of a block of inputs are short, and its curves are few enough streams to prefetch.
  for_pieces(tile.inputs, 8, [&](Range inputs) {
    for_pieces(tile.outputs, kLanes<T>, [&](Range outputs) {
      V sum(0);
      for (Index input = inputs.begin; input < inputs.end; ++input) {
        const T* fields = fields_of<T>(args, args.curves, input, outputs.begin);
        Index stride = args.outputs;
        if (outputs.size() < kLanes<T> && input >= first_partial) {
          for (int field = 0; field < field_count(args.points); ++field) {
            padded[field] = V::load(fields + field * stride, outputs.size(), 1);
          }
          fields = padded->lanes(), stride = kLanes<T>;
        }
        sum += curves_at(args, V(pointer<T>(args.x)[input]), fields, stride);
      }
      sum.add_to(pointer<T>(args.y) + outputs.begin, outputs.size());
    });
    cpu::report_progress(inputs.size() * tile.outputs.size() * args.points);
  });
}

}  // namespace kstgp::KSTGP_TARGET
