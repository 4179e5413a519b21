"""The SIMD kernels of csrc/cpu, for one instruction set."""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import Neurons, Spec, field_count
from . import extension
from .base import Grads, MethodChoice
from .compiled import CompiledBackend, address
from .extension import native

INSTRUCTION_SET_VARIABLE = "KSTGP_FAST_INSTRUCTION_SET"


def instruction_sets() -> list[str]:
    """Those that were built and that this CPU runs, best first."""
    return [] if extension.failure else native.cpu_instruction_sets()


class CpuBackend(CompiledBackend):
    name = "cpu"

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

    def plain_forward(
        self, x: Tensor, parameters: Sequence[Tensor], bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`forward` for the operands that shortcut.py accepts; also a tied layer's features."""
        (outputs, inputs, points), rows = parameters[1].shape, x.shape[0]
        tied = spec.layout == "tied"
        result = x.new_empty(inputs * points, rows) if tied else x.new_empty(rows, outputs)
        curves = x.new_empty(inputs, field_count(points), points if tied else outputs)
        call = self._plain_call(x, parameters, curves, spec, result)
        if not native.cpu_layer(*call, 0 if tied else address(bias)):
            checks.kernel_values(*parameters[2:])
        if not tied:
            return result, curves, None
        return torch.nn.functional.linear(result.T, parameters[1].flatten(1), bias), curves, result

    def plain_backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Sequence[Tensor],
        curves: Tensor,
        features: Tensor | None,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        """`backward` for `plain_forward`."""
        grad = grad.resolve_neg().contiguous()
        grads = [
            torch.empty_like(x) if wanted[0] else None,
            torch.empty_like(parameters[0]) if wanted[1] else None,
            torch.empty_like(parameters[1]) if wanted[2] else None,
            x.new_empty(grad.shape[1]) if wanted[6] else None,
        ]
        targets = [*map(address, grads)]
        if features is not None:
            if grads[2] is not None:
                torch.mm(grad.T, features.T, out=grads[2].flatten(1))
            if grads[3] is not None:
                torch.sum(grad, 0, out=grads[3])
            targets[2:] = 0, 0
            if any(targets):
                grad = torch.mm(parameters[1].flatten(1).T, grad.T, out=x.new_empty(features.shape))
        if any(targets):
            native.cpu_layer_backward(*self._plain_call(x, parameters, curves, spec, grad), targets)
        return [*grads[:3], None, None, None, grads[3]]

    def _plain_call(
        self, x: Tensor, parameters: Sequence[Tensor], curves: Tensor, spec: Spec, y: Tensor
    ) -> tuple[tuple[object, ...], int, int]:
        options = (
            self._methods[spec.method],
            spec.layout == "tied",
            spec.mean == "linear",
            spec.gain,
        )
        addresses = [*map(Tensor.data_ptr, (x, *parameters, curves, y))]
        layer = (x.shape[0], *parameters[1].shape, *options, addresses)
        return layer, self._target, torch.get_num_threads()

    def multiply_add_loop(self, steps: int) -> float:
        """Runs nothing but float32 multiply-adds on torch's threads, and returns their number."""
        return native.cpu_multiply_add_loop(steps, self._target, torch.get_num_threads())

    def choose_method(self, x: Tensor, curves: Tensor, spec: Spec) -> MethodChoice:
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
