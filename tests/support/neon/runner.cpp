// Runs the CPU driver's calls for remote.py, which cannot load another architecture's code.
// Each line of input is one call. Addresses are offsets into a file that both processes map.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <string>

#include "../../../csrc/cpu/driver.h"
#include "../../../csrc/cpu/tied/driver.h"

using namespace kstgp;

namespace {

Address arena;

template <class T = Index>
T next() {
  double value;
  std::cin >> value;
  return T(std::conditional_t<std::is_enum_v<T>, int, T>(value));
}

Address address() {
  const Address offset = next();
  return offset ? arena + offset : 0;
}

// The elements of a braced list are read in order.
Strided strided() { return {address(), next(), next(), next()}; }

SolveArgs solve_args() {
  return {next<Dtype>(), next(),    next(),    next<int>(), next<bool>(), next<double>(),
          strided(),     strided(), strided(), strided(),   strided(),    address(),
          address(),     address(), address(), address(),   address(),    address()};
}

EvaluateArgs evaluate_args() {
  return {next<Dtype>(), next<Layout>(), next<Method>(), next(),      next(),    next(),
          next(),        next<int>(),    address(),      address(),   address(), address(),
          address(),     next<bool>(),   next<bool>(),   next<int>(), address(), next<Base>()};
}

cpu::PatchAxis patch_axis() { return {next(), next(), next(), next()}; }
cpu::TiedTensors tied_tensors() { return {address(), address(), address(), address(), address()}; }

void tied(bool backward, int threads) {
  const cpu::TiedShape shape{next<Dtype>(),
                             next<bool>(),
                             next<cpu::FeatureSet>(),
                             next(),
                             next(),
                             next<int>(),
                             {next(), patch_axis(), patch_axis()},
                             next<int>()};
  const cpu::TiedTensors tensors = tied_tensors();
  const Address y = address();
  if (!backward) {
    cpu::tied_forward(shape, tensors, {}, y, 0, threads);
    return;
  }
  const cpu::TiedTensors grads = tied_tensors();
  cpu::tied_backward(shape, tensors, {}, y, grads, next<bool>(), 0, threads);
}

}  // namespace

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  arena =
      Address(mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  std::cout.precision(17);
  for (std::string call; std::cin >> call; std::cout << std::endl) {
    const int threads = next<int>();
    if (call == "solve") std::cout << cpu::solve(solve_args(), 0, threads);
    if (call == "solve_backward") cpu::solve_backward(solve_args(), 0, threads);
    if (call == "evaluate") cpu::evaluate(evaluate_args(), 0, threads);
    if (call == "evaluate_backward") cpu::evaluate_backward(evaluate_args(), 0, threads);
    if (call == "tied" || call == "tied_backward") tied(call != "tied", threads);
    if (call == "report_table") {
      const TableReport r = cpu::report_table(evaluate_args(), 0);
      for (const double field : {r.tabled_pairs, r.tabled_inputs, r.grid_nodes, r.outliers,
                                 r.sharp_neurons, r.exact_cost, r.table_cost}) {
        std::cout << field << ' ';
      }
    }
  }
}
