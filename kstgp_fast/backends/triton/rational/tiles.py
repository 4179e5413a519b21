"""Works out, once for each shape, how the rational series' kernels are launched."""

from typing import NamedTuple

from ..curve import group_size
from ..high_low import pitch
from ..launch import DOT_WEIGHT, THREADS, Geometry, Machine, ceil_div, once_per_shape, power_of_two
from .backward import gradient_pairs
from .plan import Accuracy

_MOST_SUM_SPLITS = 128  # Each neuron adds up so many partial sums of its level's gradient.


class _Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    warps: int
    stages: int


# These are the largest tiles that do not spill inside a run of products, and whose stages fit in
# shared memory. None has been timed with these kernels. The inner key is Machine.wide_products.
_TILES = {
    "forward": {True: _Tile(128, 32, 128, 8, 4), False: _Tile(128, 16, 64, 8, 2)},
    "input": {True: _Tile(128, 64, 64, 8, 3), False: _Tile(128, 32, 64, 8, 2)},
    "coefficient": {True: _Tile(32, 16, 128, 4, 3), False: _Tile(32, 16, 64, 4, 2)},
}
# These serve where the others would leave over half of the processors without a program, and on
# GPUs with tensor memory, which the others exceed.
_SMALL_TILES = {"forward": _Tile(64, 16, 64, 4, 3), "input": _Tile(64, 32, 64, 4, 3)}


class Shape(NamedTuple):
    """Everything about one batch of inputs that its launches depend on."""

    machine: Machine
    rows: int
    batch: int
    outputs: int
    points: int
    accuracy: Accuracy

    @property
    def halves(self) -> int:
        return 1 + self.accuracy.splits

    @property
    def capacity(self) -> int:
        """The most pairs. They serve lengthscales down to about two thirds of the spacing."""
        return round(max(self.points - 1, 5) * self.accuracy.most / 3.8)

    @property
    def padded_rows(self) -> int:
        """These are whole tiles of every kernel, which then need no mask."""
        unit = max(self.machine.tile(128, self.rows, 1024), 16)
        return ceil_div(self.rows, unit) * unit


def _tile(product: str, shape: Shape) -> _Tile:
    machine, rows, batch, outputs = shape[:4]
    tile = _TILES[product][machine.wide_products]
    columns = ceil_div(*((outputs, tile.outputs) if product == "forward" else (batch, tile.inputs)))
    if machine.has_tensor_memory or 2 * ceil_div(rows, tile.rows) * columns < machine.processors:
        tile = _SMALL_TILES.get(product, tile)
    sizes = (
        machine.tile(tile.rows, rows, 1024),
        machine.tile(tile.inputs, batch, 64),
        machine.tile(min(power_of_two(outputs), tile.outputs), outputs, 256),
    )
    return _Tile(*(max(size, 16) for size in sizes), *tile[3:])  # type: ignore[call-arg]


def _cell(shape: Shape) -> dict[str, int]:
    """The forward takes one group at a time, since a group's coefficients share their unit."""
    block = max(shape.machine.tile(16, shape.outputs, 256), 16)
    return {"GROUP": _tile("forward", shape).inputs, "BLOCK": block}


def _product(product: str, shape: Shape) -> tuple[_Tile, dict[str, int]]:
    tile = _tile(product, shape)
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs, "HALVES": shape.halves, **_cell(shape)}
    return tile, {**sizes, "num_warps": tile.warps, "num_stages": tile.stages}


def _curve(shape: Shape) -> dict[str, int]:
    return {"POINTS": shape.points, "CAPACITY": shape.capacity}


@once_per_shape
def expansion(shape: Shape) -> tuple[Geometry, tuple[int, int]]:
    """Returns the launch, and the numbers of groups and blocks."""
    cell, padded = _cell(shape), power_of_two(shape.points)
    cells = ceil_div(shape.batch, cell["GROUP"]), ceil_div(shape.outputs, cell["BLOCK"])
    at_once = cell["BLOCK"] if shape.machine.large_tiles else min(128 // padded, cell["BLOCK"])
    own = {"HALVES": shape.halves, "PADDED": padded, "OUTPUTS": at_once, "num_warps": 8}
    return Geometry((cells[0] * cells[1],), {**cell, **_curve(shape), **own}), cells


@once_per_shape
def forward(shape: Shape) -> Geometry:
    tile, constants = _product("forward", shape)
    programs = ceil_div(shape.rows, tile.rows) * ceil_div(shape.outputs, tile.outputs)
    return Geometry((programs,), {**constants, **_curve(shape)})


@once_per_shape
def operands(machine: Machine, padded_rows: int, inputs: int, outputs: int) -> Geometry:
    widest = max(inputs, pitch(outputs))
    rows, columns = machine.tile(32, padded_rows, 1024), machine.tile(32, widest, 256)
    blocks, steps = ceil_div(widest, columns), padded_rows // rows
    splits = machine.splits(blocks, steps, max(ceil_div(steps, _MOST_SUM_SPLITS), 2), 0)
    return Geometry((blocks, splits), {"ROWS": rows, "COLUMNS": columns})


@once_per_shape
def input_gradient(shape: Shape) -> Geometry:
    tile, constants = _product("input", shape)
    programs = ceil_div(shape.rows, tile.rows) * ceil_div(shape.batch, tile.inputs)
    return Geometry((programs,), {**constants, **_curve(shape), "INPUTS": tile.inputs})


@once_per_shape
def coefficient_gradient(shape: Shape) -> Geometry:
    """The grid is (tiles of neurons, splits of the rows, blocks of two pairs)."""
    tile, constants = _product("coefficient", shape)
    programs = ceil_div(shape.batch, tile.inputs) * ceil_div(shape.outputs, tile.outputs)
    pairs = gradient_pairs(shape.capacity)
    # A usual series fills half of its capacity.
    splits = shape.machine.splits(
        DOT_WEIGHT * programs * pairs // 8,
        shape.padded_rows // tile.rows,
        16,
        4 * shape.batch * 2 * pairs * pitch(shape.outputs),
    )
    return Geometry((programs, splits, pairs // 2), {**constants, "INPUTS": tile.inputs})


@once_per_shape
def adjoint(shape: Shape) -> Geometry:
    machine, rows, batch, outputs, points, _ = shape
    across = min(power_of_two(outputs), THREADS)
    sizes = machine.tile(THREADS // across, batch, 64), machine.tile(across, outputs, 256)
    constants = {
        "POINTS": points,
        "PIECE": group_size(points),
        "PIECE_LANES": machine.tile(min(power_of_two(points), 8), points, 64),
        "DEPTH": 4,
        "ROWS": machine.tile(THREADS, ceil_div(rows, 4), 4096),
        "INPUTS": sizes[0],
        "OUTPUTS": sizes[1],
    }
    programs = ceil_div(batch, sizes[0]) * ceil_div(outputs, sizes[1])
    return Geometry((programs,), {**constants, **_cell(shape)})
