"""Chooses the tiles of the tied layer's kernels, and launches them."""

from typing import Any

import torch
from torch import Tensor

from ...._core.curves import Grads, Spec, WantedGradients
from ..covariance import form_of
from ..launch import (
    BATCH_BYTES,
    DOT_WEIGHT,
    LONGEST_SUM,
    ceil_div,
    dot_precision,
    launch,
    machine_of,
    power_of_two,
)
from ..partial_sums import sum_partials
from .kernels import tied_coefficient_kernel, tied_feature_kernel, tied_forward_kernel


def _tile(
    x: Tensor, control_y: Tensor, spec: Spec, rows: int, features: int, outputs: int
) -> dict[str, Any]:
    """Returns the constants for a tile of at most these sizes. Registers hold half in float64."""
    machine, (all_outputs, inputs, points) = machine_of(x.device), control_y.shape
    padded = power_of_two(points)
    if control_y.dtype == torch.float64:
        rows, outputs = min(rows, 32), min(outputs, 32)
    input_block = machine.tile(max(features // padded, 1), inputs, max(256 // padded, 1))
    row_block = machine.tile(rows, len(x), 256)
    output_block = machine.tile(min(max(power_of_two(all_outputs), 16), outputs), all_outputs, 256)
    return {
        "PRECISION": dot_precision(control_y.dtype, spec),
        "FORM": form_of(spec),
        "POINTS": points,
        "PADDED": padded,
        "ROWS": row_block,
        "INPUTS": input_block,
        "OUTPUTS": output_block,
        "num_warps": 8 if max(row_block, output_block) >= 128 else 4,
        # Two stages keep the shared memory within the 64 KB of AMD's and the 99 KB of small GPUs.
        "num_stages": 2,
    }


def _in_blocks(control_y: Tensor, input_block: int) -> Tensor:
    """Pads control_y with zeros to (outputs, input blocks, padded points, inputs of a block)."""
    outputs, inputs, points = control_y.shape
    padding = (0, power_of_two(points) - points, 0, -inputs % input_block)
    padded = torch.nn.functional.pad(control_y, padding)
    return padded.reshape(outputs, ceil_div(inputs, input_block), input_block, padded.shape[2]).mT


def forward(x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec) -> Tensor:
    (rows, inputs), (outputs, _, points) = x.shape, control_y.shape
    sizes = (128, 32, machine_of(x.device).product_columns) if points <= 32 else (64, 64, 64)
    tile = _tile(x, control_y, spec, *sizes)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * programs, ceil_div(inputs, tile["INPUTS"]), 4, rows * outputs * basis.itemsize
    )
    y = x.new_empty((splits, rows, outputs), dtype=x.dtype if splits == 1 else basis.dtype)
    coefficients = _in_blocks(control_y, tile["INPUTS"]).contiguous()
    launch(
        tied_forward_kernel,
        (programs, splits),
        *(x, basis, coefficients, bias, y, rows, inputs, outputs),
        **tile,
    )
    return sum_partials(y, x.dtype)


def coefficient_gradient(
    grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec
) -> Tensor:
    (rows, inputs), outputs = x.shape, len(control_y)
    tile = _tile(x, control_y, spec, 32, machine_of(x.device).product_columns // 2, 128)
    programs = ceil_div(inputs, tile["INPUTS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * programs, ceil_div(rows, tile["ROWS"]), 4, control_y.nbytes
    )
    partials = control_y.new_empty((splits, *control_y.shape))
    at_once = splits * LONGEST_SUM
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        launch(
            tied_coefficient_kernel,
            (programs, splits),
            *(x[part], grad[part], basis, partials, first, len(x[part]), inputs, outputs),
            **tile,
        )
    return sum_partials(partials, basis.dtype)


def feature_gradients(
    grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, wanted: WantedGradients
) -> Grads:
    """Returns the gradients of x and the basis."""
    (rows, inputs), outputs = x.shape, len(control_y)
    tile = _tile(x, control_y, spec, 64, 64, 32)
    row_blocks, input_blocks = ceil_div(rows, tile["ROWS"]), ceil_div(inputs, tile["INPUTS"])
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * row_blocks * input_blocks,
        ceil_div(outputs, tile["OUTPUTS"]),
        8,
        x.numel() * basis.itemsize + row_blocks * basis.nbytes,
    )
    coefficients = _in_blocks(control_y, tile["INPUTS"]).movedim(0, -1).contiguous()
    grad_x = grad_basis = None
    if wanted.x:
        grad_x = x.new_empty((splits, rows, inputs), dtype=x.dtype if splits == 1 else basis.dtype)
    # Each block of rows has a partial sum of its own, so many rows take several launches.
    at_once = max(BATCH_BYTES // (splits * basis.nbytes), 1) if wanted.curves else row_blocks
    for first in range(0, row_blocks, at_once):
        blocks = min(at_once, row_blocks - first)
        partials = basis.new_zeros((splits * blocks, *basis.shape)) if wanted.curves else None
        launch(
            tied_feature_kernel,
            (blocks * input_blocks, splits),
            *(x, grad, basis, coefficients, grad_x, partials),
            *(first * tile["ROWS"], blocks, rows, inputs, outputs),
            KERNEL_GRADS=wanted.kernel,
            **tile,
        )
        if partials is not None:
            found = partials.sum(0)
            grad_basis = found if grad_basis is None else grad_basis.double() + found
            del partials
    return [
        None if grad_x is None else sum_partials(grad_x, x.dtype),
        None if grad_basis is None else grad_basis.to(basis.dtype),
    ]
