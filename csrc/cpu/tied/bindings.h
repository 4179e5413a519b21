// The tied layer's part of kstgp_fast._native. Its structs arrive as flat tuples.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "driver.h"

namespace kstgp::cpu {

template <class Struct, class Tuple>
Struct from_tuple(const Tuple& fields) {
  return std::apply([](auto... field) { return Struct{field...}; }, fields);
}

inline void bind_tied(pybind11::module_& module) {
  using Axis = std::array<Index, 4>;
  using Tensors = std::array<Address, 5>;
  using Source = std::tuple<Address, Address, Address, Address, bool, double>;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  pybind11::enum_<FeatureSet>(module, "FeatureSet")
      .value("all", FeatureSet::kAll)
      .value("all_but_one", FeatureSet::kAllButOne)
      .value("terms", FeatureSet::kTerms);
  pybind11::class_<TiedShape>(module, "TiedShape")
      .def(pybind11::init([](Dtype dtype, bool cauchy, FeatureSet set, Index images, Index outputs,
                             int points, Index channels, const Axis& down, const Axis& across,
                             int order) {
        const PatchGrid x{channels, from_tuple<PatchAxis>(down), from_tuple<PatchAxis>(across)};
        return TiedShape{dtype, cauchy, set, images, outputs, points, x, order};
      }));
  module.def(
      "cpu_tied",
      [](const TiedShape& shape, const Tensors& tensors, const Source& source, Address y,
         int instruction_set, int threads) {
        return tied_forward(shape, from_tuple<TiedTensors>(tensors),
                            from_tuple<BasisSource>(source), y, instruction_set, threads);
      },
      without_gil);
  module.def(
      "cpu_tied_backward",
      [](const TiedShape& shape, const Tensors& tensors, const Source& source, Address grad_y,
         const Tensors& grads, bool kernel_grads, int instruction_set, int threads) {
        tied_backward(shape, from_tuple<TiedTensors>(tensors), from_tuple<BasisSource>(source),
                      grad_y, from_tuple<TiedTensors>(grads), kernel_grads, instruction_set,
                      threads);
      },
      without_gil);
  module.def(
      "cpu_tied_members",
      [](const TiedShape& shape, Index members, const Tensors& tensors, Address y,
         int instruction_set, int threads) {
        tied_members(shape, members, from_tuple<TiedTensors>(tensors), y, instruction_set, threads);
      },
      without_gil);
  module.def(
      "cpu_tied_members_backward",
      [](const TiedShape& shape, Index members, const Tensors& tensors, Address grad_y,
         const Tensors& grads, bool kernel_grads, int instruction_set, int threads) {
        tied_members_backward(shape, members, from_tuple<TiedTensors>(tensors), grad_y,
                              from_tuple<TiedTensors>(grads), kernel_grads, instruction_set,
                              threads);
      },
      without_gil);
  module.def("cpu_jet", &evaluate_jet, without_gil);
}

}  // namespace kstgp::cpu
