"""Solves a whole layer in a launch of its own, or prepares a kernel that has it fused in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from ...._core.curves import Grads, Spec, curves_shape, point_count
from ...._core.neurons import Neurons
from ...base import empty_gradients, is_plain_cauchy
from ..covariance import form_of
from ..device_math import lanes, program
from ..launch import (
    BATCH_BYTES,
    THREADS,
    UNROLLED_POINTS,
    WARPS,
    Geometry,
    Machine,
    ceil_div,
    kernel,
    launch,
    machine_of,
    once_per_shape,
    power_of_two,
)
from .neurons import solve_neurons

_WARP = 32
_RESIDENT_PROGRAMS = 4  # So many with a workspace fit on a processor, and no more need one.


@kernel()
def solve_kernel(
    curves: tl.tensor,  # (inputs, fields, outputs): the result, or with BACKWARD its gradient
    control_x: tl.tensor,  # (outputs, inputs, points), strided
    control_y: tl.tensor,  # (outputs, inputs, points), strided; or None for the identity's rows
    lengthscales: tl.tensor,  # (outputs, inputs), strided
    alphas: tl.tensor,  # (outputs, inputs), strided; the Cauchy form never reads them
    noises: tl.tensor,  # (outputs, inputs), strided
    grad_control_x: tl.tensor,  # (outputs, inputs, points), or None
    grad_control_y: tl.tensor,  # (outputs, inputs, points), or None
    grad_lengthscales: tl.tensor,  # (outputs, inputs), or None
    grad_alphas: tl.tensor,  # (outputs, inputs), or None
    grad_noises: tl.tensor,  # (outputs, inputs), or None
    bias: tl.tensor,  # (outputs,), which joins the first input's levels; or None
    workspace: tl.tensor,  # (programs, PADDED, PADDED, NEURONS), or None
    x_by_output: tl.int64,  # These are the parameters' strides, which are 0 where they broadcast.
    x_by_input: tl.int64,
    x_by_point: tl.int64,
    y_by_output: tl.int64,
    y_by_input: tl.int64,
    y_by_point: tl.int64,
    lengthscale_by_output: tl.int64,
    lengthscale_by_input: tl.int64,
    alpha_by_output: tl.int64,
    alpha_by_input: tl.int64,
    noise_by_output: tl.int64,
    noise_by_input: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    gain: tl.float64,
    BACKWARD: tl.constexpr,
    LINEAR: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    """Computes weights = (K + noise I)^-1 (gain * control_y - line), or the gradients through it.

    K[j, l] is k(control_x[j] - control_x[l]), and the line is the least-squares fit if LINEAR and
    otherwise zero. Each program handles NEURONS neurons at a time. With BACKWARD, it repeats their
    solve, solves once more for the weights' gradient, and writes those of the parameters and bias.
    """
    strides = (
        (x_by_output, x_by_input, x_by_point),
        (y_by_output, y_by_input, y_by_point),
        (lengthscale_by_output, lengthscale_by_input),
        (alpha_by_output, alpha_by_input),
        (noise_by_output, noise_by_input),
    )
    grads = (grad_control_x, grad_control_y, grad_lengthscales, grad_alphas, grad_noises)
    if workspace is not None:
        workspace += program(0) * (PADDED * PADDED * NEURONS)
    for tile in range(program(0), tl.cdiv(inputs * outputs, NEURONS), tl.num_programs(0)):
        neuron = tile * NEURONS + lanes(NEURONS)[None, None, :]
        exists = neuron < inputs * outputs
        neuron = tl.minimum(neuron, inputs * outputs - 1)
        i = neuron // outputs
        o = neuron - i * outputs
        parameters = (
            control_x,
            o if control_y is None else control_y,
            lengthscales,
            alphas,
            noises,
        )
        solve_neurons(
            curves, parameters, strides, grads, bias, workspace, i, o, exists,
            inputs, outputs, gain, BACKWARD, LINEAR, FORM, POINTS, PADDED,
        )  # fmt: skip


@once_per_shape
def _geometry(machine: Machine, neurons: int, points: int, itemsize: int) -> Geometry:
    padded, in_registers = power_of_two(points), points <= UNROLLED_POINTS
    block = machine.tile(THREADS if in_registers else _WARP, neurons, 2**18 // padded**2)
    programs, warps = ceil_div(neurons, block), WARPS
    if not in_registers:
        resident = max(machine.processors, 1) * _RESIDENT_PROGRAMS
        programs = min(programs, resident, BATCH_BYTES // (padded**2 * block * itemsize))
        warps = max(padded // 8, WARPS)
    constants = {"POINTS": points, "PADDED": padded, "NEURONS": block, "num_warps": warps}
    return Geometry((programs,), constants)


def _run(
    curves: Tensor, neurons: Neurons, spec: Spec, grads: Grads | None, bias: Tensor | None
) -> None:
    (inputs, _, outputs), points = curves.shape, point_count(curves)
    strides = [
        stride if size > 1 else 0
        for tensor in neurons
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    control_x, control_y, *kernel_settings = neurons
    grid, constants = _geometry(
        machine_of(curves.device), inputs * outputs, points, curves.itemsize
    )
    workspace = None
    if points > UNROLLED_POINTS:
        workspace = curves.new_empty((*grid, constants["PADDED"] ** 2 * constants["NEURONS"]))
    launch(
        solve_kernel,
        grid,
        *(curves, control_x, None if spec.layout == "tied" else control_y, *kernel_settings),
        *(grads or [None] * len(neurons)),
        *(bias, workspace, *strides, inputs, outputs, float(spec.gain)),
        BACKWARD=grads is not None,
        LINEAR=spec.mean == "linear",
        FORM=form_of(spec._replace(order=0)),
        **constants,
    )


def empty_curves(neurons: Neurons, spec: Spec) -> Tensor:
    return neurons.control_y.new_empty(curves_shape(neurons.control_y.shape, spec.layout))


def forward(neurons: Neurons, spec: Spec, bias: Tensor | None) -> Tensor:
    curves = empty_curves(neurons, spec)
    _run(curves, neurons, spec, None, bias)
    return curves


def backward(grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]) -> Grads:
    """Returns the parameters' gradients, and the bias's too if `wanted` has a sixth entry."""
    grads = empty_gradients(grad_curves, wanted)
    _run(grad_curves, neurons, spec, grads[:5], grads[5] if len(grads) > 5 else None)
    return grads


class FusedSolve(NamedTuple):
    """These are the arguments that a kernel hands on to `solve_block`, in its own order."""

    control_x: Tensor | None = None
    control_y: Tensor | None = None
    lengthscales: Tensor | None = None
    noises: Tensor | None = None
    grad_control_x: Tensor | None = None
    grad_control_y: Tensor | None = None
    grad_lengthscales: Tensor | None = None
    grad_noises: Tensor | None = None
    bias: Tensor | None = None  # In a backward pass, this is room for its gradient.

    @staticmethod
    def of(neurons: Neurons, grads: Grads, bias: Tensor | None) -> "FusedSolve":
        return FusedSolve(*neurons[:3], neurons.noise, grads[0], grads[1], grads[2], grads[4], bias)


def can_fuse(neurons: Neurons, spec: Spec) -> bool:
    """Tells whether `solve_block` can serve a call. It needs a thread for each neuron."""
    return (
        is_plain_cauchy(neurons, spec)
        and neurons.control_y.shape[2] <= UNROLLED_POINTS
        and all(tensor.is_contiguous() for tensor in neurons)
    )


def fused_constants(curves: Tensor, spec: Spec) -> dict[str, Any]:
    (inputs, _, outputs), machine = curves.shape, machine_of(curves.device)
    return {
        "LINEAR": spec.mean == "linear",
        "PADDED": power_of_two(point_count(curves)),
        "NEURONS": machine.tile(THREADS, inputs * outputs, 4096),
    }
