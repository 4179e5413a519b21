"""The table method: each curve as a Chebyshev series, and the layer as products on tensor cores.

    y[r, o] = sum_k sum_i T_k(u[r, i]) coefficient[i, k, o]

is one matrix product for each order k. The coefficients shrink geometrically, so only the first
orders need split operands and three products; for the others, one product of 16-bit numbers does.
The backward takes x's gradient from a table of the slopes. The coefficients' gradient goes to the
nodes, and through the exact backward there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.curves import Grads
from ..base import WantedGradients
from . import summed
from .launch import (
    BATCH_BYTES,
    DOT_WEIGHT,
    LONGEST_SUM,
    ceil_div,
    launch,
    machine_of,
    power_of_two,
    tf32_allowed,
    total,
)
from .table_operands import parts_of, variables_of
from .table_plan import GROUP, Plan, make_plan, order_capacity
from .table_products import table_coefficient_kernel, table_forward_kernel, table_input_kernel
from .table_series import ORDER_BLOCK, at_nodes, pitch, table_of

# Terms down to exp(-decay) are split, by whether tf32 is allowed. A single float16 product errs by
# 3e-4 and a bfloat16 one by 2.4e-3; what is left costs a quarter of the tolerances.
_FORWARD_DECAY = {False: 5.1, True: 0.0}
_BACKWARD_DECAY = {False: 6.2, True: 2.0}


class _Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    stages: int = 3


# By Machine.wide_products. The largest that do not spill, and whose stages fit in shared memory.
_TILES = {
    "forward": {True: _Tile(128, 16, 128), False: _Tile(128, 16, 64, stages=2)},
    "input": {True: _Tile(128, 64, 64), False: _Tile(128, 32, 64, stages=2)},
    "coefficient": {True: _Tile(64, 32, 128), False: _Tile(32, 32, 128, stages=2)},
}


def _tile(product: str, x: Tensor, outputs: int) -> dict[str, int]:
    machine = machine_of(x.device)
    tile = _TILES[product][machine.wide_products]
    sizes = {
        "ROWS": machine.tile(tile.rows, len(x), 1024),
        "INPUTS": machine.tile(tile.inputs, x.shape[1], GROUP.value),
        "OUTPUTS": machine.tile(min(power_of_two(outputs), tile.outputs), outputs, 256),
    }
    options = {"num_warps": 8, "num_stages": tile.stages}
    return {**{name: max(size, 16) for name, size in sizes.items()}, **options}


def _panels(curves: Tensor) -> list[slice]:
    """As many outputs at a time as the workspace has one group's tables for."""
    group_bytes = min(len(curves), GROUP.value) * order_capacity(curves) * curves.itemsize
    size = max(BATCH_BYTES // group_bytes // 256, 1) * 256
    return [slice(first, first + size) for first in range(0, curves.shape[2], size)]


def _joined(panels: list[Tensor]) -> Tensor:
    return panels[0] if len(panels) == 1 else torch.cat(panels, -1)


def _batches(curves: Tensor, plan: Plan) -> Iterator[tuple[slice, Plan]]:
    """As many groups of inputs at a time as the workspace has tables for."""
    group_bytes = GROUP.value * order_capacity(curves) * pitch(curves.shape[2]) * curves.itemsize
    groups = ceil_div(len(curves), GROUP.value)
    size = GROUP.value * ceil_div(groups, ceil_div(groups, max(BATCH_BYTES // group_bytes, 1)))
    for first in range(0, len(curves), size):
        batch = slice(first, first + size)
        yield batch, Plan._make(tensor[batch] for tensor in plan)


def _forward_panel(x: Tensor, curves: Tensor) -> Tensor:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    plan, tile = make_plan(x, curves, _FORWARD_DECAY[tf32_allowed()]), _tile("forward", x, outputs)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(x.device).splits(
        2 * DOT_WEIGHT * programs, ceil_div(inputs, tile["INPUTS"]), 1, 4 * rows * outputs
    )
    y, largest = summed.forward_partials(x, curves, plan, splits), plan.sizes.amax(0)
    variables, _ = variables_of(x, plan, True, False)
    for batch, part in _batches(curves, plan):
        launch(
            table_forward_kernel,
            (programs, splits),
            *(variables[:, batch], part.counts, largest, table_of(curves[batch], part, largest)),
            *(y, len(part.counts), rows, inputs, outputs),
            CAPACITY=order_capacity(curves),
            **tile,
        )
    return total(y, x.dtype)


def forward(x: Tensor, curves: Tensor) -> Tensor:
    panels = (curves[..., panel].contiguous() for panel in _panels(curves))
    return _joined([_forward_panel(x, panel) for panel in panels])


def _series_gradient(
    angles: Tensor, parts: Tensor, curves: Tensor, plan: Plan, tile: dict[str, int]
) -> Tensor:
    (batch, rows), outputs, capacity = angles.shape, curves.shape[2], order_capacity(curves)
    shape, order_blocks = (batch, capacity, pitch(outputs)), capacity // ORDER_BLOCK.value
    programs = ceil_div(batch, tile["INPUTS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(angles.device).splits(
        2 * programs * order_blocks, rows // tile["ROWS"], 16, 4 * torch.Size(shape).numel()
    )
    grad_series = curves.new_empty((splits, *shape))
    blocks, at_once = rows // tile["ROWS"], splits * max(LONGEST_SUM // tile["ROWS"], 1)
    for first in range(0, blocks, at_once):
        launch(
            table_coefficient_kernel,
            (programs, splits, order_blocks),
            *(angles, parts, plan.counts, grad_series, first, min(at_once, blocks - first)),
            *(batch, rows, outputs),
            **tile,
        )
    return total(grad_series, curves.dtype)


def _backward_panel(grad: Tensor, x: Tensor, curves: Tensor, wanted: WantedGradients) -> Grads:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    plan = make_plan(x, curves, _BACKWARD_DECAY[tf32_allowed()])
    grad_x, grad_curves = summed.backward(grad, x, curves, wanted, plan)
    (variables, angles), parts = variables_of(x, plan, wanted.x, wanted.curves), parts_of(grad)
    shared = {"SPLIT_GRAD": grad.dtype != torch.bfloat16, "CAPACITY": order_capacity(curves)}
    if grad_x is not None:
        tile = {**_tile("input", x, outputs), **shared}
        for batch, part in _batches(curves, plan):
            own = curves[batch]
            launch(
                table_input_kernel,
                (ceil_div(len(own), tile["INPUTS"]) * ceil_div(rows, tile["ROWS"]),),
                *(variables[:, batch], parts, part.counts, table_of(own, part, None)),
                *(grad_x[:, batch], len(own), rows, inputs, outputs),
                **tile,
            )
    del variables
    if grad_curves is not None:
        tile = {**_tile("coefficient", x, outputs), **shared}
        for batch, part in _batches(curves, plan):
            own = curves[batch]
            nodes = at_nodes(_series_gradient(angles[batch], parts, own, part, tile), own, part)
            _, found = summed.backward(*nodes, own, wanted._replace(x=False), None, part.counts)
            assert found is not None
            grad_curves[batch].add_(found)
            del nodes, found
    return [grad_x, grad_curves]


def backward(grad: Tensor, x: Tensor, curves: Tensor, wanted: WantedGradients) -> Grads:
    grad_x, panels = None, []
    for panel in _panels(curves):
        operands = grad[:, panel].contiguous(), x, curves[..., panel].contiguous()
        by_x, by_curves = _backward_panel(*operands, wanted)
        if by_x is not None:
            grad_x = by_x if grad_x is None else grad_x.add_(by_x)
        if by_curves is not None:
            panels.append(by_curves)
    return [None if grad_x is None else grad_x.to(x.dtype), _joined(panels) if panels else None]
