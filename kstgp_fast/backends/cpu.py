"""The SIMD kernels of csrc/cpu, for one instruction set."""

import functools
import os

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import Neurons, Spec
from . import extension
from .base import MethodChoice
from .compiled import CompiledBackend
from .extension import native

INSTRUCTION_SET_VARIABLE = "KSTGP_FAST_INSTRUCTION_SET"


def instruction_sets() -> list[str]:
    """Those that were built and that this CPU runs, best first."""
    return [] if extension.failure else native.cpu_instruction_sets()


class CpuBackend(CompiledBackend):
    name = "cpu"
    most_kept_features = 1 << 20

    def __init__(self, instruction_set: str) -> None:
        super().__init__()
        self.instruction_set = instruction_set
        self._target = instruction_sets().index(instruction_set)

    def describe(self) -> str:
        threads = "OpenMP" if native.cpu_has_openmp() else "one thread (built without OpenMP)"
        return f"SIMD kernels, {self.instruction_set}, {threads}"

    def launch_solve(self, args: "native.SolveArgs", neurons: Neurons, backward: bool) -> None:
        if backward:
            native.cpu_solve_backward(args, self._target, torch.get_num_threads())
        elif not native.cpu_solve(args, self._target, torch.get_num_threads()):
            # The kernel spots a bad value for free; looking first would double a small call.
            checks.kernel_values(*neurons[2:])

    def launch_evaluate(self, args: "native.EvaluateArgs", x: Tensor, backward: bool) -> None:
        kernel = native.cpu_evaluate_backward if backward else native.cpu_evaluate
        kernel(args, self._target, torch.get_num_threads())

    def multiply_add_loop(self, steps: int) -> float:
        """Runs nothing but float32 multiply-adds on torch's threads, and returns their number."""
        return native.cpu_multiply_add_loop(steps, self._target, torch.get_num_threads())

    def choose_method(self, x: Tensor, neurons: Neurons, spec: Spec) -> MethodChoice:
        curves = self.solve(neurons, spec)
        if spec.method == "exact":
            return MethodChoice("exact", "it was asked for")
        if curves.dtype != torch.float32:
            return MethodChoice("exact", "a table cannot hold the tolerances of float64")
        x = self.readable(x, curves.dtype)
        args = self._evaluate_args("summed", spec.method, x, curves, None)
        report = native.cpu_report_table(args, self._target)
        (rows, inputs), outputs = x.shape, curves.shape[2]
        if not report.tabled_inputs:
            cause = "costs more than the exact kernel" if spec.method == "auto" else "has no use"
            return MethodChoice(
                "exact", f"a grid {cause} for these {rows} rows x {outputs} outputs"
            )
        share = report.tabled_pairs / (rows * inputs * outputs)
        nodes = report.grid_nodes / report.tabled_inputs
        reason = (
            f"grids of {nodes:.0f} nodes serve {share:.1%} of the (row, neuron) pairs, at an "
            f"estimated {report.table_cost / report.exact_cost:.2f} of the exact kernel's cost"
        )
        return MethodChoice(
            "table", reason, share, nodes, round(report.outliers), round(report.sharp_neurons)
        )


def why_missing(device: torch.device) -> str | None:
    return extension.failure if device.type == "cpu" else "it runs on CPU tensors only"


@functools.cache
def load(instruction_set: str | None = None) -> CpuBackend:
    usable, source = instruction_sets(), "instruction_set"
    if instruction_set is None:
        source = INSTRUCTION_SET_VARIABLE
        instruction_set = os.environ.get(source) or usable[0]
    checks.option(f"on this CPU, {source}", instruction_set, usable)
    return CpuBackend(instruction_set)
