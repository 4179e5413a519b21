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

struct TiedShape {
  Dtype dtype;
  bool cauchy;
  // An input's features are its `points` cardinal curves. Without this flag they are the terms of
  // those curves instead: 1, x - centre[0] and the `points` kernel values.
  bool cardinal;
  Index images, outputs;
  int points;
  PatchGrid x;

  __attribute__((always_inline)) Index inputs() const { return x.channels * x.taps(); }
  __attribute__((always_inline)) int features() const { return cardinal ? points : points + 2; }
};

// A tied layer's operands, or their gradients. Each is contiguous.
struct TiedTensors {
  Address x;             // [images, channels, height, width]
  Address basis;         // [inputs, fields, points]
  Address coefficients;  // [outputs, inputs, features]
  Address bias;          // [outputs]
};

// A tile's rows are patches, and y is [images, outputs, positions].
struct TiedKernels {
  SolveKernel solve, solve_backward;  // These serve SolveArgs that have no control_y.
  // It adds to y.
  void (*forward)(const TiedShape&, const TiedTensors&, Address y, Tile, ScratchBlock);
  // It sets the coefficients' gradient, and adds to the others.
  void (*backward)(const TiedShape&, const TiedTensors&, Address grad_y, const TiedTensors& grads,
                   bool kernel_grads, Tile, ScratchBlock);
  int vector_bytes;
};

}  // namespace kstgp::cpu
