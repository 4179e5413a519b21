// Defines the module kstgp_fast._cuda. It is apart from _native, so that the CPU kernels never
// depend on CUDA, and takes the argument structs that _native registers.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>

#include <tuple>

#include "driver.h"

namespace py = pybind11;
using namespace kstgp;

namespace {

using ContextTuple = std::tuple<int, Address, int, Index, std::function<Address(Index)>>;

gpu::Context context(const ContextTuple& fields) {
  return std::apply([](const auto&... field) { return gpu::Context{field...}; }, fields);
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
  module.def("special_function_loop", [](int steps, const ContextTuple& where) {
    return gpu::special_function_loop(steps, context(where));
  });
}
