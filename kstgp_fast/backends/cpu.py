"""The SIMD kernels of csrc/cpu, for one instruction set."""

import functools
import math
import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks, convolution
from .._core.curves import Grads, Patches, Solved, Spec, WantedGradients
from .._core.neurons import Neurons, Parameters
from . import cpu_autocast, cpu_layer, cpu_tied, extension
from .base import MethodChoice, WholePass, empty_gradients
from .compiled import CompiledBackend, address, dense
from .extension import native
from .reference import REFERENCE

INSTRUCTION_SET_VARIABLE = "KSTGP_FAST_INSTRUCTION_SET"

# These are in units of a table's work for one row and neuron: for cutting out one element of a
# patch and finding its cell, and for shifting one tap's share of an output.
_CELL_COST, _SHIFT_COST = 36, 6
# The fused pass solves once for each row, and the steps for each sample.
_MOST_TIED_SAMPLE_ROWS = 8
_FEWEST_PIXEL_ROWS = 256  # Fewer rows seldom pay for a table.


def instruction_sets() -> list[str]:
    """Those that were built and that this CPU runs, best first."""
    return [] if extension.failure else native.cpu_instruction_sets()


def _pixels_are_cheaper(x_shape: torch.Size, all_outputs: int, patches: Patches) -> bool:
    """Whether a table gains by finding each pixel's cell once, for all the taps.

    It pays for that with the pixels near the edge, whose other taps lie outside the result.
    """
    images, all_channels, *size = x_shape
    (down, across), taps = patches.positions(*size), patches.height * patches.width
    # A pixel that no patch holds must not reach the gradients, since it may be NaN.
    holds_all = down >= patches.dilation_down and across >= patches.dilation_across
    if not holds_all or patches.stride_down > 1 or patches.stride_across > 1:
        return False
    if taps == 1 or images * down * across < _FEWEST_PIXEL_ROWS:
        return False
    channels, outputs = all_channels // patches.groups, all_outputs // patches.groups
    per_patch = channels * (outputs + _CELL_COST)
    per_pixel = channels * (outputs + _CELL_COST / taps) + _SHIFT_COST * outputs
    return size[0] * size[1] * per_pixel < down * across * per_patch


class CpuBackend(CompiledBackend):
    """It makes one native call for each pass, since in a small layer Python is the main cost."""

    name = "cpu"
    fuses_tied_derivatives = fuses_jets = True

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

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        if spec.layout != "tied":
            return super().solve_backward(grad_curves, neurons, spec, wanted)
        # The kernel adds up the gradients of an input's cardinal curves.
        grads, grad_curves = empty_gradients(grad_curves[..., :1], wanted), grad_curves.contiguous()
        args = self._solve_args(neurons, spec, grad_curves, 0, [*map(address, grads)])
        self.launch_solve(args, neurons, True)
        return grads

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        shape, own = (basis.shape[0], basis.shape[2], x.shape[0]), spec._replace(layout="features")
        return self._forward(own, x.contiguous(), basis, shape, factors)

    def features_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        own = spec._replace(layout="features")
        return self.evaluate_backward(grad, x, basis, own, wanted, factors)

    def _tied_call(self, x: Tensor, control_y: Tensor, spec: Spec) -> cpu_tied.TiedCall | None:
        return cpu_tied.tied_call(spec, x.shape, control_y.shape, control_y.dtype, self._target)

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        if spec.patches is None and cpu_autocast.serves(x.shape[0], control_y, spec):
            return cpu_autocast.tied(self, x, basis, control_y, bias, spec)
        if (call := self._tied_call(x, control_y, spec)) is None:
            return REFERENCE.tied(x, basis, control_y, bias, spec)
        return call.output(x, basis, control_y, bias, None)

    def tied_derivative(
        self, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, factors: Tensor
    ) -> Tensor:
        if (call := self._tied_call(x, control_y, spec)) is None:
            return x.new_zeros(x.shape[0], control_y.shape[0])
        return call.output(x, basis, control_y, None, factors)

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        if spec.patches is None and cpu_autocast.serves(x.shape[0], control_y, spec):
            return cpu_autocast.tied_backward(self, grad, x, basis, control_y, spec, wanted)
        return self.tied_derivative_backward(grad, x, basis, control_y, spec, wanted)

    def tied_derivative_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        if (call := self._tied_call(x, control_y, spec)) is None:
            pairs = zip((x, basis, control_y), (*wanted[:2], wanted.control_y), strict=True)
            return [tensor.new_zeros(tensor.shape) if want else None for tensor, want in pairs]
        return call.gradients(grad, x, basis, control_y, wanted, factors)

    def jet(self, terms: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        terms, curves = terms.contiguous(), curves.contiguous()
        directions = len(terms) // 2 if spec.is_mixed else len(curves)
        y = terms.new_zeros(1 + 2 * directions, curves.shape[2], terms.shape[2])
        args = self._evaluate_args(spec, terms.transpose(0, 2), curves, y)
        native.cpu_jet(args, directions, spec.is_mixed, False, *self._team())
        return y

    def jet_backward(
        self, grad: Tensor, terms: Tensor, curves: Tensor, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        grad, terms, curves = grad.contiguous(), terms.contiguous(), curves.contiguous()
        of_terms = torch.zeros_like(terms) if wanted[0] else None
        of_curves = torch.empty_like(curves) if wanted[1] else None
        args = self._evaluate_args(spec, terms.transpose(0, 2), curves, grad, of_terms, of_curves)
        native.cpu_jet(args, len(grad) // 2, spec.is_mixed, True, *self._team())
        return [of_terms, of_curves]

    def members(self, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
        rows, curves = dense(x, solved.curves.dtype), solved.curves.contiguous()
        if solved.coefficients is None:
            y = rows.new_empty(*x.shape[:2], curves.shape[2])
            args = self._evaluate_args(spec, rows, curves, y)
            native.cpu_evaluate_members(args, len(x), False, *self._team())
        elif call := self._members_call(x, solved, spec):
            y = call.members(rows, curves, solved.coefficients)
        else:
            return super().members(x, solved, spec)
        return y.to(x.dtype)

    def members_backward(
        self, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
    ) -> Grads:
        grad, rows, curves = (dense(t, solved.curves.dtype) for t in (grad, x, solved.curves))
        if solved.coefficients is None:
            grads = [
                torch.empty_like(rows) if wanted.x else None,
                torch.empty_like(curves) if wanted.curves else None,
                None,
            ]
            args = self._evaluate_args(spec, rows, curves, grad, grads[0], grads[1], wanted.kernel)
            native.cpu_evaluate_members(args, len(x), True, *self._team())
        elif call := self._members_call(x, solved, spec):
            grads = call.members_backward(grad, rows, curves, solved.coefficients, wanted)
        else:
            return super().members_backward(grad, x, solved, spec, wanted)
        return [None if grads[0] is None else grads[0].to(x.dtype), *grads[1:]]

    def _members_call(self, x: Tensor, solved: Solved, spec: Spec) -> cpu_tied.TiedCall | None:
        """One tied member's call, where that takes the basis and the coefficients as they are."""
        if solved.coefficients is None or solved.slopes is not None:
            return None
        call = self._tied_call(x[0], solved.coefficients[:, : x.shape[2]], spec)
        return call if call and call.cardinal else None

    def _team(self) -> tuple[int, int]:
        return self._target, torch.get_num_threads()

    def whole_pass(self, x: Tensor, control_y: Tensor, spec: Spec) -> WholePass | None:
        if spec.patches is not None or spec.members:
            return None
        if spec.layout != "tied":
            return cpu_layer.layer_call(
                spec, x.shape, control_y.shape, control_y.dtype, self._target
            )
        if x.dtype is not control_y.dtype or cpu_autocast.serves(len(x), control_y, spec):
            return None
        call = self._tied_call(x, control_y, spec)
        return call if call and call.cardinal and spec.full_shapes else None

    def fuses_samples(self, rows: int, shape: torch.Size, dtype: torch.dtype, spec: Spec) -> bool:
        if spec.members:
            return False
        if spec.layout == "tied":
            return 0 < rows <= _MOST_TIED_SAMPLE_ROWS and shape.numel() > 0
        if spec.layout != "summed" or not shape[0]:
            return False
        x_shape = torch.Size((rows, shape[1]))
        return cpu_layer.layer_call(spec, x_shape, shape, dtype, self._target).is_fused

    def sample_backward(
        self, grad: Tensor, x: Tensor, parameters: Parameters, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        if spec.layout == "tied":
            return cpu_tied.sample_backward(self, grad, x, parameters, spec, wanted)
        like = parameters[1]
        call = cpu_layer.layer_call(spec, x.shape[1:], like.shape, like.dtype, self._target)
        return call.sample_backward(grad, x, parameters, wanted)

    def convolution_method(self, x: Tensor, solved: Solved, spec: Spec) -> convolution.Method:
        patches = spec.patches
        assert patches is not None
        if solved.coefficients is not None:
            # The tied kernels know neither groups nor the lines that the coefficients leave out.
            is_plain = patches.groups == 1 and solved.slopes is None and x.numel() > 0
            rows = len(x) * math.prod(patches.positions(*x.shape[2:]))
            is_plain = is_plain and not cpu_autocast.serves(rows, solved.coefficients, spec)
            return convolution.Method.IMAGES if is_plain else convolution.Method.PATCHES
        may_table = spec.method != "exact" and solved.curves.dtype == torch.float32
        if may_table and _pixels_are_cheaper(x.shape, solved.curves.shape[2], patches):
            return convolution.Method.PIXELS
        return convolution.Method.PATCHES

    def multiply_add_loop(self, steps: int) -> float:
        """Runs nothing but float32 multiply-adds on torch's threads, and returns their number."""
        return native.cpu_multiply_add_loop(steps, self._target, torch.get_num_threads())

    def choose_method(self, x: Tensor, neurons: Neurons, spec: Spec) -> MethodChoice:
        curves = self.solve(neurons, spec)
        if spec.method == "exact":
            return MethodChoice("exact", "it was asked for")
        if curves.dtype != torch.float32:
            return MethodChoice("exact", "a table cannot hold the tolerances of float64")
        x, shape = self.readable(x, curves.dtype), neurons.control_y.shape
        if cpu_layer.layer_call(spec, x.shape, shape, x.dtype, self._target).is_fused:
            cause = f"for these {len(x)} rows it is cheapest with the solve fused in"
            return MethodChoice("exact", cause)
        args = self._evaluate_args(spec, x, curves, None)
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
    if device.type != "cpu":
        return "it runs on CPU tensors only"
    if not extension.failure and not instruction_sets():
        return "the extension was built for another CPU's instructions; reinstall the package"
    return extension.failure


@functools.cache
def load(instruction_set: str | None = None) -> CpuBackend:
    usable, source = instruction_sets(), "instruction_set"
    if instruction_set is None:
        source = INSTRUCTION_SET_VARIABLE
        instruction_set = os.environ.get(source) or usable[0]
    checks.option(f"on this CPU, {source}", instruction_set, usable)
    if not native.cpu_has_openmp() and torch.get_num_threads() > 1:
        warnings.warn(
            "kstgp_fast was built without OpenMP, so its CPU kernels use one thread. Reinstall it "
            "where the compiler finds libgomp.",
            RuntimeWarning,
            stacklevel=2,
        )
    return CpuBackend(instruction_set)
