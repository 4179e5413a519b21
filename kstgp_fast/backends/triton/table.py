"""The table method: exact values on each input's grid, times a tile of stencil weights.

The forward multiplies the weights by the curves' values. The backward multiplies their transpose by
the incoming gradient and runs the exact backward on the nodes; x's gradient comes from a table of
exact slopes. A table is allocated at full capacity, but only its first nodes are ever touched.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...curves import point_count
from ..base import Grads, Needs
from . import summed
from .curve import CENTRES, curve_slopes, curve_values
from .device_math import add_product, lanes, load_widened, program, program_pair, reciprocal, share
from .launch import (
    BATCH_BYTES,
    DOT_WEIGHT,
    ceil_div,
    dot_options,
    dot_precision,
    kernel,
    launch,
    machine_of,
    power_of_two,
    total,
)
from .table_plan import (
    COLUMNS,
    INVERSE_SPACING,
    LOWEST_CELL,
    SPACING,
    TAPS,
    Plan,
    locate,
    make_plan,
    node_capacity,
    node_count,
    node_positions,
)


@triton.jit
def _stencils(
    x: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    i: tl.tensor,
    first_row: tl.tensor,
    first_node: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
) -> tl.tensor:
    """(rows, nodes) of Lagrange weights: eight in a row that the grid serves, and zeros.

    A row's eight nodes have different remainders modulo eight. So one weight is computed for each
    remainder, and the tile only has to place it.
    """
    r = first_row + lanes(ROWS)[None, :, None]
    pointers = tl.broadcast_to(x + tl.minimum(r, rows - 1) * inputs + i, (1, ROWS, TAPS))
    x_tile = tl.load(pointers).to(tl.float32)
    cell, served = locate(x_tile, grids, i)
    cell = tl.where(served, cell, 0)
    grid = grids + i * COLUMNS
    t = (x_tile - cell * tl.load(grid + SPACING)) * tl.load(grid + INVERSE_SPACING)
    # The weights below divide by the distance to a node, which must not be zero.
    t = tl.where(tl.abs(t) < 1e-20, 1e-20, tl.where(t == 1, 1 - 2.0**-24, t))
    lowest = tl.load(counts + i * COLUMNS + LOWEST_CELL)
    start = cell.to(tl.int32) - (lowest + first_node).to(tl.int32)
    tap = (tl.arange(0, TAPS)[None, None, :] - start) & (TAPS - 1)
    product = (t + 3) * (t + 2) * (t + 1) * t * (t - 1) * (t - 2) * (t - 3) * (t - 4)
    edge = tl.minimum(tap, 7 - tap)
    share_of_tap = tl.where(
        edge < 2, tl.where(edge == 0, 1 / 5040, 1 / 720), tl.where(edge == 2, 1 / 240, 1 / 144)
    )
    weight = product * reciprocal(t - (tap - 3).to(tl.float32)) * share_of_tap
    weight = tl.where(served, tl.where(tap & 1 == 1, weight, -weight), 0)
    octet = tl.arange(0, NODES // TAPS)[:, None, None]
    placed = tl.where((start + tap) >> 3 == octet, weight, 0)
    return tl.reshape(tl.permute(placed, (1, 0, 2)), (ROWS, NODES))


@kernel("table", "outputs")
def table_fill_kernel(
    curves: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    sharp: tl.tensor,
    table: tl.tensor,  # values (inputs, outputs, nodes), or slopes (inputs, nodes, outputs)
    outputs: tl.int64,
    SLOPES: tl.constexpr,
    POINTS: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHUNK: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Fills whole chunks. The products' inner dimension lies last, as the tensor cores want it."""
    i, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    own_o = tl.minimum(o, outputs - 1)
    fields = curves + i * (CENTRES + 2 * POINTS) * outputs + own_o
    served = tl.load(sharp + i * outputs + own_o) == 0
    count = node_count(counts, i)
    for first in range(0, tl.cdiv(count, CHUNK) * CHUNK, NODES):
        node = first + lanes(NODES)[:, None]
        found = tl.zeros((NODES, OUTPUTS), tl.float32)
        if first < count:
            at = node_positions(grids, counts, i, node)
            if SLOPES:
                found = curve_slopes(at, fields, outputs, POINTS)
            else:
                found = curve_values(at, fields, outputs, POINTS)
        offsets = node * outputs + o if SLOPES else o * CAPACITY + node
        target = table + i * CAPACITY * outputs + offsets
        tl.store(target, tl.where(served & (node < count), found, 0), o < outputs)


@kernel()
def table_order_kernel(
    counts: tl.tensor,
    order: tl.tensor,
    inputs: tl.int64,
    CAPACITY: tl.constexpr,
    NODES: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Lists the chunks in use after their number, so that the forward is one pipelined loop."""
    listed = tl.zeros((), tl.int64)
    chunk = lanes(CAPACITY // NODES)[None, :]
    for first in range(0, inputs, INPUTS):
        i = first + lanes(INPUTS)
        chunks = tl.cdiv(node_count(counts, tl.minimum(i, inputs - 1)), NODES)
        chunks = tl.where(i < inputs, chunks, 0)
        target = order + (1 + listed + tl.cumsum(chunks, 0) - chunks)[:, None] + chunk
        tl.store(target, i[:, None] * (CAPACITY // NODES) + chunk, chunk < chunks[:, None])
        listed += tl.sum(chunks, 0)
    tl.store(order, listed)


@kernel("table", "y", "outputs")
def table_forward_kernel(
    x: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,  # (splits, rows, outputs), added to
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row_block, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    columns = table + tl.minimum(o, outputs - 1) * CAPACITY + lanes(NODES)[:, None]
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    start, stop = share(tl.load(order), 1, 1)
    for index in range(start, stop):
        chunk = tl.load(order + 1 + index)
        i = chunk // (CAPACITY // NODES)
        first_node = chunk % (CAPACITY // NODES) * NODES
        weights = _stencils(
            x, grids, counts, i, row_block * ROWS, first_node, rows, inputs, ROWS, NODES
        )
        values = tl.load(columns + (i * CAPACITY * outputs + first_node))
        sums = add_product(weights, values, sums, PRECISION)
    r = row_block * ROWS + lanes(ROWS)[:, None]
    target = y + (program(1) * rows + r) * outputs + o
    inside = (r < rows) & (o < outputs)
    tl.store(target, tl.load(target, inside) + sums, inside)


@kernel("grad", "slopes", "outputs")
def table_input_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    slopes: tl.tensor,
    grad_x: tl.tensor,  # (rows, inputs), added to
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    row_block, i = program_pair(batch, 1)
    r = row_block * ROWS + lanes(ROWS)
    by_x = tl.load(grad_x + r * inputs + i, r < rows, other=0)
    for first_node in range(0, node_count(counts, i), NODES):
        columns = slopes + (i * CAPACITY + first_node + lanes(NODES)[None, :]) * outputs
        sums = tl.zeros((ROWS, NODES), tl.float32)
        for first in range(0, outputs, OUTPUTS):
            o = first + lanes(OUTPUTS)
            inside = (r < rows)[:, None] & (o < outputs)[None, :]
            g = load_widened(grad + r[:, None] * outputs + o[None, :], inside)
            matrix = tl.load(columns + o[:, None], (o < outputs)[:, None], other=0)
            sums = add_product(g, matrix, sums, PRECISION)
        weights = _stencils(
            x, grids, counts, i, row_block * ROWS, first_node, rows, inputs, ROWS, NODES
        )
        by_x += tl.sum(weights * sums, 1)
    tl.store(grad_x + r * inputs + i, by_x, r < rows)


@kernel("grad", "grad_nodes", "outputs")
def table_node_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    grids: tl.tensor,
    counts: tl.tensor,
    sharp: tl.tensor,
    positions: tl.tensor,  # (nodes, inputs of the batch)
    grad_nodes: tl.tensor,  # (row splits, inputs of the batch, nodes, outputs)
    batch: tl.int64,
    rows: tl.int64,
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    CAPACITY: tl.constexpr,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    i, output_block = program_pair(outputs, OUTPUTS)
    first_node = program(2) * NODES
    if first_node < node_count(counts, i):
        o = output_block * OUTPUTS + lanes(OUTPUTS)[:, None]
        sums = tl.zeros((OUTPUTS, NODES), tl.float32)
        start, stop = share(rows, ROWS, 1)
        for first in range(start, stop, ROWS):
            weights = _stencils(x, grids, counts, i, first, first_node, rows, inputs, ROWS, NODES)
            r = first + lanes(ROWS)[None, :]
            g = load_widened(grad + r * outputs + o, (r < rows) & (o < outputs))
            sums = add_product(g, weights, sums, PRECISION)
        node = first_node + lanes(NODES)[None, :]
        served = tl.load(sharp + i * outputs + o, o < outputs, other=0) == 0
        target = grad_nodes + ((program(1) * batch + i) * CAPACITY + node) * outputs + o
        tl.store(target, tl.where(served, sums, 0), o < outputs)
        if (output_block == 0) & (program(1) == 0):
            tl.store(positions + node * batch + i, node_positions(grids, counts, i, node))


def bytes_per_input(curves: Tensor) -> int:
    return node_capacity(curves) * curves.shape[2] * curves.itemsize


def _batches(curves: Tensor, plan: Plan) -> Iterator[tuple[slice, Plan]]:
    """As many inputs at a time as the workspace has tables for."""
    inputs = len(curves)
    size = ceil_div(inputs, ceil_div(inputs, BATCH_BYTES // bytes_per_input(curves)))
    for first in range(0, inputs, size):
        batch = slice(first, first + size)
        yield batch, Plan._make(tensor[batch] for tensor in plan)


def _tile(x: Tensor, curves: Tensor, rows: int, nodes: int, outputs: int) -> dict[str, int]:
    machine, all_outputs = machine_of(x.device), curves.shape[2]
    output_block = machine.tile(min(max(power_of_two(all_outputs), 16), outputs), all_outputs, 256)
    return {
        "CAPACITY": node_capacity(curves),
        "ROWS": machine.tile(rows, len(x), 1024),
        "NODES": machine.tile(nodes, node_capacity(curves), 128),
        "OUTPUTS": output_block,
        **dot_options(rows, output_block),
    }


def _filled(curves: Tensor, plan: Plan, chunk: int, *, slopes: bool) -> Tensor:
    (inputs, _, outputs), machine = curves.shape, machine_of(curves.device)
    table = curves.new_empty(inputs * node_capacity(curves) * outputs)
    output_block = machine.tile(64, outputs, 256)
    launch(
        table_fill_kernel,
        (inputs * ceil_div(outputs, output_block),),
        *(curves, *plan, table, outputs),
        SLOPES=slopes,
        POINTS=point_count(curves),
        CAPACITY=node_capacity(curves),
        CHUNK=chunk,
        NODES=machine.tile(16, chunk, chunk),
        OUTPUTS=output_block,
    )
    return table


def forward(x: Tensor, curves: Tensor) -> Tensor:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    plan, machine = make_plan(x, curves), machine_of(x.device)
    tile = _tile(x, curves, 128, 32, machine.product_columns)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine.splits(DOT_WEIGHT * programs, inputs, 2, 4 * rows * outputs)
    y = summed.forward_partials(x, curves, plan, splits)
    for batch, part in _batches(curves, plan):
        size = len(part.counts)
        order = part.counts.new_empty(1 + size * tile["CAPACITY"] // tile["NODES"])
        launch(
            table_order_kernel,
            (1,),
            *(part.counts, order, size),
            CAPACITY=tile["CAPACITY"],
            NODES=tile["NODES"],
            INPUTS=128,
        )
        launch(
            table_forward_kernel,
            (programs, splits),
            *(x[:, batch], part.grids, part.counts, order),
            _filled(curves[batch], part, tile["NODES"], slopes=False),
            *(y, rows, inputs, outputs),
            PRECISION=dot_precision(curves.dtype),
            **tile,
        )
    return total(y, x.dtype)


def _add_input_gradient(
    grad_x: Tensor, grad: Tensor, x: Tensor, inputs: int, curves: Tensor, plan: Plan
) -> None:
    """`grad_x`, `x` and `curves` are a batch of the `inputs`."""
    tile = _tile(x, curves, 128, 64, machine_of(x.device).product_columns // 4)
    launch(
        table_input_kernel,
        (len(curves) * ceil_div(len(x), tile["ROWS"]),),
        *(x, grad, plan.grids, plan.counts, _filled(curves, plan, tile["NODES"], slopes=True)),
        *(grad_x, len(curves), len(x), inputs, curves.shape[2]),
        PRECISION=dot_precision(curves.dtype),
        **tile,
    )


def _curve_gradient(
    grad: Tensor, x: Tensor, inputs: int, curves: Tensor, plan: Plan, needs: Needs
) -> Tensor:
    """`x` and `curves` are a batch of the `inputs`."""
    (rows, batch), outputs, tile = x.shape, curves.shape[2], _tile(x, curves, 32, 64, 128)
    programs = batch * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(x.device).splits(
        DOT_WEIGHT * programs, ceil_div(rows, tile["ROWS"]), 8, batch * bytes_per_input(curves)
    )
    positions = curves.new_empty((tile["CAPACITY"], batch))
    allocate = curves.new_empty if splits == 1 else curves.new_zeros  # The sum reads every node.
    grad_nodes = allocate((splits, batch, tile["CAPACITY"], outputs))
    launch(
        table_node_kernel,
        (programs, splits, tile["CAPACITY"] // tile["NODES"]),
        *(x, grad, *plan, positions, grad_nodes, batch, rows, inputs, outputs),
        PRECISION=dot_precision(curves.dtype),
        **tile,
    )
    grad_nodes, needs = total(grad_nodes, torch.float32), needs._replace(x=False)
    found = summed.backward(grad_nodes, positions, curves, needs, node_counts=plan.counts)[1]
    assert found is not None
    return found


def backward(grad: Tensor, x: Tensor, curves: Tensor, needs: Needs) -> Grads:
    plan, inputs = make_plan(x, curves), x.shape[1]
    grad_x, grad_curves = summed.backward(grad, x, curves, needs, plan)
    for batch, part in _batches(curves, plan):
        if grad_x is not None:
            _add_input_gradient(grad_x[:, batch], grad, x[:, batch], inputs, curves[batch], part)
        if grad_curves is not None:
            found = _curve_gradient(grad, x[:, batch], inputs, curves[batch], part, needs)
            grad_curves[batch].add_(found)
    return [None if grad_x is None else grad_x.to(x.dtype), grad_curves]
