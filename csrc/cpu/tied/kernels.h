// What each instruction set's tied object offers to the driver: serial passes over one tile.
#pragma once

#include "../kernels.h"

namespace kstgp::cpu {

// How patches of `size` pixels lie along one axis of an image.
struct PatchAxis {
  Index pixels, size, stride, dilation;

  __attribute__((always_inline)) Index positions() const {
    return (pixels - (size - 1) * dilation - 1) / stride + 1;
  }
};

// An array [images, channels, height, width], read as a matrix with one row for each patch and one
// column for each channel and tap. A plain matrix has images of one pixel.
struct PatchGrid {
  Index channels;
  PatchAxis down, across;

  __attribute__((always_inline)) Index pixels() const { return down.pixels * across.pixels; }
  __attribute__((always_inline)) Index taps() const { return down.size * across.size; }
  __attribute__((always_inline)) Index positions() const {
    return down.positions() * across.positions();
  }
};

// What an input gives to the products.
enum class FeatureSet {
  kAll,        // its cardinal curves
  kAllButOne,  // those less the middle one, which needs the linear mean; see left_out.h
  kTerms,      // the curves' terms: 1, x - centre[0] and the kernel values
};

static constexpr int left_out_curve(int curves) { return curves / 2; }

struct TiedShape {
  Dtype dtype;
  bool cauchy;
  FeatureSet set;
  Index images, outputs;
  int points;
  PatchGrid x;
  int order;  // Above 0, the features are derivatives. The set is then not kTerms.

  __attribute__((always_inline)) Index inputs() const { return x.channels * x.taps(); }
  // Both count for one input, and the coefficients for one output.
  __attribute__((always_inline)) int coefficients() const {
    return set == FeatureSet::kTerms ? points + 2 : points;
  }
  __attribute__((always_inline)) int features() const {
    return coefficients() - (set == FeatureSet::kAllButOne);
  }
};

// A tied layer's operands, or their gradients. Each is contiguous.
struct TiedTensors {
  Address x;             // [images, channels, height, width]
  Address basis;         // [inputs, fields, points]
  Address coefficients;  // [outputs, inputs, coefficients()]
  Address bias;          // [outputs]
  Address factors = 0;   // like x; they multiply a derivative's features, and have no gradient
};

// x is [terms, inputs, rows] and y is [terms, outputs, rows]. The terms are a value, its first
// derivative in each direction, and then its second. Unless x is mixed, each input is a direction
// and varies in no other, so x has three terms. The kernels add to their results.
struct JetArgs : EvaluateArgs {
  Index directions;
  bool is_mixed;
};
using JetKernel = void (*)(const JetArgs&, Range rows);

// A tile's rows are patches, and y is [images, outputs, positions].
struct TiedKernels {
  SolveKernel solve, solve_backward;  // These serve SolveArgs that have no control_y.
  // It adds to y.
  void (*forward)(const TiedShape&, const TiedTensors&, Address y, Tile, ScratchBlock);
  // It sets the coefficients' gradient, and adds to the others.
  void (*backward)(const TiedShape&, const TiedTensors&, Address grad_y, const TiedTensors& grads,
                   bool kernel_grads, Tile, ScratchBlock);
  EvaluateKernel features, features_backward;  // These serve the layout kFeatures.
  JetKernel jet, jet_backward;
  int vector_bytes;
};

}  // namespace kstgp::cpu
