"""Computes the tied layer as matrix products whose features never leave the chip.

A feature is the value of a cardinal curve: feature[r, i, j] = basis[i, j](x[r, i]). Features are of
order one, whereas the kernel's own values would meet weights of up to 1 / noise, which multiply the
products' rounding by as much.

Tiles of them are (curve, row, input) or (row, curve, input), with the curves padded to a power of
two, so that a kernel value is computed once for all the curves of its input.
"""

import triton
import triton.language as tl

from ..covariance import kernel_terms, kernel_value
from ..curve import ALPHA, CENTRES, LENGTHSCALE, LEVEL, SLOPE, UNROLLED, load_kernel
from ..device_math import (
    add_product,
    finished,
    lanes,
    load_widened,
    program,
    program_pair,
    reciprocal,
    rounded_bits,
    split_range,
    store_rounded,
    threads_last,
)
from ..launch import kernel


@triton.jit
def _features(
    x: tl.tensor,
    basis: tl.tensor,
    first_row: tl.tensor,
    first_input: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns features as (rows, curves x inputs). Padding repeats the last of each."""
    r = tl.minimum(first_row + lanes(ROWS), rows - 1)[None, :, None]
    i = tl.minimum(first_input + lanes(INPUTS), inputs - 1)[None, None, :]
    x_tile = tl.load(x + threads_last(r * inputs + i, INPUTS)).to(basis.dtype.element_ty)
    shared = basis + i * ((CENTRES + 2 * POINTS) * POINTS)
    own = shared + tl.minimum(lanes(PADDED), POINTS - 1)[:, None, None]
    _, alpha, scale = load_kernel(shared, POINTS, FORM)
    offset = x_tile - tl.load(shared + CENTRES * POINTS)
    features = tl.load(own + LEVEL * POINTS) + tl.load(own + SLOPE * POINTS) * offset
    for j in tl.range(POINTS, loop_unroll_factor=POINTS if POINTS <= UNROLLED else 1):
        k = kernel_value(x_tile - tl.load(shared + (CENTRES + j) * POINTS), scale, alpha, FORM)
        features += tl.load(own + (CENTRES + POINTS + j) * POINTS) * k
    return tl.reshape(tl.permute(features, (1, 0, 2)), (ROWS, PADDED * INPUTS))


@kernel("coefficients", "y", "outputs")
def tied_forward_kernel(
    x: tl.tensor,  # (rows, inputs)
    basis: tl.tensor,  # (inputs, fields, points)
    coefficients: tl.tensor,  # (outputs, input blocks, padded points, inputs of a block)
    bias: tl.tensor,  # (outputs,), or None
    y: tl.tensor,  # (input splits, rows, outputs)
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes y[r, o] = bias[o] + sum over i and j of feature[r, i, j] * control_y[o, i, j].

    Each program handles one tile of rows and outputs, and loops over one range of the inputs, whose
    features it builds in registers. It writes one partial sum.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    width = tl.cdiv(inputs, INPUTS) * (INPUTS * PADDED)
    columns = coefficients + tl.minimum(o, outputs - 1) * width + lanes(INPUTS * PADDED)[:, None]
    sums = tl.zeros((ROWS, OUTPUTS), basis.dtype.element_ty)
    start, stop = split_range(tl.cdiv(inputs, INPUTS), 1, 1)
    for block in range(start, stop):
        first_row, first_input = row_block * ROWS, block * INPUTS
        features = _features(
            x, basis, first_row, first_input, rows, inputs, FORM, POINTS, PADDED, ROWS, INPUTS
        )
        matrix = tl.load(columns + block * (INPUTS * PADDED))
        sums = finished(add_product(features, matrix, sums, PRECISION))
    if bias is not None:
        sums += tl.load(bias + o, (o < outputs) & (program(1) == 0), other=0)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    store_rounded(y + (program(1) * rows + r) * outputs + o, sums, (r < rows) & (o < outputs))


@kernel("grad", "outputs")
def tied_coefficient_kernel(
    x: tl.tensor,  # (rows, inputs)
    grad: tl.tensor,  # (rows, outputs)
    basis: tl.tensor,  # (inputs, fields, points)
    grad_control_y: tl.tensor,  # (row splits, outputs, inputs, points)
    earlier_rows: tl.int64,  # If this is not 0, the kernel adds to an earlier launch's sums.
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes grad_control_y[o, i, j] = sum over r of grad[r, o] * feature[r, i, j].

    Each program handles one tile of outputs and inputs, and loops over one range of the rows, whose
    features it builds again. It writes one partial sum.
    """
    input_block, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[:, None]
    sums = tl.zeros((OUTPUTS, INPUTS * PADDED), basis.dtype.element_ty)
    start, stop = split_range(rows, ROWS, 1)
    for first in range(start, stop, ROWS):
        features = _features(
            x, basis, first, input_block * INPUTS, rows, inputs, FORM, POINTS, PADDED, ROWS, INPUTS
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
    x: tl.tensor,  # (rows, inputs)
    grad: tl.tensor,  # (rows, outputs)
    basis: tl.tensor,  # (inputs, fields, points)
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
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes the features' gradient g, and from it the gradients of x and the basis.

        g[r, i, j] = sum over o of grad[r, o] * control_y[o, i, j]
        grad_x[r, i] = sum over j of g[r, i, j] * basis[i, j]'(x[r, i])
        grad_basis[i, f, j] = sum over r of g[r, i, j] * d basis[i, j](x[r, i]) / d field f

    Each program handles one tile of rows and inputs, loops over one range of the outputs, and
    writes one partial sum. An input's curves share their centres and kernel, so the first curve
    receives all of those fields' gradients.
    """
    row_block, input_block = program_pair(inputs, INPUTS)
    r = first_row + row_block * ROWS + lanes(ROWS)
    columns = coefficients + (input_block * (PADDED * INPUTS) + lanes(PADDED * INPUTS)) * outputs
    sums = tl.zeros((ROWS, PADDED * INPUTS), basis.dtype.element_ty)
    start, stop = split_range(tl.cdiv(outputs, OUTPUTS), 1, 1)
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
    lengthscale, alpha, scale = load_kernel(basis + shared, POINTS, FORM)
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
        k, pull, gap = kernel_terms(d, scale, alpha, KERNEL_GRADS, FORM)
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
