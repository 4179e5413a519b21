"""Computes the features of rows, and their gradients. ../../gpu/launches.py has the arrays.

    feature[r, f, i] = level[f, i] + slope[f, i] (x[r, i] - centre[0, i])
                       + sum over j of weight[f, j, i] k(x[r, i] - centre[j, i])

A tile has one element for each thread, so it can be laid out in only one way. A thread holds a
*block* of one input's basis in registers, which is up to CURVE_GROUP curves over GROUP points, and
runs down its rows, DEPTH at a time. Neighbouring threads take neighbouring inputs.
"""

# In a kernel, tuples grow by concatenation.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from ...gpu import launches
from ..covariance import CAUCHY, DERIVATIVE, kernel_derivatives, kernel_terms
from ..curve import ALPHA, CENTRES, LENGTHSCALE, LEVEL, SLOPE, load_kernel
from ..device_math import lanes, load_widened, program_pair, reciprocal, store_rounded
from ..launch import kernel

ALIGNMENT = tl.constexpr(launches.ALIGNMENT)


@triton.jit
def _x_offsets(r: tl.tensor, i: tl.tensor, inputs: tl.tensor, patches: tl.tuple) -> tl.tensor:
    if patches is None:
        return r * inputs + i
    else:
        positions, across, by_image, by_down, by_across = patches[:5]
        taps, taps_across, by_channel, by_tap_down, by_tap_across = patches[5:]
        position, tap = r % positions, i % taps
        of_row = position // across * by_down + position % across * by_across
        of_input = tap // taps_across * by_tap_down + tap % taps_across * by_tap_across
        return r // positions * by_image + of_row + (i // taps * by_channel + of_input)


@triton.jit
def _load_block(
    fields: tl.tensor,
    inputs: tl.tensor,
    first_curve: tl.tensor,
    first_point: tl.tensor,
    SIZES: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Each curve is (level, slope, *weights). The line belongs to the first points."""
    POINTS: tl.constexpr = SIZES[0]
    CURVES: tl.constexpr = SIZES[1]
    centres = ()
    for j in tl.static_range(SIZES[2]):
        point = tl.minimum(first_point + j, POINTS - 1)
        centres = centres + (tl.load(fields + (CENTRES + point) * inputs),)
    curves = ()
    for f in tl.static_range(SIZES[3]):
        own = fields + tl.minimum(first_curve + f, CURVES - 1) * (CENTRES + 2 * POINTS) * inputs
        level = tl.where(first_point == 0, tl.load(own + LEVEL * inputs), 0)
        curve = (level, tl.where(first_point == 0, tl.load(own + SLOPE * inputs), 0))
        for j in tl.static_range(SIZES[2]):
            field = CENTRES + POINTS + tl.minimum(first_point + j, POINTS - 1)
            curve = curve + (tl.where(first_point + j < POINTS, tl.load(own + field * inputs), 0),)
        curves = curves + (curve,)
    return tl.load(fields + CENTRES * inputs), load_kernel(fields, inputs, FORM), centres, curves


@triton.jit
def _terms(
    x: tl.tensor, block: tl.tuple, order: tl.tensor, GAP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Returns what a curve's fields multiply, and each point's k pull and k gap."""
    origin, settings, centres, _ = block
    lengthscale, alpha, scale = settings
    if FORM == DERIVATIVE:
        terms = (tl.zeros_like(x), tl.zeros_like(x) + (order == 1).to(x.dtype))
    else:
        terms = (tl.zeros_like(x) + 1, x - origin)
    pulls = ()
    gaps = ()
    for j in tl.static_range(len(centres)):
        if FORM == DERIVATIVE:
            k, next_order = kernel_derivatives(x - centres[j], scale, alpha, order + 1)
            pulls = pulls + (-lengthscale * lengthscale * next_order,)
        else:
            k, pull, gap = kernel_terms(x - centres[j], scale, alpha, GAP, FORM)
            pulls, gaps = pulls + (k * pull,), gaps + (k * gap,)
        terms = terms + (k,)
    return terms, pulls, gaps


@triton.jit
def _mixed(terms: tl.tuple, curves: tl.tuple) -> tl.tuple:
    values = ()
    for f in tl.static_range(len(curves)):
        value = curves[f][0] * terms[0]
        for t in tl.static_range(1, len(terms)):
            value += curves[f][t] * terms[t]
        values = values + (value,)
    return values


@triton.jit
def _store_padding(
    matrix: tl.tensor,
    rows: tl.tuple,
    used: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Writes the constant feature and the zeros after it."""
    column = used + lanes(THREADS) % ALIGNMENT
    value = tl.where((column == used) & (order == 0), 1.0, 0.0)
    for first in range(rows[0], tl.where(used < width, rows[1], rows[0]), THREADS // ALIGNMENT):
        r = first + lanes(THREADS) // ALIGNMENT
        store_rounded(matrix + r * width + column, value, (r < rows[1]) & (column < width))


@kernel()
def features_forward_kernel(
    x: tl.tensor,  # (rows, inputs), or images
    basis: tl.tensor,
    factors: tl.tensor,  # (rows, inputs), or None
    matrix: tl.tensor,
    patches: tl.tuple,  # PatchSteps, or None
    inputs: tl.int64,
    width: tl.int64,
    order: tl.int64,
    rows: tl.int64,
    block_rows: tl.int64,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    CURVES: tl.constexpr,
    GROUP: tl.constexpr,
    CURVE_GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program fills the matrix for one block of rows and COLUMNS inputs."""
    SIZES: tl.constexpr = (POINTS, CURVES, GROUP, CURVE_GROUP)
    LANES: tl.constexpr = THREADS // COLUMNS
    row_block, input_block = program_pair(inputs, COLUMNS)
    start, stop = row_block * block_rows, tl.minimum((row_block + 1) * block_rows, rows)
    i = input_block * COLUMNS + lanes(THREADS) % COLUMNS
    fields = basis + tl.minimum(i, inputs - 1)
    for first_curve in range(0, CURVES, CURVE_GROUP):
        block = _load_block(fields, inputs, first_curve, 0, SIZES, FORM)
        for first_row in range(start, stop, DEPTH * LANES):
            first = first_row + lanes(THREADS) // COLUMNS
            xs = ()
            for d in tl.static_range(DEPTH):  # All loads start before anything waits for one.
                r = first + d * LANES
                source = x + _x_offsets(r, i, inputs, patches)
                xs = xs + (load_widened(source, (r < stop) & (i < inputs)),)
            values = ()
            for d in tl.static_range(DEPTH):
                values = values + _mixed(_terms(xs[d], block, order, False, FORM)[0], block[3])
            if POINTS > GROUP:
                for first_point in range(GROUP, POINTS, GROUP):
                    more = _load_block(fields, inputs, first_curve, first_point, SIZES, FORM)
                    sums = ()
                    for d in tl.static_range(DEPTH):
                        part = _mixed(_terms(xs[d], more, order, False, FORM)[0], more[3])
                        for f in tl.static_range(CURVE_GROUP):
                            sums = sums + (values[d * CURVE_GROUP + f] + part[f],)
                    values = sums
            for d in tl.static_range(DEPTH):
                r = first + d * LANES
                exists = (r < stop) & (i < inputs)
                factor = 1 if factors is None else load_widened(factors + r * inputs + i, exists)
                for f in tl.static_range(CURVE_GROUP):
                    target = matrix + r * width + ((first_curve + f) * inputs + i)
                    value = values[d * CURVE_GROUP + f] * factor
                    store_rounded(target, value, exists & (first_curve + f < CURVES))
    if input_block == 0:
        _store_padding(matrix, (start, stop), CURVES * inputs, width, order, THREADS)


@triton.jit
def _add_row(
    x: tl.tensor,
    grads: tl.tuple,
    factor: tl.tensor,
    block: tl.tuple,
    sums: tl.tuple,
    order: tl.tensor,
    KERNEL_GRADS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Returns the row's terms, the block's part of x's gradient, and the sums with the row added.

    The sums are those of each curve's fields, of the centres, and of the lengthscale and alpha.
    """
    _, settings, centres, curves = block
    by_field, by_centre, by_lengthscale, by_alpha = sums
    terms, pulls, gaps = _terms(x, block, order, KERNEL_GRADS, FORM)
    pulled = tl.zeros_like(x)
    new_centres = ()
    for j in tl.static_range(len(centres)):
        weight = curves[0][2 + j] * grads[0]
        for f in tl.static_range(1, len(curves)):
            weight += curves[f][2 + j] * grads[f]
        push = weight * pulls[j]
        pulled += push
        new_centres = new_centres + (by_centre[j] + push * factor,)
        if KERNEL_GRADS:
            by_lengthscale += push * (x - centres[j])
            if FORM != CAUCHY:
                by_alpha -= weight * gaps[j]
    grad_x = -pulled * reciprocal(settings[0] * settings[0])
    new_fields = ()
    for f in tl.static_range(len(curves)):
        if FORM != DERIVATIVE:
            grad_x += curves[f][1] * grads[f]
        factored = grads[f] * factor
        for t in tl.static_range(len(terms)):
            new_fields = new_fields + (by_field[f * len(terms) + t] + factored * terms[t],)
    return terms, grad_x, (new_fields, new_centres, by_lengthscale, by_alpha)


@triton.jit
def _over_lanes(value: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(value, (value.shape[0] // COLUMNS, COLUMNS)), 0)


@triton.jit
def _store_sums(
    target: tl.tensor,
    exists: tl.tensor,
    inputs: tl.tensor,
    firsts: tl.tuple,
    block: tl.tuple,
    sums: tl.tuple,
    SIZES: tl.constexpr,
) -> None:
    """The block's first curve takes the gradients of the shared fields, and the others zeros."""
    POINTS: tl.constexpr = SIZES[0]
    TERMS: tl.constexpr = 2 + SIZES[2]
    COLUMNS: tl.constexpr = target.shape[0]
    first_curve, first_point = firsts
    _, settings, _, curves = block
    by_field, by_centre, by_lengthscale, by_alpha = sums
    inverse_square = reciprocal(settings[0] * settings[0])
    by_origin = tl.zeros_like(inverse_square)  # The first centre is also the line's origin.
    for f in tl.static_range(len(curves)):
        by_origin -= curves[f][1] * by_field[f * TERMS]
    by_lengthscale *= inverse_square * reciprocal(settings[0])
    for f in tl.static_range(len(curves)):
        own = target + (first_curve + f) * (CENTRES + 2 * POINTS) * inputs
        is_curve = exists & (first_curve + f < SIZES[1])
        for t in tl.static_range(2):
            line = _over_lanes(by_field[f * TERMS + t], COLUMNS)
            tl.store(own + t * inputs, line, is_curve & (first_point == 0))
        tl.store(
            own + LENGTHSCALE * inputs, 0 if f else _over_lanes(by_lengthscale, COLUMNS), is_curve
        )
        tl.store(own + ALPHA * inputs, 0 if f else _over_lanes(by_alpha, COLUMNS), is_curve)
        for j in tl.static_range(SIZES[2]):
            centre = own + (CENTRES + first_point + j) * inputs
            is_point = is_curve & (first_point + j < POINTS)
            of_centre = by_centre[j] * inverse_square + (0 if j else by_origin)
            tl.store(centre, 0 if f else _over_lanes(of_centre, COLUMNS), is_point)
            of_weight = _over_lanes(by_field[f * TERMS + 2 + j], COLUMNS)
            tl.store(centre + POINTS * inputs, of_weight, is_point)


@triton.jit
def _repeated(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@kernel()
def features_backward_kernel(
    x: tl.tensor,  # (rows, inputs), or images
    basis: tl.tensor,
    factors: tl.tensor,  # (rows, inputs), or None
    matrix: tl.tensor,  # the features' gradient; with REMAKES the features replace it
    grad_x: tl.tensor,  # (rows, inputs), or None
    partials: tl.tensor,  # or None
    patches: tl.tuple,  # PatchSteps, or None
    inputs: tl.int64,
    width: tl.int64,
    order: tl.int64,
    rows: tl.int64,
    block_rows: tl.int64,
    KERNEL_GRADS: tl.constexpr,
    REMAKES: tl.constexpr,
    FORM: tl.constexpr,
    POINTS: tl.constexpr,
    CURVES: tl.constexpr,
    GROUP: tl.constexpr,
    CURVE_GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes, with g the features' gradient,

        grad_x[r, i] = sum over f of g[r, f, i] * basis[f, i]'(x[r, i])
        partials[f, field, i] = sum over r of g[r, f, i] * d basis[f, i](x[r, i]) / d field

    Each program handles one block of rows and COLUMNS inputs, once for each block of the basis.
    """
    SIZES: tl.constexpr = (POINTS, CURVES, GROUP, CURVE_GROUP)
    LANES: tl.constexpr = THREADS // COLUMNS
    row_block, input_block = program_pair(inputs, COLUMNS)
    start, stop = row_block * block_rows, tl.minimum((row_block + 1) * block_rows, rows)
    i = input_block * COLUMNS + lanes(THREADS) % COLUMNS
    fields, zero = basis + tl.minimum(i, inputs - 1), tl.zeros((THREADS,), basis.dtype.element_ty)
    for first_curve in range(0, CURVES, CURVE_GROUP):
        by_lengthscale, by_alpha = zero, zero
        for first_point in range(0, POINTS, GROUP):
            block = _load_block(fields, inputs, first_curve, first_point, SIZES, FORM)
            by_field, by_centre = _repeated(zero, CURVE_GROUP * (2 + GROUP)), _repeated(zero, GROUP)
            sums = by_field, by_centre, by_lengthscale, by_alpha
            for first_row in range(start, stop, DEPTH * LANES):
                first = first_row + lanes(THREADS) // COLUMNS
                loaded = ()
                for d in tl.static_range(DEPTH):  # All loads start before anything waits for one.
                    r = first + d * LANES
                    exists = (r < stop) & (i < inputs)
                    row = (load_widened(x + _x_offsets(r, i, inputs, patches), exists),)
                    for f in tl.static_range(CURVE_GROUP):
                        source = matrix + r * width + ((first_curve + f) * inputs + i)
                        row = row + (load_widened(source, exists & (first_curve + f < CURVES)),)
                    loaded = loaded + (row,)
                for d in tl.static_range(DEPTH):
                    r = first + d * LANES
                    exists, place = (r < stop) & (i < inputs), r * inputs + i
                    factor = 1.0 if factors is None else load_widened(factors + place, exists)
                    terms, own, sums = _add_row(
                        loaded[d][0], loaded[d][1:], factor, block, sums, order, KERNEL_GRADS, FORM
                    )
                    if grad_x is not None:
                        if POINTS > GROUP or CURVES > CURVE_GROUP:
                            is_later = first_curve + first_point > 0
                            own += tl.load(grad_x + place, exists & is_later, other=0)
                        store_rounded(grad_x + place, own, exists)
                    if REMAKES:
                        values = _mixed(terms, block[3])
                        for f in tl.static_range(CURVE_GROUP):
                            target = matrix + r * width + (f * inputs + i)
                            store_rounded(target, values[f] * factor, exists)
            by_lengthscale, by_alpha = sums[2], sums[3]
            if partials is not None:
                column = input_block * COLUMNS + lanes(COLUMNS)
                sum_target = partials + row_block * (CURVES * (CENTRES + 2 * POINTS)) * inputs
                firsts = first_curve, first_point
                _store_sums(
                    sum_target + column, column < inputs, inputs, firsts, block, sums, SIZES
                )
    if REMAKES and input_block == 0:
        _store_padding(matrix, (start, stop), CURVES * inputs, width, order, THREADS)
