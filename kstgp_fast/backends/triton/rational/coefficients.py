"""Turns curves into the series' coefficients, in closed form from their centres and weights.

The coefficients are (inputs, slots, halves, pitch), where the halves are a high and perhaps a low
16-bit number. Pair k has its real part in slot 2 k + 1, and its imaginary part in the next. B[0] is
real, so pair 0 needs only the latter. The slopes' series therefore has room in slot 1 for the
coefficient of t, and it keeps the lines' slopes in slot 0.
"""

import triton
import triton.language as tl

from .. import high_low
from ..curve import CENTRES, LENGTHSCALE, LEVEL, SLOPE
from ..device_math import lanes, program_pair, threads_last
from ..high_low import pitch_of
from ..launch import kernel
from .basis import SPREAD, first_remainder, next_term
from .plan import COUNTS, HAS_LEFTOVERS, PAIRS, ROOT_TWO, SPLIT_PAIRS, choose_poles, judge_curves

# The forward's features are float16 too. This factor keeps the digits of small ones.
FEATURE_SCALE = tl.constexpr(2.0**14)


def slot_count(capacity: int) -> int:
    return 2 * capacity + 3


@triton.jit
def _over_points(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _expand(
    fields: tl.tensor,
    outputs: tl.tensor,
    served: tl.tensor,
    factor: tl.tensor,
    poles: tl.tuple,
    pairs: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    SLOPES: tl.constexpr,
    HALVES: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """Writes some curves' coefficients times `factor`, and zeros after their last pair."""
    middle, per_height, _ = poles
    step, j = pitch_of(outputs), lanes(PADDED)[:, None, None]
    real = served & (j < POINTS)
    centres = fields + (CENTRES + j) * outputs
    gamma = tl.where(real, (tl.load(centres, real, other=0) - middle) * per_height, 0)
    beta = tl.load(fields + LENGTHSCALE * outputs, served, other=0) * per_height * ROOT_TWO
    amplitude = tl.load(centres + POINTS * outputs, real, other=0) * (beta * factor)
    if SLOPES:
        slope = tl.load(fields + SLOPE * outputs, served, other=0)
        high_low.store(target, step, slope, mask, SLOPES, HALVES)
        # These two are what is left of the kernel function's slope / envelope^2 at infinity.
        by_t = beta * (2 * SPREAD * SPREAD) * _over_points(amplitude)
        high_low.store(target + HALVES * step, step, by_t, mask, SLOPES, HALVES)
        last_imaginary = beta * (6 * SPREAD * SPREAD) * _over_points(amplitude * gamma)
    else:
        last_imaginary = beta * SPREAD * _over_points(amplitude)
    last_real = tl.zeros_like(last_imaginary)
    remainder = first_remainder(gamma, beta, SLOPES)
    for k in range(pairs + 1):
        term, remainder = next_term(remainder, gamma, beta, k)
        own_real = _over_points(amplitude * term[2 if SLOPES else 0])
        own_imaginary = _over_points(amplitude * term[3 if SLOPES else 1])
        pair = target + (2 * k + 1) * (HALVES * step)
        high_low.store(pair, step, last_real - own_real, mask & (k > 0), SLOPES, HALVES)
        pair += HALVES * step
        high_low.store(pair, step, last_imaginary - own_imaginary, mask, SLOPES, HALVES)
        last_real, last_imaginary = own_real, own_imaginary
    # A product's tile spans several cells, and runs to the longest of their series.
    for half in range((2 * pairs + 3) * HALVES, (2 * CAPACITY + 3) * HALVES):
        tl.store(target + half * step, 0, mask)


@kernel()
def rational_expansion_kernel(
    curves: tl.tensor,  # (inputs, fields, outputs)
    poles: tl.tensor,  # These three are the Plan, which this kernel writes.
    counts: tl.tensor,
    leftovers: tl.tensor,
    coefficients: tl.tensor,  # (inputs, slots, HALVES, pitch), or None for the plan alone
    slopes: tl.tensor,  # (pitch, pitch of the inputs), of the lines; or None with SLOPES
    columns: tl.tensor,  # (groups, 2, pitch): a group's unit and its lines' sum at the middles
    inputs: tl.int64,
    outputs: tl.int64,
    of_curve: tl.float32,  # These four are an Accuracy.
    least: tl.float32,
    most: tl.float32,
    unsplit: tl.float32,
    SLOPES: tl.constexpr,
    HALVES: tl.constexpr,
    POINTS: tl.constexpr,
    PADDED: tl.constexpr,
    CAPACITY: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes coefficients[i, k, o] = sum over j of weight[j] beta (e[k - 1] - e[k]) of basis.py.

    With SLOPES they are those of the curves' slopes, in bfloat16. Otherwise they are float16, in a
    unit that suits each output of a group. Each program plans one cell, and then expands its curves
    OUTPUTS at a time. Every cell of an input finds the same poles, and the first one stores them.
    """
    group, block = program_pair(outputs, BLOCK)
    i = group * GROUP + lanes(GROUP)[None, :, None]
    own_i, step = tl.minimum(i, inputs - 1), pitch_of(outputs)
    first_fields = own_i * (CENTRES + 2 * POINTS) * outputs
    own_poles = choose_poles(curves, own_i, outputs, POINTS)
    middle, per_height, _ = own_poles
    tl.store(poles + 2 * i, middle, (i < inputs) & (block == 0))
    tl.store(poles + 2 * i + 1, per_height, (i < inputs) & (block == 0))

    o = block * BLOCK + lanes(BLOCK)[None, None, :]
    fields = curves + threads_last(first_fields + tl.minimum(o, outputs - 1), BLOCK)
    served, pairs, split_pairs, bound = judge_curves(
        fields, outputs, own_poles, (of_curve, least, most, unsplit), SLOPES, POINTS, CAPACITY
    )
    exists, pairs = (i < inputs) & (o < outputs), tl.max(pairs)
    record = counts + tl.program_id(0).to(tl.int64) * COUNTS
    tl.store(record + PAIRS, pairs)
    tl.store(record + SPLIT_PAIRS, tl.max(split_pairs))
    tl.store(record + HAS_LEFTOVERS, tl.max((~served).to(tl.int32)))
    tl.store(leftovers + i * outputs + o, (~served).to(tl.int8), exists)
    if slopes is not None:
        slope = tl.load(fields + SLOPE * outputs)
        level = tl.load(fields + LEVEL * outputs)
        level += slope * (middle - tl.load(fields + CENTRES * outputs))
        level = tl.sum(tl.where(served & exists, level, 0), 1, keep_dims=True)
        unit = high_low.float16_unit(tl.max(bound, 1, keep_dims=True))
        # A tf32 product wants the dimension that it sums over to be the contiguous one.
        stored = (i < pitch_of(inputs)) & (o < step)
        tl.store(slopes + o * pitch_of(inputs) + i, tl.where(served & exists, slope, 0), stored)
        tl.store(columns + 2 * group * step + o, unit, o < step)
        tl.store(columns + (2 * group + 1) * step + o, level, o < step)

    if coefficients is not None:
        tl.debug_barrier()  # Other threads may read what this one has just stored.
        for first in range(block * BLOCK, tl.minimum((block + 1) * BLOCK, step), OUTPUTS):
            part = first + lanes(OUTPUTS)[None, None, :]
            inside = (i < inputs) & (part < outputs)
            left = tl.load(leftovers + threads_last(i * outputs + part, OUTPUTS), inside, other=1)
            if SLOPES:
                factor = -per_height
            else:
                factor = 1 / tl.load(columns + 2 * group * step + part, part < step, other=1)
            series = i * ((2 * CAPACITY + 3) * HALVES) * step + part
            _expand(
                curves + threads_last(first_fields + part, OUTPUTS), outputs, inside & (left == 0),
                factor, own_poles, pairs,
                coefficients + threads_last(series, OUTPUTS), (i < inputs) & (part < step),
                SLOPES, HALVES, POINTS, PADDED, CAPACITY,
            )  # fmt: skip
