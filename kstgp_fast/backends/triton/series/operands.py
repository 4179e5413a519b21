"""Converts and pads x and the incoming gradient once, into the form that the products read."""

import triton.language as tl
from torch import Tensor

from .. import high_low
from ..device_math import arccos, lanes, load_widened, program_pair
from ..high_low import pitch, pitch_of
from ..launch import ceil_div, kernel, launch, machine_of
from ..plan import Plan, serves
from .planning import INPUT_GROUP, series_variable


@kernel("variables", "angles", "padded_rows")
def series_variable_kernel(
    x: tl.tensor,  # (rows, inputs)
    intervals: tl.tensor,  # (inputs, COLUMNS)
    variables: tl.tensor,  # (padded rows, pitch of the inputs), or None
    angles: tl.tensor,  # (inputs, padded rows), or None
    rows: tl.int64,
    padded_rows: tl.int64,
    inputs: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    """Computes the series' variable u[r, i] from x[r, i], and its angle arccos(u[r, i]).

    Each program handles ROWS rows of one group of inputs. It marks padding, and any value that is
    left to the exact kernel, with a variable of NaN and an angle of -1.
    """
    row_block, group = program_pair(inputs, INPUT_GROUP)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    i = group * INPUT_GROUP + lanes(INPUT_GROUP)[None, :]
    inside, own = (r < rows) & (i < inputs), tl.minimum(i, inputs - 1)
    values = load_widened(x + r * inputs + i, inside)
    u, served = series_variable(values, intervals, own), inside & serves(values, intervals, own)
    if variables is not None:
        step = pitch_of(inputs)
        tl.store(variables + r * step + i, tl.where(served, u, float("nan")), i < step)
    if angles is not None:
        tl.store(angles + i * padded_rows + r, tl.where(served, arccos(u), -1), i < inputs)


@kernel("grad", "grad_high_low", "outputs")
def series_split_kernel(
    grad: tl.tensor,  # (rows, outputs)
    grad_high_low: tl.tensor,  # (padded rows, 2, pitch of the outputs)
    rows: tl.int64,
    outputs: tl.int64,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes high = bfloat16(grad[r, o]) and low = bfloat16(grad[r, o] - high).

    Each program handles one tile of rows and outputs, and writes zeros to the padding.
    """
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    high, low = high_low.split(
        load_widened(grad + r * outputs + o, (r < rows) & (o < outputs)), True
    )
    step = pitch_of(outputs)
    tl.store(grad_high_low + r * (2 * step) + o, high, o < step)
    tl.store(grad_high_low + r * (2 * step) + step + o, low, o < step)


def _padded_rows(x: Tensor) -> int:
    """Rounds the rows up to whole tiles of every kernel, which then need no mask."""
    unit = max(machine_of(x.device).tile(256, len(x), 1024), 16)
    return ceil_div(len(x), unit) * unit


def variables_of(
    x: Tensor, plan: Plan, as_variables: bool, as_angles: bool
) -> tuple[Tensor, Tensor]:
    """Returns x as variables and as angles. A form that is not asked for is empty."""
    (rows, inputs), padded = x.shape, _padded_rows(x)
    variables = plan.intervals.new_empty((padded * as_variables, pitch(inputs)))
    angles = plan.intervals.new_empty((inputs, padded * as_angles))
    row_block = max(machine_of(x.device).tile(32, rows, 1024), 16)
    launch(
        series_variable_kernel,
        (padded // row_block * ceil_div(inputs, INPUT_GROUP.value),),
        *(x, plan.intervals, variables if as_variables else None, angles if as_angles else None),
        *(rows, padded, inputs),
        ROWS=row_block,
    )
    return variables, angles


def high_low_of(grad: Tensor) -> Tensor:
    (rows, outputs), machine, padded = grad.shape, machine_of(grad.device), _padded_rows(grad)
    grad_high_low = grad.new_empty((padded, 2, pitch(outputs)), dtype=high_low.storage(bfloat=True))
    row_block, output_block = machine.tile(32, rows, 1024), max(machine.tile(64, outputs, 256), 16)
    grid = (padded // row_block * ceil_div(outputs, output_block),)
    launch(
        series_split_kernel,
        grid,
        grad,
        grad_high_low,
        rows,
        outputs,
        ROWS=row_block,
        OUTPUTS=output_block,
    )
    return grad_high_low
