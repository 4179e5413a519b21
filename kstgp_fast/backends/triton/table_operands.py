"""x and the incoming gradient as the table's products read them: converted once, and padded."""

import triton.language as tl
from torch import Tensor

from . import halves
from .device_math import arccos, lanes, load_widened, program_pair
from .launch import ceil_div, kernel, launch, machine_of
from .table_plan import GROUP, Plan, serves, to_series
from .table_series import pitch, pitch_of


@kernel("variables", "angles", "padded_rows")
def table_variable_kernel(
    x: tl.tensor,
    windows: tl.tensor,
    variables: tl.tensor,  # (padded rows, pitch of the inputs): u, or NaN if left over; or None
    angles: tl.tensor,  # (inputs, padded rows): arccos(u), or -1 if left over; or None
    rows: tl.int64,
    padded_rows: tl.int64,
    inputs: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    row_block, group = program_pair(inputs, GROUP)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    i = group * GROUP + lanes(GROUP)[None, :]
    inside, own = (r < rows) & (i < inputs), tl.minimum(i, inputs - 1)
    values = load_widened(x + r * inputs + i, inside)
    u, served = to_series(values, windows, own), inside & serves(values, windows, own)
    if variables is not None:
        step = pitch_of(inputs)
        tl.store(variables + r * step + i, tl.where(served, u, float("nan")), i < step)
    if angles is not None:
        tl.store(angles + i * padded_rows + r, tl.where(served, arccos(u), -1), i < inputs)


@kernel("grad", "parts", "outputs")
def table_split_kernel(
    grad: tl.tensor,
    parts: tl.tensor,  # (padded rows, 2, pitch)
    rows: tl.int64,
    outputs: tl.int64,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row_block, output_block = program_pair(outputs, OUTPUTS)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    high, low = halves.split(load_widened(grad + r * outputs + o, (r < rows) & (o < outputs)), True)
    step = pitch_of(outputs)
    tl.store(parts + r * (2 * step) + o, high, o < step)
    tl.store(parts + r * (2 * step) + step + o, low, o < step)


def _padded_rows(x: Tensor) -> int:
    """Whole tiles of every kernel, which then need no mask."""
    unit = max(machine_of(x.device).tile(256, len(x), 1024), 16)
    return ceil_div(len(x), unit) * unit


def variables_of(x: Tensor, plan: Plan, plain: bool, as_angles: bool) -> tuple[Tensor, Tensor]:
    (rows, inputs), padded = x.shape, _padded_rows(x)
    variables = plan.windows.new_empty((padded * plain, pitch(inputs)))
    angles = plan.windows.new_empty((inputs, padded * as_angles))
    row_block = max(machine_of(x.device).tile(32, rows, 1024), 16)
    launch(
        table_variable_kernel,
        (padded // row_block * ceil_div(inputs, GROUP.value),),
        *(x, plan.windows, variables if plain else None, angles if as_angles else None),
        *(rows, padded, inputs),
        ROWS=row_block,
    )
    return variables, angles


def parts_of(grad: Tensor) -> Tensor:
    (rows, outputs), machine, padded = grad.shape, machine_of(grad.device), _padded_rows(grad)
    parts = grad.new_empty((padded, 2, pitch(outputs)), dtype=halves.storage(bfloat=True))
    row_block, output_block = machine.tile(32, rows, 1024), max(machine.tile(64, outputs, 256), 16)
    grid = (padded // row_block * ceil_div(outputs, output_block),)
    launch(
        table_split_kernel, grid, grad, parts, rows, outputs, ROWS=row_block, OUTPUTS=output_block
    )
    return parts
