// The plain structs that cross from Python to the kernels. Python checks every shape first.
#pragma once

#include <cstdint>

namespace kstgp {

using Index = std::int64_t;
using Address = std::uintptr_t;  // Tensor.data_ptr(); 0 marks a result that nobody asked for.

constexpr int kMaxPoints = 64;

enum class Dtype { kFloat32, kFloat64 };
static constexpr Index element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 8; }

// A solved layer is one "curves" array [inputs, field_count(points), outputs]. Its fields are
// these four, then the centres, then the weights:
//   curve(x) = level + slope (x - centre[0]) + sum_j weight[j] k(x, centre[j])
enum Field { kLevel, kSlope, kLengthscale, kAlpha, kCentres };
constexpr int field_count(int points) { return kCentres + 2 * points; }

// A parameter [outputs, inputs] or [outputs, inputs, points]. A stride of 0 broadcasts.
struct Strided {
  Address data;
  Index output_stride, input_stride, point_stride;
};

struct SolveArgs {
  Dtype dtype;
  Index outputs, inputs;
  int points;
  bool linear_mean;
  double gain;  // multiplies control_y
  // Without control_y's data, output o has row o of the identity: these are a tied layer's basis.
  // Without alpha's data, the kernel is Cauchy's: alpha is 1.
  Strided control_x, control_y, lengthscale, alpha, noise;
  Address bias;    // [outputs], or 0; the forward adds it to the first input's levels
  Address curves;  // [inputs, fields, outputs]: the forward's result, or the backward's gradient
  // Backward only, contiguous. For a basis the CPU gives their sums over the outputs.
  Address grad_control_x, grad_control_y;            // [outputs, inputs, points]
  Address grad_lengthscale, grad_alpha, grad_noise;  // [outputs, inputs]
};

enum class Layout {
  kSummed,    // x [rows, inputs] -> y [rows, outputs]
  kChannels,  // x and y [rows / inner, outputs, inner]; inputs = 1
  kFeatures,  // x [rows, inputs] -> y [inputs, outputs, rows]; the curves of an input share their
              // centres and kernel
};

enum class Method { kExact, kTable, kAuto };

// A fixed function of x, which the layout kChannels adds to its curves at order 0.
enum class Base { kNone, kIdentity, kRelu, kGelu, kGeluTanh, kSilu, kTanh };

// Every array is contiguous.
struct EvaluateArgs {
  Dtype dtype;
  Layout layout;
  Method method;
  Index rows, inputs, outputs, inner;
  int points;
  Address x;
  Address curves;  // [inputs, fields, outputs]
  Address y;       // the forward's result, or the backward's incoming gradient
  // Backward only.
  Address grad_x;       // like x
  Address grad_curves;  // like curves
  bool kernel_grads;    // false leaves the gradients of kLengthscale and kAlpha at zero
  bool cauchy;          // Every alpha is 1, which a backend may use or ignore.
  // With an order above 0 the curves' derivatives of that order stand in for the curves, and
  // kernel_grads is false. A summed layer's may be multiplied by row_factors, which are like x.
  // grad_x then leaves those factors out.
  int order = 0;
  Address row_factors = 0;
  Base base = Base::kNone;
  // These are for the CPU's table. A grid that serves both passes can be kept from one to the
  // other, in `plans`. The driver gives each thread its own part of that memory.
  bool plans_both_passes = false;
  Address plans = 0;
  Index plan_bytes = 0;
};

// What a whole pass of a layer needs besides its tensors. The fields are as above.
struct LayerShape {
  Dtype dtype;
  Layout layout;
  Method method;
  bool cauchy;
  Index rows, inputs, outputs, inner;
  int points;
  bool linear_mean;
  double gain;
  Base base = Base::kNone;
  // The rows are so many equal runs, and a fused backward gives each its own parameter gradients.
  Index samples = 1;
};

static constexpr EvaluateArgs evaluate_args(const LayerShape& shape, Address x, Address curves,
                                            Address y) {
  return {shape.dtype,
          shape.layout,
          shape.method,
          shape.rows,
          shape.inputs,
          shape.outputs,
          shape.inner,
          shape.points,
          x,
          curves,
          y,
          0,
          0,
          false,
          shape.cauchy,
          0,
          0,
          shape.base,
          true};
}

// A layer's operands, or their gradients. Each is contiguous and has its full shape.
struct LayerTensors {
  Address x, control_x, control_y, lengthscale, alpha, noise, bias;
};

// What the table method does with one call's forward pass. Costs are in vectors of kernel values.
struct TableReport {
  double tabled_pairs;  // (row, neuron) pairs served by interpolation
  double tabled_inputs, grid_nodes, outliers, sharp_neurons;
  double exact_cost, table_cost;
};

}  // namespace kstgp
