// The exact method for few rows, with the solve fused in. Lanes run along the inputs, so parameters
// of [outputs, inputs, points] are read where they lie, and no curve is ever stored.
#pragma once

#include <type_traits>

#include "input_lanes.h"

namespace kstgp::KSTGP_TARGET {

// Some inputs' columns of an array [rows, inputs], packed as [vectors of inputs, rows].
class PackedColumns {
 public:
  using V = Vec<float>;

  PackedColumns(const LayerShape& shape, Range inputs, Scratch& scratch)
      : shape_(shape),
        inputs_(inputs),
        data_(scratch.take<V>(ceil_div(inputs.size(), V::kSize) * shape.rows)),
        largest_(scratch.take<V>(ceil_div(inputs.size(), V::kSize))) {}

  void read(Address array) const {
    pair_with(array,
              [](V& packed, const float* source, int lanes) { packed = V::load(source, lanes); });
    for_pieces(inputs_, V::kSize, [&](Range vector) {
      V largest(0);
      for (Index r = 0; r < shape_.rows; ++r)
        largest = at_least(magnitude(rows_of(vector)[r]), largest);
      largest_[place_of(vector)] = largest;
    });
  }

  // After `read`, this is the largest magnitude in each of a vector's columns.
  KSTGP_INLINE V largest_of(Range vector) const { return largest_[place_of(vector)]; }

  KSTGP_INLINE V* rows_of(Range vector) const { return data_ + place_of(vector) * shape_.rows; }

  // Calls visit(packed vector, its place in the array, lanes) for each.
  template <class Visit>
  KSTGP_INLINE void pair_with(Address array, Visit visit) const {
    for (Index r = 0; r < shape_.rows; ++r) {
      float* row = pointer<float>(array) + r * shape_.inputs;
      for_pieces(inputs_, V::kSize, [&](Range vector) {
        visit(rows_of(vector)[r], row + vector.begin, int(vector.size()));
      });
    }
  }

 private:
  KSTGP_INLINE Index place_of(Range vector) const {
    return (vector.begin - inputs_.begin) / V::kSize;
  }

  const LayerShape& shape_;
  Range inputs_;
  V *data_, *largest_;
};

// Calls visit(chunk, its columns of x, spare scratch) on chunks that stay in the level-2 cache.
template <class Visit>
KSTGP_INLINE void for_packed_chunks(const LayerShape& shape, Address x, Range inputs,
                                    Scratch all_scratch, Visit visit) {
  const Index size = larger((128 << 10) / kVectorBytes / shape.rows, 1) * kLanes<float>;
  for_pieces(inputs, size, [&](Range chunk) {
    Scratch scratch = all_scratch;
    const PackedColumns columns(shape, chunk, scratch);
    columns.read(x);
    visit(chunk, columns, scratch);
  });
}

// y[r, o] += sum over the tile's inputs of curve[o, i](x[r, i]). Each row has a vector of partial
// sums, whose lanes are added once for each output and chunk.
template <class Neurons>
bool few_rows_forward(const LayerShape& shape, const LayerTensors& tensors, Address y, Tile tile,
                      Scratch scratch) {
  using V = Vec<float>;
  Neurons neurons(shape, tensors);
  V* sums = scratch.take<V>(shape.rows);
  float* totals = scratch.take<float>(shape.rows);
  for_packed_chunks(shape, tensors.x, tile.inputs, scratch, [&](Range chunk, auto& x, Scratch) {
    for (Index output = tile.outputs.begin; output < tile.outputs.end; ++output) {
      for_pieces(chunk, V::kSize, [&](Range inputs) {
        neurons.prefetch_ahead(output, inputs, chunk, nullptr);
        const Curve<float> curve = neurons.template solve<false>(output, inputs, false);
        const Loops<float> loops(curve, x.largest_of(inputs));
        for_pieces({0, shape.rows}, kBlock, [&](Range block) {
          const Lines<float> own(sums + block.begin);
          const auto out =
              inputs.begin == chunk.begin ? Output<float>::set(own) : Output<float>::add(own);
          loops.values(x.rows_of(inputs) + block.begin, out, block.size());
        });
      });
      sum_lanes_of_each(sums, shape.rows, totals);
      const float bias = tensors.bias && !chunk.begin ? pointer<float>(tensors.bias)[output] : 0;
      float* column = pointer<float>(y) + output;
      for (Index r = 0; r < shape.rows; ++r) column[r * shape.outputs] += totals[r] + bias;
      cpu::report_progress((shape.rows + 16) * chunk.size() * shape.points);
    }
  });
  return neurons.all_were_valid();
}

// For a vector of curves, calls visit(sample, the gradient of their fields), and adds to grad_x.
template <int MostPoints, class Visit>
KSTGP_INLINE void for_sample_gradients(const LayerShape& shape, const Curve<float>& curve,
                                       const Loops<float>& loops, const Vec<float>* x,
                                       const Vec<float>* g, Vec<float>* grad_x, bool kernel_grads,
                                       Visit visit) {
  const Index rows = shape.rows / shape.samples;
  if (rows == 1 && shape.samples > 1 && shape.samples <= kBlock && !kernel_grads) {
    return loops.with_policy([&](const auto& policy) {
      for_row_gradients<MostPoints>(policy, curve, x, g, grad_x, shape.samples, visit);
    });
  }
  for (Index sample = 0; sample < shape.samples; ++sample) {
    GradientSum<float> sum(shape.points);
    for_pieces({sample * rows, (sample + 1) * rows}, kBlock, [&](Range block) {
      sum.add([&](Fields<float>& sums) {
        loops.gradient<RowResult::kGradient>(x + block.begin, g + block.begin,
                                             Output<float>::add(grad_x + block.begin), block.size(),
                                             kernel_grads, sums);
      });
    });
    visit(sample, sum.total);
  }
}

// Sets the gradients of the tile's neurons, and adds to that of x.
template <class Neurons>
void few_rows_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y,
                       const LayerTensors& grads, Tile tile, Scratch scratch) {
  using V = Vec<float>;
  Neurons neurons(shape, tensors);
  V* g = scratch.take<V>(shape.rows);
  const bool kernel_grads = grads.lengthscale || grads.alpha;
  for_packed_chunks(
      shape, tensors.x, tile.inputs, scratch, [&](Range chunk, auto& x, Scratch spare) {
        const PackedColumns grad_x(shape, chunk, spare);
        grad_x.pair_with(tensors.x, [](V& packed, float*, int) { packed = 0.0f; });
        for (Index output = tile.outputs.begin; output < tile.outputs.end; ++output) {
          const float* column = pointer<float>(grad_y) + output;
          for (Index r = 0; r < shape.rows; ++r) g[r] = column[r * shape.outputs];
          for_pieces(chunk, V::kSize, [&](Range inputs) {
            neurons.prefetch_ahead(output, inputs, chunk, &grads);
            const Curve<float> curve =
                neurons.template solve<true>(output, inputs, kernel_grads || grads.noise);
            for_sample_gradients<Neurons::kCapacity>(
                shape, curve, Loops<float>(curve, x.largest_of(inputs)), x.rows_of(inputs), g,
                grad_x.rows_of(inputs), kernel_grads, [&](Index sample, const auto& sums) {
                  if (grads.bias && !inputs.begin) {
                    pointer<float>(grads.bias)[sample * shape.outputs + output] =
                        sums.level.lanes()[0];
                  }
                  neurons.backward(sums, grads, sample);
                });
          });
          cpu::report_progress((shape.rows + 16) * chunk.size() * shape.points);
        }
        if (!grads.x) return;
        grad_x.pair_with(grads.x,
                         [](V& packed, float* target, int lanes) { packed.add_to(target, lanes); });
      });
}

// Calls visit(a null pointer to the FusedNeurons that suit the layer).
template <class Visit>
KSTGP_INLINE auto with_fused_neurons(const LayerShape& shape, Visit visit) {
  const auto run = [&](auto* six, auto* any) {
    return shape.points == 6 ? visit(six) : visit(any);
  };
  if (shape.cauchy) {
    return run(static_cast<FusedNeurons<CauchyKernel, 6, true>*>(nullptr),
               static_cast<FusedNeurons<CauchyKernel, kMostFusedPoints, false>*>(nullptr));
  }
  return run(static_cast<FusedNeurons<Kernel, 6, true>*>(nullptr),
             static_cast<FusedNeurons<Kernel, kMostFusedPoints, false>*>(nullptr));
}

inline bool fused_forward(const LayerShape& shape, const LayerTensors& tensors, Address y,
                          Tile tile, cpu::ScratchBlock block) {
  return with_fused_neurons(shape, [&](auto* neurons) {
    using Neurons = std::remove_pointer_t<decltype(neurons)>;
    return few_rows_forward<Neurons>(shape, tensors, y, tile, Scratch(block));
  });
}

inline void fused_backward(const LayerShape& shape, const LayerTensors& tensors, Address grad_y,
                           const LayerTensors& grads, Tile tile, cpu::ScratchBlock block) {
  with_fused_neurons(shape, [&](auto* neurons) {
    using Neurons = std::remove_pointer_t<decltype(neurons)>;
    few_rows_backward<Neurons>(shape, tensors, grad_y, grads, tile, Scratch(block));
  });
}

}  // namespace kstgp::KSTGP_TARGET
