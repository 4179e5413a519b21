"""The tied layer as matrix products whose features never leave the chip.

The features are the cardinal curves' values. They are of order one, where the kernel's own values
would meet weights of up to 1 / noise and multiply the products' rounding by as much.
Tiles of them are (curve, row, input) or (row, curve, input), with the curves padded to a power of
two, so that a kernel value is computed once for all the curves of its input.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.curves import Grads
from ..base import WantedGradients
from .curve import (
    ALPHA,
    CENTRES,
    LENGTHSCALE,
    LEVEL,
    SLOPE,
    UNROLLED,
    kernel_terms,
    kernel_value,
    load_kernel,
)
from .device_math import (
    add_product,
    lanes,
    load_widened,
    program,
    program_pair,
    reciprocal,
    rounded_bits,
    share,
    store_rounded,
    threads_last,
)
from .launch import (
    BATCH_BYTES,
    DOT_WEIGHT,
    LONGEST_SUM,
    ceil_div,
    dot_options,
    dot_precision,
    kernel,
    launch,
    machine_of,
    power_of_two,
    total,
)


@triton.jit
def _features(
    x: tl.tensor,
    basis: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """(rows, curves x inputs). Padding repeats the last row, input or curve."""
    r = tl.minimum(first_row + lanes(ROWS), rows - 1)[None, :, None]
    i = tl.minimum(first_input + lanes(INPUTS), inputs - 1)[None, None, :]
    x_tile = tl.load(x + threads_last(r * inputs + i, INPUTS)).to(basis.dtype.element_ty)
    shared = basis + i * ((CENTRES + 2 * POINTS) * POINTS)
    own = shared + tl.minimum(lanes(PADDED), POINTS - 1)[:, None, None]
    _, alpha, scale = load_kernel(shared, POINTS)
    offset = x_tile - tl.load(shared + CENTRES * POINTS)
    features = tl.load(own + LEVEL * POINTS) + tl.load(own + SLOPE * POINTS) * offset
    for j in tl.range(POINTS, loop_unroll_factor=POINTS if POINTS <= UNROLLED else 1):
        k = kernel_value(x_tile - tl.load(shared + (CENTRES + j) * POINTS), scale, alpha)
        features += tl.load(own + (CENTRES + POINTS + j) * POINTS) * k
    return tl.reshape(tl.permute(features, (1, 0, 2)), (ROWS, PADDED * INPUTS))


@kernel("coefficients", "y", "outputs")
def tied_forward_kernel(
    x: tl.tensor,  # (rows, inputs)
    basis: tl.tensor,
    coefficients: tl.tensor,  # (outputs, input blocks, padded points, inputs of a block)
    bias: tl.tensor,  # or None
    y: tl.tensor,  # (input splits, rows, outputs)
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row_block, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    width = tl.cdiv(inputs, INPUTS) * (INPUTS * PADDED)
    columns = coefficients + tl.minimum(o, outputs - 1) * width + lanes(INPUTS * PADDED)[:, None]
    sums = tl.zeros((ROWS, OUTPUTS), basis.dtype.element_ty)
    start, stop = share(tl.cdiv(inputs, INPUTS), 1, 1)
    for block in range(start, stop):
        features = _features(
            x, basis, row_block * ROWS, block * INPUTS, rows, inputs, POINTS, PADDED, ROWS, INPUTS
        )
        matrix = tl.load(columns + block * (INPUTS * PADDED))
        sums = add_product(features, matrix, sums, PRECISION)
    if bias is not None:
        sums += tl.load(bias + o, (o < outputs) & (program(1) == 0), other=0)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    store_rounded(y + (program(1) * rows + r) * outputs + o, sums, (r < rows) & (o < outputs))


@kernel("grad", "outputs")
def tied_coefficient_kernel(
    x: tl.tensor,
    grad: tl.tensor,  # (rows, outputs)
    basis: tl.tensor,
    grad_control_y: tl.tensor,  # (row splits, outputs, inputs, points)
    earlier_rows: tl.int64,  # If there were any, their sums are added to.
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    input_block, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[:, None]
    sums = tl.zeros((OUTPUTS, INPUTS * PADDED), basis.dtype.element_ty)
    start, stop = share(rows, ROWS, 1)
    for first in range(start, stop, ROWS):
        features = _features(
            x, basis, first, input_block * INPUTS, rows, inputs, POINTS, PADDED, ROWS, INPUTS
        )
        if PRECISION == "tf32":
            # Rounding beats the tensor cores' truncation. It also keeps Triton 3.7 from reshaping
            # in shared memory, which it cannot compile for many points.
            features = tl.where(features == features, rounded_bits(features, 13), features)
        r = first + lanes(ROWS)[None, :]
        g = load_widened(grad + r * outputs + o, (r < rows) & (o < outputs))
        sums = add_product(g, features, sums, PRECISION)
    column = lanes(INPUTS * PADDED)[None, :]
    i = input_block * INPUTS + column % INPUTS
    target = grad_control_y + ((program(1) * outputs + o) * inputs + i) * POINTS + column // INPUTS
    exists = (o < outputs) & (i < inputs) & (column // INPUTS < POINTS)
    tl.store(target, sums + tl.load(target, exists & (earlier_rows > 0), other=0), exists)


@triton.jit
def _over_rows(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _over_curves(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@kernel("grad", "coefficients", "outputs")
def tied_feature_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    basis: tl.tensor,
    coefficients: tl.tensor,  # (input blocks, padded points, inputs of a block, outputs)
    grad_x: tl.tensor,  # (output splits, rows, inputs), or None
    grad_basis: tl.tensor,  # (output splits, row blocks, *basis.shape) of zeros, or None
    first_row: tl.int64,
    row_blocks: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    KERNEL_GRADS: tl.constexpr,
    PRECISION: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The features' gradient as a product, and from it those of x and the basis."""
    row_block, input_block = program_pair(inputs, INPUTS)
    r = first_row + row_block * ROWS + lanes(ROWS)
    columns = coefficients + (input_block * (PADDED * INPUTS) + lanes(PADDED * INPUTS)) * outputs
    sums = tl.zeros((ROWS, PADDED * INPUTS), basis.dtype.element_ty)
    start, stop = share(tl.cdiv(outputs, OUTPUTS), 1, 1)
    for block in range(start, stop):
        o = block * OUTPUTS + lanes(OUTPUTS)
        inside = (r < rows)[:, None] & (o < outputs)[None, :]
        g = load_widened(grad + r[:, None] * outputs + o[None, :], inside)
        matrix = tl.load(columns[None, :] + o[:, None], (o < outputs)[:, None], other=0)
        sums = add_product(g, matrix, sums, PRECISION)
    by_feature = tl.reshape(sums, (ROWS, PADDED, INPUTS))

    i = input_block * INPUTS + lanes(INPUTS)[None, None, :]
    curve = lanes(PADDED)[None, :, None]
    x_offsets = r[:, None, None] * inputs + i
    inside_x = (r < rows)[:, None, None] & (i < inputs)
    x_tile = load_widened(x + x_offsets, inside_x)
    shared = tl.minimum(i, inputs - 1) * ((CENTRES + 2 * POINTS) * POINTS)
    own = shared + tl.minimum(curve, POINTS - 1)
    own_exists = (i < inputs) & (curve < POINTS)
    lengthscale, alpha, scale = load_kernel(basis + shared, POINTS)
    inverse_square = reciprocal(lengthscale * lengthscale)
    by_x = _over_curves(by_feature * tl.load(basis + own + SLOPE * POINTS))
    if grad_basis is not None:
        size = inputs * ((CENTRES + 2 * POINTS) * POINTS)
        target = grad_basis + (program(1) * row_blocks + row_block) * size
        offset = x_tile - tl.load(basis + shared + CENTRES * POINTS)
        tl.store(target + own + LEVEL * POINTS, _over_rows(by_feature), own_exists)
        tl.store(target + own + SLOPE * POINTS, _over_rows(by_feature * offset), own_exists)
    by_origin = by_x
    by_lengthscale = tl.zeros_like(by_x)
    by_alpha = by_lengthscale
    for j in range(POINTS):
        d = x_tile - tl.load(basis + shared + (CENTRES + j) * POINTS)
        k, pull, gap = kernel_terms(d, scale, alpha, KERNEL_GRADS)
        weights = own + (CENTRES + POINTS + j) * POINTS
        weighted = k * _over_curves(by_feature * tl.load(basis + weights))
        push = weighted * pull * inverse_square
        by_x -= push
        if grad_basis is not None:
            by_centre = _over_rows(push - tl.where(j == 0, by_origin, 0))
            tl.store(target + shared + (CENTRES + j) * POINTS, by_centre, i < inputs)
            tl.store(target + weights, _over_rows(by_feature * k), own_exists)
        if KERNEL_GRADS:
            by_lengthscale += push * d
            by_alpha -= weighted * gap
    if KERNEL_GRADS:
        by_lengthscale *= reciprocal(lengthscale)
        tl.store(target + shared + LENGTHSCALE * POINTS, _over_rows(by_lengthscale), i < inputs)
        tl.store(target + shared + ALPHA * POINTS, _over_rows(by_alpha), i < inputs)
    if grad_x is not None:
        store_rounded(grad_x + program(1) * rows * inputs + x_offsets, by_x, inside_x)


class _Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    constants: dict[str, int | str]


def _tile(x: Tensor, control_y: Tensor, rows: int, features: int, outputs: int) -> _Tile:
    """At most these sizes. Float64's registers hold half as much."""
    machine, (all_outputs, inputs, points) = machine_of(x.device), control_y.shape
    padded = power_of_two(points)
    if control_y.dtype == torch.float64:
        rows, outputs = min(rows, 32), min(outputs, 32)
    input_block = machine.tile(max(features // padded, 1), inputs, max(256 // padded, 1))
    row_block = machine.tile(rows, len(x), 256)
    output_block = machine.tile(min(max(power_of_two(all_outputs), 16), outputs), all_outputs, 256)
    constants: dict[str, int | str] = {
        "PRECISION": dot_precision(control_y.dtype),
        "POINTS": points,
        "PADDED": padded,
        "ROWS": row_block,
        "INPUTS": input_block,
        "OUTPUTS": output_block,
        **dot_options(row_block, output_block),
    }
    return _Tile(row_block, input_block, output_block, constants)


def _in_blocks(control_y: Tensor, input_block: int) -> Tensor:
    """(outputs, input blocks, padded points, inputs of a block), filled up with zeros."""
    outputs, inputs, points = control_y.shape
    padding = (0, power_of_two(points) - points, 0, -inputs % input_block)
    padded = torch.nn.functional.pad(control_y, padding)
    return padded.reshape(outputs, ceil_div(inputs, input_block), input_block, padded.shape[2]).mT


def forward(x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None) -> Tensor:
    (rows, inputs), (outputs, _, points) = x.shape, control_y.shape
    sizes = (128, 32, machine_of(x.device).product_columns) if points <= 32 else (64, 64, 64)
    tile = _tile(x, control_y, *sizes)
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * programs, ceil_div(inputs, tile.inputs), 4, rows * outputs * basis.itemsize
    )
    y = x.new_empty((splits, rows, outputs), dtype=x.dtype if splits == 1 else basis.dtype)
    coefficients = _in_blocks(control_y, tile.inputs).contiguous()
    launch(
        tied_forward_kernel,
        (programs, splits),
        *(x, basis, coefficients, bias, y, rows, inputs, outputs),
        **tile.constants,
    )
    return total(y, x.dtype)


def coefficient_gradient(grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor) -> Tensor:
    (rows, inputs), outputs = x.shape, len(control_y)
    tile = _tile(x, control_y, 32, machine_of(x.device).product_columns // 2, 128)
    programs = ceil_div(inputs, tile.inputs) * ceil_div(outputs, tile.outputs)
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * programs, ceil_div(rows, tile.rows), 4, control_y.nbytes
    )
    partials = control_y.new_empty((splits, *control_y.shape))
    at_once = splits * LONGEST_SUM
    for first in range(0, rows, at_once):
        part = slice(first, first + at_once)
        launch(
            tied_coefficient_kernel,
            (programs, splits),
            *(x[part], grad[part], basis, partials, first, len(x[part]), inputs, outputs),
            **tile.constants,
        )
    return total(partials, basis.dtype)


def feature_gradients(
    grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, wanted: WantedGradients
) -> Grads:
    """The gradients of x and the basis."""
    (rows, inputs), outputs = x.shape, len(control_y)
    tile = _tile(x, control_y, 64, 64, 32)
    row_blocks, input_blocks = ceil_div(rows, tile.rows), ceil_div(inputs, tile.inputs)
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * row_blocks * input_blocks,
        ceil_div(outputs, tile.outputs),
        8,
        x.numel() * basis.itemsize + row_blocks * basis.nbytes,
    )
    coefficients = _in_blocks(control_y, tile.inputs).movedim(0, -1).contiguous()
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
            *(first * tile.rows, blocks, rows, inputs, outputs),
            KERNEL_GRADS=wanted.kernel,
            **tile.constants,
        )
        if partials is not None:
            found = partials.sum(0)
            grad_basis = found if grad_basis is None else grad_basis.double() + found
            del partials
    return [
        None if grad_x is None else total(grad_x, x.dtype),
        None if grad_basis is None else grad_basis.to(basis.dtype),
    ]
