// A tied layer's four launches. kstgp_fast/backends/gpu/launches.py describes them and the arrays.
#pragma once

#include "driver.h"

namespace kstgp::gpu {

// Where x lies in images. Without positions, it is a matrix.
struct PatchSteps {
  Index positions, positions_across, by_image, by_down, by_across;
  Index taps, taps_across, by_channel, by_tap_down, by_tap_across;
};

struct FeatureShape {
  Dtype dtype;
  Storage x_storage, matrix_storage;
  Index inputs, outputs, width;
  int points, curves, order;
  int columns, weight_columns;  // A block takes so many inputs side by side.
  bool cauchy, linear_mean;
  double gain;
  PatchSteps patches;
};

struct FeatureArgs {
  Address x, basis, factors, matrix, grad_x, partials;
  Index rows, block_rows;
  Storage grad_x_storage;
  bool kernel_grads, remakes;
};

// For the last launch, the basis is its gradient's partial sums, and the next three are gradients.
struct EndArgs {
  Address control_x, lengthscale, alpha, noise;
  Address basis, control_y, bias, weights;
  Address totals, grad_control_x;
  int partial_count;
  Storage weight_storage;
};

bool fuses_solve(const FeatureShape& shape);
bool is_one_pass(const FeatureShape& shape);

void features(const FeatureShape& shape, const FeatureArgs& args, bool backward,
              const Context& context);
void feature_ends(const FeatureShape& shape, const EndArgs& args, bool backward,
                  const Context& context);

}  // namespace kstgp::gpu
