// The module kstgp_fast._native. It does not link libtorch: tensors arrive as addresses.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "args.h"
#include "cpu/driver.h"
#include "cpu/interruption.h"
#include "cpu/tied/bindings.h"

namespace py = pybind11;
using namespace kstgp;

namespace {

using StridedTuple = std::tuple<Address, Index, Index, Index>;

Strided strided(const StridedTuple& fields) {
  return std::apply([](auto... field) { return Strided{field...}; }, fields);
}

SolveArgs solve_args(Dtype dtype, Index outputs, Index inputs, int points, bool linear_mean,
                     double gain, const std::array<StridedTuple, 5>& parameters, Address bias,
                     Address curves, const std::array<Address, 5>& grads) {
  const auto& [x, y, lengthscale, alpha, noise] = parameters;
  return {dtype,          outputs,        inputs,
          points,         linear_mean,    gain,
          strided(x),     strided(y),     strided(lengthscale),
          strided(alpha), strided(noise), bias,
          curves,         grads[0],       grads[1],
          grads[2],       grads[3],       grads[4]};
}

using Addresses = std::array<Address, 7>;

LayerTensors tensors(const Addresses& addresses) {
  return std::apply([](auto... address) { return LayerTensors{address...}; }, addresses);
}

using KeptTuple = std::tuple<Address, Address, Index>;

cpu::Kept kept_from(const KeptTuple& fields) {
  return std::apply([](auto... field) { return cpu::Kept{field...}; }, fields);
}

bool layer_forward(const LayerShape& shape, const Addresses& operands, Address y,
                   const KeptTuple& kept, int instruction_set, int threads) {
  return cpu::layer_forward(shape, tensors(operands), y, kept_from(kept), instruction_set, threads);
}

void layer_backward(const LayerShape& shape, const Addresses& operands, Address grad_y,
                    const KeptTuple& kept, const Addresses& grads, int instruction_set,
                    int threads) {
  cpu::layer_backward(shape, tensors(operands), grad_y, kept_from(kept), tensors(grads),
                      instruction_set, threads);
}

void layer_sample_backward(const LayerShape& shape, Index samples, const Addresses& operands,
                           Address grad_y, const Addresses& grads, int instruction_set,
                           int threads) {
  cpu::layer_sample_backward(shape, samples, tensors(operands), grad_y, tensors(grads),
                             instruction_set, threads);
}

unsigned long main_thread;

// Python runs signal handlers in its main thread alone, so other threads need not take the GIL.
void check_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::object thread = py::module_::import("threading").attr("main_thread")();
  main_thread = thread.attr("ident").cast<unsigned long>();
  cpu::check_signals = check_signals;

  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float64", Dtype::kFloat64);
  py::enum_<Layout>(module, "Layout")
      .value("summed", Layout::kSummed)
      .value("channels", Layout::kChannels)
      .value("features", Layout::kFeatures);
  py::enum_<Method>(module, "Method")
      .value("exact", Method::kExact)
      .value("table", Method::kTable)
      .value("auto", Method::kAuto);
  py::enum_<Base>(module, "Base")
      .value("none", Base::kNone)
      .value("identity", Base::kIdentity)
      .value("relu", Base::kRelu)
      .value("gelu", Base::kGelu)
      .value("gelu_tanh", Base::kGeluTanh)
      .value("silu", Base::kSilu)
      .value("tanh", Base::kTanh);

  py::class_<SolveArgs>(module, "SolveArgs").def(py::init(&solve_args));
  py::class_<EvaluateArgs>(module, "EvaluateArgs")
      .def(py::init<Dtype, Layout, Method, Index, Index, Index, Index, int, Address, Address,
                    Address, Address, Address, bool, bool, int, Address, Base>());
  py::class_<LayerShape>(module, "LayerShape")
      .def(py::init<Dtype, Layout, Method, bool, Index, Index, Index, Index, int, bool, double,
                    Base>());
  py::class_<TableReport>(module, "TableReport")
      .def_readonly("tabled_pairs", &TableReport::tabled_pairs)
      .def_readonly("tabled_inputs", &TableReport::tabled_inputs)
      .def_readonly("grid_nodes", &TableReport::grid_nodes)
      .def_readonly("outliers", &TableReport::outliers)
      .def_readonly("sharp_neurons", &TableReport::sharp_neurons)
      .def_readonly("exact_cost", &TableReport::exact_cost)
      .def_readonly("table_cost", &TableReport::table_cost);

  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("cpu_instruction_sets", &cpu::instruction_sets);
  module.def("cpu_has_openmp", &cpu::has_openmp);
  module.def("cpu_solve", &cpu::solve, without_gil);
  module.def("cpu_solve_backward", &cpu::solve_backward, without_gil);
  module.def("cpu_evaluate", &cpu::evaluate, without_gil);
  module.def("cpu_evaluate_backward", &cpu::evaluate_backward, without_gil);
  module.def("cpu_evaluate_members", &cpu::evaluate_members, without_gil);
  module.def("cpu_may_table", &cpu::may_table);
  module.def("cpu_fuses", &cpu::fuses);
  module.def("cpu_solves_along_inputs", &cpu::solves_along_inputs);
  module.def("cpu_layer", &layer_forward, without_gil);
  module.def("cpu_layer_backward", &layer_backward, without_gil);
  module.def("cpu_layer_sample_backward", &layer_sample_backward, without_gil);
  cpu::bind_tied(module);
  module.def("cpu_report_table", &cpu::report_table, without_gil);
  module.def("cpu_multiply_add_loop", &cpu::multiply_add_loop, without_gil);
}
