// The solve with lanes along the inputs, where parameters of [outputs, inputs, points] lie in a
// row.
#pragma once

#include <initializer_list>

#include "cost.h"
#include "loops.h"
#include "transpose.h"

namespace kstgp::KSTGP_TARGET {

// Solves one output's neurons for a vector of inputs, and takes their gradients back.
template <template <class> class Policy, int Capacity, bool Fixed>
class FusedNeurons {
 public:
  using V = Vec<float>;
  static constexpr bool kCauchy = Policy<V>::kIsCauchy;
  static constexpr int kCapacity = Capacity;

  FusedNeurons(const LayerShape& shape, const LayerTensors& tensors)
      : shape_(shape), tensors_(tensors) {
    neuron_.runtime_points = shape.points;
  }

  // Spare lanes get a valid kernel and control values of zero, and so add nothing to the output.
  template <bool ForBackward>
  KSTGP_LOOP Curve<float> solve(Index output, Range inputs, bool for_kernel_grads) {
    // Unless `backward` will read it, the neuron is local, which lets it stay in registers.
    OwnNeuron local;
    OwnNeuron& neuron = ForBackward ? neuron_ : local;
    neuron.runtime_points = shape_.points;
    first_ = output * shape_.inputs + inputs.begin;
    count_ = inputs.size();
    read_points(tensors_.control_x, neuron.curve.centre);
    read_points(tensors_.control_y, neuron.value);
    neuron.curve.lengthscale = read(tensors_.lengthscale);
    neuron.curve.alpha = kCauchy ? V(1) : read(tensors_.alpha);
    neuron.noise = read(tensors_.noise);
    neuron.solve(shape_.linear_mean, shape_.gain, for_kernel_grads);
    poison_ += neuron.poison();
    return Curve<float>(neuron.curve, neuron.points(), kCauchy);
  }

  // Writes the gradients of the neurons that were solved last, given that of their curves.
  template <class Sums>
  KSTGP_LOOP void backward(const Sums& sums, const LayerTensors& grads, Index sample) {
    const Index first = sample * shape_.outputs * shape_.inputs + first_;
    // Each sample's gradients are a stream of their own, and there are too many for the hardware.
    if (sample + kSamplesAhead < shape_.samples) {
      prefetch_points(grads, first + kSamplesAhead * shape_.outputs * shape_.inputs);
    }
    CurveFields<V, Capacity> grad;
    copy_fields(sums, grad, neuron_.points());
    const V grad_noise =
        neuron_.backward(grad, shape_.linear_mean, shape_.gain, grads.lengthscale || grads.alpha);
    write_points(grads.control_x, first, grad.centre);
    write_points(grads.control_y, first, grad.weight);
    write(grads.lengthscale, first, grad.lengthscale);
    write(grads.alpha, first, grad.alpha);
    write(grads.noise, first, grad_noise);
  }

  // A square walks one stream for each output and tensor, which the hardware does not follow.
  KSTGP_INLINE void prefetch(Index output, Index input, const LayerTensors* grads) const {
    const Index first = output * shape_.inputs + input;
    prefetch_points(tensors_, first);
    if (grads) prefetch_points(*grads, first);
    for (const Address array : {tensors_.lengthscale, tensors_.alpha, tensors_.noise}) {
      if (array) __builtin_prefetch(pointer<float>(array) + first);
    }
  }

  // The work on one vector of neurons takes so long that the hardware does not read ahead. The
  // caller walks a chunk of inputs for one output after another.
  KSTGP_INLINE void prefetch_ahead(Index output, Range inputs, Range chunk,
                                   const LayerTensors* grads) const {
    Index ahead = inputs.begin + 2 * V::kSize;
    if (ahead >= chunk.end) ++output, ahead -= ceil_div(chunk.size(), V::kSize) * V::kSize;
    prefetch(output, ahead, grads);
  }

  bool all_were_valid() const { return sum_lanes(poison_) == 0; }

 private:
  using OwnNeuron = Neuron<V, Capacity, Fixed, InPlace, Policy>;
  static constexpr int kSamplesAhead = 4;

  KSTGP_INLINE void prefetch_points(const LayerTensors& own, Index first) const {
    const int points = neuron_.points();
    for (const Address array : {own.control_x, own.control_y}) {
      for (int k = 0; array && k < points * V::kSize; k += 16) {
        __builtin_prefetch(pointer<float>(array) + first * points + k);
      }
    }
  }

  KSTGP_INLINE V read(Address array) const {
    return V::load(pointer<float>(array) + first_, count_, 1);
  }

  KSTGP_INLINE void write(Address array, Index first, V value) const {
    if (array) value.store(pointer<float>(array) + first, count_);
  }

  // How many lanes of their k-th vector in memory these neurons' points fill.
  KSTGP_INLINE int filled(int k) const {
    return larger(smaller(count_ * Capacity - k * V::kSize, V::kSize), 0);
  }

  KSTGP_INLINE void read_points(Address array, V* target) const {
    const int points = neuron_.points();
    const float* source = pointer<float>(array) + first_ * points;
    if constexpr (Fixed) {
      if (count_ == V::kSize) return deinterleave6(source, target);
      V padded[Capacity];
      for (int k = 0; k < Capacity; ++k) padded[k] = V::load(source + k * V::kSize, filled(k));
      deinterleave6(padded->lanes(), target);
    } else {
      for (int j = 0; j < points; ++j) {
        target[j] = 0.0f;
        for (int lane = 0; lane < count_; ++lane)
          target[j].lanes()[lane] = source[lane * points + j];
      }
    }
  }

  KSTGP_INLINE void write_points(Address array, Index first, const V* source) const {
    if (!array) return;
    const int points = neuron_.points();
    float* target = pointer<float>(array) + first * points;
    if constexpr (Fixed) {
      if (count_ == V::kSize) return interleave6(source, target);
      V padded[Capacity];
      interleave6(source, padded->lanes());
      for (int k = 0; k < Capacity; ++k) padded[k].store(target + k * V::kSize, filled(k));
    } else {
      for (int lane = 0; lane < count_; ++lane) {
        for (int j = 0; j < points; ++j) target[lane * points + j] = source[j].lanes()[lane];
      }
    }
  }

  const LayerShape& shape_;
  const LayerTensors& tensors_;
  OwnNeuron neuron_;
  V poison_ = 0.0f;
  Index first_ = 0;
  int count_ = 0;
};

// Stores a tile's curves, or with `grads` takes their gradient back. Curves lie along the outputs,
// so each square of neurons is transposed on its way.
template <class Neurons>
bool solve_squares(const LayerShape& shape, const LayerTensors& tensors, Address curves,
                   const LayerTensors* grads, Tile tile, Scratch scratch) {
  using V = Vec<float>;
  Neurons neurons(shape, tensors);
  const int fields = field_count(shape.points);
  const Index input_stride = fields * shape.outputs;
  V* square = scratch.take<V>(fields * V::kSize);  // [fields, outputs], with lanes along the inputs
  for (int k = 0; k < fields * V::kSize; ++k) square[k] = 0.0f;
  for_pieces(tile.inputs, V::kSize, [&](Range inputs) {
    for_pieces(tile.outputs, V::kSize, [&](Range outputs) {
      float* corner = pointer<float>(curves) + inputs.begin * input_stride + outputs.begin;
      for (int field = 0; grads && field < fields; ++field) {
        transpose<false>(corner + field * shape.outputs, input_stride,
                         square[field * V::kSize].lanes(), V::kSize, inputs.size(), outputs.size());
      }
      for (int o = 0; o < outputs.size(); ++o) {
        if (outputs.begin + o + 2 < tile.outputs.end)
          neurons.prefetch(outputs.begin + o + 2, inputs.begin, grads);
        // The next transposes reach far apart: this square's stores, or the next one's loads.
        for (int field = 0; o < inputs.size() && field < fields; ++field) {
          prefetch_bytes(corner + o * input_stride + field * shape.outputs + (grads ? V::kSize : 0),
                         1);
        }
        // Stored curves may serve the kernel's gradients later.
        Curve<float> curve = grads ? neurons.template solve<true>(outputs.begin + o, inputs, true)
                                   : neurons.template solve<false>(outputs.begin + o, inputs, true);
        for_fields(
            shape.points,
            [&](int field, V& own) {
              V& stored = square[field * V::kSize + o];
              grads ? own = stored : stored = own;
            },
            curve);
        if (grads) neurons.backward(curve, *grads, 0);
      }
      for (int field = 0; !grads && field < fields; ++field) {
        transpose<false>(square[field * V::kSize].lanes(), V::kSize, corner + field * shape.outputs,
                         input_stride, outputs.size(), inputs.size());
      }
      for (int o = 0; !grads && tensors.bias && !inputs.begin && o < outputs.size(); ++o) {
        corner[o] += pointer<float>(tensors.bias)[outputs.begin + o];
      }
      cpu::report_progress(inputs.size() * outputs.size() * shape.points * shape.points);
    });
  });
  return neurons.all_were_valid();
}

inline bool solve_along_inputs(const LayerShape& shape, const LayerTensors& tensors, Address curves,
                               const LayerTensors* grads, Tile tile, cpu::ScratchBlock block) {
  const auto solve = shape.cauchy ? solve_squares<FusedNeurons<CauchyKernel, 6, true>>
                                  : solve_squares<FusedNeurons<Kernel, 6, true>>;
  return solve(shape, tensors, curves, grads, tile, Scratch(block));
}

}  // namespace kstgp::KSTGP_TARGET
