// Defines the module kstgp_fast._cuda. It is apart from _native, so that the CPU kernels never
// depend on CUDA, and takes the argument structs that _native registers.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "features.h"

namespace py = pybind11;
using namespace kstgp;

namespace {

using ContextTuple = std::tuple<int, Address, int, Index, std::function<Address(Index)>>;

gpu::Context context(const ContextTuple& fields) {
  return std::apply([](const auto&... field) { return gpu::Context{field...}; }, fields);
}

gpu::FeatureShape feature_shape(bool is_float64, const std::array<int, 2>& storages,
                                const std::array<Index, 3>& sizes, const std::array<int, 5>& counts,
                                bool cauchy, bool linear_mean, double gain,
                                const std::array<Index, 10>& patches) {
  const auto& [inputs, outputs, width] = sizes;
  const auto& [points, curves, order, columns, weight_columns] = counts;
  return {is_float64 ? Dtype::kFloat64 : Dtype::kFloat32,
          gpu::Storage(storages[0]),
          gpu::Storage(storages[1]),
          inputs,
          outputs,
          width,
          points,
          curves,
          order,
          columns,
          weight_columns,
          cauchy,
          linear_mean,
          gain,
          std::apply([](auto... step) { return gpu::PatchSteps{step...}; }, patches)};
}

// These launches allocate nothing, so their context is only the device and the stream.
using Queue = std::pair<int, Address>;

void features(const gpu::FeatureShape& shape,
              const std::tuple<Address, Address, Address, Address, Address, Address, Index, Index,
                               int, bool, bool>& fields,
              bool backward, Queue queue) {
  const auto& [x, basis, factors, matrix, grad_x, partials, rows, block_rows, storage, kernel_grads,
               remakes] = fields;
  const gpu::FeatureArgs args{x,
                              basis,
                              factors,
                              matrix,
                              grad_x,
                              partials,
                              rows,
                              block_rows,
                              gpu::Storage(storage),
                              kernel_grads,
                              remakes};
  gpu::features(shape, args, backward, {queue.first, queue.second, 0, 0, {}});
}

void feature_ends(const gpu::FeatureShape& shape, const std::array<Address, 12>& fields,
                  bool backward, Queue queue) {
  const auto& [control_x, lengthscale, alpha, noise, basis, control_y, bias, weights, totals,
               grad_control_x, count, storage] = fields;
  const gpu::EndArgs args{control_x, lengthscale,    alpha,      noise,
                          basis,     control_y,      bias,       weights,
                          totals,    grad_control_x, int(count), gpu::Storage(storage)};
  gpu::feature_ends(shape, args, backward, {queue.first, queue.second, 0, 0, {}});
}

}  // namespace

PYBIND11_MODULE(KSTGP_MODULE, module) {
  // A launch blocks while the stream's queue is full.
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.attr("architectures") = KSTGP_ARCHITECTURES;
  module.def("why_unusable", &gpu::why_unusable);
  module.def(
      "solve",
      [](const SolveArgs& args, bool backward, const ContextTuple& where) {
        gpu::solve(args, backward, context(where));
      },
      without_gil);
  module.def(
      "evaluate",
      [](const EvaluateArgs& args, int storage, bool backward, const ContextTuple& where) {
        gpu::evaluate(args, gpu::Storage(storage), backward, context(where));
      },
      without_gil);
  module.def(
      "summed_layer",
      [](const SolveArgs& neurons, const EvaluateArgs& args, int storage, bool backward,
         const ContextTuple& where) {
        gpu::summed_layer(neurons, args, gpu::Storage(storage), backward, context(where));
      },
      without_gil);
  py::class_<gpu::FeatureShape>(module, "FeatureShape", py::module_local())
      .def(py::init(&feature_shape))
      .def("fuses_solve", &gpu::fuses_solve)
      .def("is_one_pass", &gpu::is_one_pass);
  module.def("features", &features, without_gil);
  module.def("feature_ends", &feature_ends, without_gil);
  module.def("special_function_loop", [](int steps, const ContextTuple& where) {
    return gpu::special_function_loop(steps, context(where));
  });
}
