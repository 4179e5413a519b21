"""The SIMD kernels of csrc/cpu, for one instruction set."""

import functools
import math
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks, convolution
from .._core.curves import (
    Grads,
    Kept,
    Neurons,
    Parameters,
    Patches,
    Solved,
    Spec,
    curves_shape,
    plan_bytes,
)
from . import cpu_autocast, extension
from .base import MethodChoice
from .compiled import address, dense
from .cpu_tied import TiedCpuBackend
from .extension import native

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


class _LayerCall(NamedTuple):
    """What a whole pass in one native call needs besides addresses."""

    shape: "native.LayerShape"
    y_shape: tuple[int, ...]
    curves_shape: tuple[int, ...] | None  # A fused pass stores no curves.
    plan_bytes: int


@functools.lru_cache(4096)
def _layer_call(
    spec: Spec,
    x_shape: torch.Size,
    shape: torch.Size,
    dtype: torch.dtype,
    target: int,
) -> _LayerCall:
    outputs, inputs, points = shape
    inner = x_shape[2] if spec.layout == "channels" else 1
    layer = native.LayerShape(
        native.Dtype.float32 if dtype == torch.float32 else native.Dtype.float64,
        native.Layout.__members__[spec.layout],
        native.Method.__members__[spec.method],
        spec.kernel.is_rational,
        *(x_shape[0] * inner, inputs, outputs, inner, points),
        spec.mean == "linear",
        spec.gain,
        native.Base.__members__[spec.base],
    )
    y_shape = x_shape if spec.layout == "channels" else (x_shape[0], outputs)
    stored = None if native.cpu_fuses(layer, target) else curves_shape(shape, spec.layout)
    keeps_plans = stored and spec.keeps and native.cpu_may_table(layer, target)
    room = plan_bytes(x_shape[0], inputs, points) if keeps_plans else 0
    return _LayerCall(layer, tuple(y_shape), stored, room)


def _dense_operands(
    x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
) -> list[Tensor | None]:
    """The operands as LayerTensors in csrc/args.h describes them."""
    dtype = parameters[1].dtype
    if not spec.full_shapes:
        full = Neurons.of(parameters).expanded()
        parameters = (*full[:3], None if parameters[3] is None else full.alpha, full.noise)
    tensors = (x if x.dtype is dtype else x.to(dtype), *parameters, bias)
    return [t if t is None else t.contiguous() for t in tensors]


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


class CpuBackend(TiedCpuBackend):
    """It makes one native call for each pass, since in a small layer Python is the main cost."""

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

    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        if spec.layout == "tied" or spec.patches is not None:
            return super().forward(x, parameters, bias, spec)
        like, operands = parameters[1], _dense_operands(x, parameters, bias, spec)
        team = self._target, torch.get_num_threads()
        call = _layer_call(spec, x.shape, like.shape, like.dtype, self._target)
        y = like.new_empty(*call.y_shape)  # torch reads separate sizes faster than a tuple.
        curves = None if call.curves_shape is None else like.new_empty(*call.curves_shape)
        plans = like.new_empty(call.plan_bytes, dtype=torch.uint8) if call.plan_bytes else None
        addresses = [0 if t is None else t.data_ptr() for t in operands]
        kept = address(curves), address(plans), call.plan_bytes
        if not native.cpu_layer(call.shape, addresses, y.data_ptr(), kept, *team):
            checks.kernel_values(*Neurons.of(parameters)[2:])
        return y if x.dtype is like.dtype else y.to(x.dtype), Kept(curves, plans)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        if spec.layout == "tied" or spec.patches is not None:
            return super().backward(grad, x, parameters, kept, spec, wanted)
        like, operands = parameters[1], _dense_operands(x, parameters, None, spec)
        grads = [
            torch.empty_like(t) if want and t is not None else None
            for t, want in zip(operands, wanted)  # noqa: B905 - A keyword makes zip slow.
        ]
        if wanted[6]:
            grads[6] = like.new_empty(like.shape[0])
        grad, team = dense(grad, like.dtype), (self._target, torch.get_num_threads())
        curves, plans = kept
        curves = curves if curves is None else curves.contiguous()
        plans = plans if plans is None else plans.contiguous()
        native.cpu_layer_backward(
            _layer_call(spec, x.shape, like.shape, like.dtype, self._target).shape,
            [0 if t is None else t.data_ptr() for t in operands],
            grad.data_ptr(),
            (address(curves), address(plans), 0 if plans is None else plans.numel()),
            [0 if t is None else t.data_ptr() for t in grads],
            *team,
        )
        if spec.full_shapes and x.dtype is like.dtype:
            return grads
        return [
            found if found is None or own is None else found.sum_to_size(own.shape).to(own.dtype)
            for found, own in zip(grads, (x, *parameters, None), strict=True)
        ]

    def fuses_samples(self, rows: int, shape: torch.Size, dtype: torch.dtype, spec: Spec) -> bool:
        if spec.layout != "summed":
            return (
                spec.layout == "tied" and 0 < rows <= _MOST_TIED_SAMPLE_ROWS and shape.numel() > 0
            )
        x_shape = torch.Size((rows, shape[1]))
        return (
            bool(shape[0])
            and _layer_call(spec, x_shape, shape, dtype, self._target).curves_shape is None
        )

    def sample_backward(
        self, grad: Tensor, x: Tensor, parameters: Parameters, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        if spec.layout == "tied":
            return self.tied_sample_backward(grad, x, parameters, spec, wanted)
        like, operands = parameters[1], _dense_operands(x, parameters, None, spec)
        shapes = [x.shape[1:], *[like.shape] * 2, *[like.shape[:2]] * 3, like.shape[:1]]
        # malloc gives two blocks of this size back to the system after each step, and keeps one.
        # Fresh pages would cost more than the arithmetic.
        points = iter(like.new_empty(wanted[1] + wanted[2], len(x), *like.shape))
        grads = [
            (next(points) if index in (1, 2) else like.new_empty(len(x), *shape)) if want else None
            for index, (shape, want) in enumerate(zip(shapes, wanted, strict=True))
        ]
        grad = grad.contiguous()
        native.cpu_layer_sample_backward(
            _layer_call(spec, x.shape[1:], like.shape, like.dtype, self._target).shape,
            len(x),
            [*map(address, operands)],
            grad.data_ptr(),
            [*map(address, grads)],
            self._target,
            torch.get_num_threads(),
        )
        return grads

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
        if _layer_call(spec, x.shape, shape, x.dtype, self._target).curves_shape is None:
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
    return extension.failure if device.type == "cpu" else "it runs on CPU tensors only"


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
            "with a compiler that has OpenMP.",
            RuntimeWarning,
            stacklevel=2,
        )
    return CpuBackend(instruction_set)
