"""Runs a layer as products on tensor cores, with each curve as a Chebyshev series.

    y[r, o] = sum over i and k of T_k(u[r, i]) * coefficients[i, k, o]

That is one matrix product for each order k. The coefficients shrink geometrically, so only the
first orders need split operands and three products. For the others, one product of 16-bit numbers
is enough. The backward takes x's gradient from a series of the slopes. It carries the coefficients'
gradient to the nodes, and the exact backward takes it on from there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core.curves import Grads, Spec, WantedGradients
from ..exact import layer as exact
from ..high_low import pitch
from ..launch import (
    BATCH_BYTES,
    DOT_WEIGHT,
    LONGEST_SUM,
    Machine,
    ceil_div,
    launch,
    machine_of,
    once_per_shape,
    power_of_two,
    precision_of,
)
from ..partial_sums import sum_partials
from ..plan import Plan
from .coefficients import ORDER_BLOCK, coefficients_of, gradient_at_nodes
from .operands import high_low_of, variables_of
from .planning import INPUT_GROUP, make_plan, order_capacity
from .products import series_coefficient_kernel, series_forward_kernel, series_input_kernel

# A series ends at exp(-first), and its terms down to exp(-second) are split. At 13.5, with every
# curve as sharp as the sharpest, outputs err by 7e-6. A single float16 product errs by 3e-4 and a
# bfloat16 one by 2.4e-3, so in full precision the other terms cost a quarter of the tolerances.
FORWARD_DECAYS = {
    "full": (13.5, 5.1),
    "tf32": (13.5, 0.0),
    "float16": (10.0, 1.0),
    "bfloat16": (7.5, 0.0),
}
_BACKWARD_DECAYS = {
    "full": (13.5, 6.2),
    "tf32": (13.5, 2.0),
    "float16": (10.5, 4.0),
    "bfloat16": (8.0, 0.0),
}


class _Tile(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    warps: int
    stages: int


# The inner key is Machine.wide_products. The wide tiles were the fastest on an H100, although they
# spill outside their loops. The narrow ones are the largest that fit a small GPU without spilling.
_TILES = {
    "forward": {True: _Tile(128, 32, 128, 8, 4), False: _Tile(128, 16, 64, 8, 2)},
    "input": {True: _Tile(128, 64, 128, 8, 3), False: _Tile(128, 32, 64, 8, 2)},
    "coefficient": {True: _Tile(32, 16, 256, 4, 3), False: _Tile(32, 32, 128, 8, 2)},
}


@once_per_shape
def _sized_tile(
    product: str, machine: Machine, rows: int, inputs: int, outputs: int
) -> dict[str, int]:
    tile = _TILES[product][machine.wide_products]
    sizes = {
        "ROWS": machine.tile(tile.rows, rows, 1024),
        "INPUTS": machine.tile(tile.inputs, inputs, INPUT_GROUP.value),
        "OUTPUTS": machine.tile(min(power_of_two(outputs), tile.outputs), outputs, 256),
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return {**{name: max(size, 16) for name, size in sizes.items()}, **options}


def _tile(product: str, x: Tensor, outputs: int) -> dict[str, int]:
    return _sized_tile(product, machine_of(x.device), *x.shape, outputs)


def _panels(curves: Tensor) -> list[slice]:
    """Cuts the outputs into panels, so that one input group's coefficients fit the workspace."""
    group_bytes = min(len(curves), INPUT_GROUP.value) * order_capacity(curves) * curves.itemsize
    size = max(BATCH_BYTES // group_bytes // 256, 1) * 256
    return [slice(first, first + size) for first in range(0, curves.shape[2], size)]


def _joined(panels: list[Tensor]) -> Tensor:
    return panels[0] if len(panels) == 1 else torch.cat(panels, -1)


def _batches(curves: Tensor, plan: Plan) -> Iterator[tuple[slice, Tensor, Plan]]:
    """Cuts the inputs into batches of whole groups, whose coefficients fit the workspace."""
    group_bytes = (
        INPUT_GROUP.value * order_capacity(curves) * pitch(curves.shape[2]) * curves.itemsize
    )
    groups = ceil_div(len(curves), INPUT_GROUP.value)
    size = INPUT_GROUP.value * ceil_div(
        groups, ceil_div(groups, max(BATCH_BYTES // group_bytes, 1))
    )
    for first in range(0, len(curves), size):
        batch = slice(first, first + size)
        yield batch, curves[batch], Plan._make(tensor[batch] for tensor in plan)


def _forward_panel(x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    plan, tile = (
        make_plan(x, curves, *FORWARD_DECAYS[precision_of(spec)]),
        _tile("forward", x, outputs),
    )
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(outputs, tile["OUTPUTS"])
    splits = machine_of(x.device).splits(
        2 * DOT_WEIGHT * programs, ceil_div(inputs, tile["INPUTS"]), 1, 4 * rows * outputs
    )
    y, largest = exact.forward_partials(x, curves, spec, None, plan, splits), plan.bounds.amax(0)
    variables, _ = variables_of(x, plan, True, False)
    for batch, own, batch_plan in _batches(curves, plan):
        launch(
            series_forward_kernel,
            (programs, splits),
            *(
                variables[:, batch],
                batch_plan.counts,
                largest,
                coefficients_of(own, batch_plan, largest),
            ),
            *(y, len(own), rows, inputs, outputs),
            CAPACITY=order_capacity(curves),
            **tile,
        )
    return sum_partials(y, x.dtype)


def forward(x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    panels = (curves[..., panel].contiguous() for panel in _panels(curves))
    return _joined([_forward_panel(x, panel, spec) for panel in panels])


def _series_gradient(
    angles: Tensor, grad_high_low: Tensor, curves: Tensor, plan: Plan, tile: dict[str, int]
) -> Tensor:
    """Returns the gradient of one batch's coefficients, as (batch, capacity, pitch)."""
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
            series_coefficient_kernel,
            (programs, splits, order_blocks),
            *(angles, grad_high_low, plan.counts, grad_series, first, min(at_once, blocks - first)),
            *(batch, rows, outputs),
            **tile,
        )
    return sum_partials(grad_series, curves.dtype)


def _backward_panel(
    grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients
) -> Grads:
    (rows, inputs), outputs = x.shape, curves.shape[2]
    plan = make_plan(x, curves, *_BACKWARD_DECAYS[precision_of(spec, wanted.kernel)])
    grad_x, grad_curves = exact.backward(grad, x, curves, spec, wanted, plan=plan)
    variables, angles = variables_of(x, plan, wanted.x, wanted.curves)
    grad_high_low = high_low_of(grad)
    shared = {"SPLIT_GRAD": grad.dtype != torch.bfloat16, "CAPACITY": order_capacity(curves)}
    if grad_x is not None:
        tile = {**_tile("input", x, outputs), **shared}
        for batch, own, batch_plan in _batches(curves, plan):
            launch(
                series_input_kernel,
                (ceil_div(len(own), tile["INPUTS"]) * ceil_div(rows, tile["ROWS"]),),
                *(
                    variables[:, batch],
                    grad_high_low,
                    batch_plan.counts,
                    coefficients_of(own, batch_plan, None),
                ),
                *(grad_x[:, batch], len(own), rows, inputs, outputs),
                **tile,
            )
    del variables
    if grad_curves is not None:
        tile = {**_tile("coefficient", x, outputs), **shared}
        for batch, own, batch_plan in _batches(curves, plan):
            nodes = gradient_at_nodes(
                _series_gradient(angles[batch], grad_high_low, own, batch_plan, tile),
                own,
                batch_plan,
            )
            _, found = exact.backward(
                *nodes, own, spec, wanted._replace(x=False), node_counts=batch_plan.counts
            )
            assert found is not None
            grad_curves[batch].add_(found)
            del nodes, found
    return [grad_x, grad_curves]


def backward(grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients) -> Grads:
    grad_x, panels = None, []
    for panel in _panels(curves):
        operands = grad[:, panel].contiguous(), x, curves[..., panel].contiguous()
        by_x, by_curves = _backward_panel(*operands, spec, wanted)
        if by_x is not None:
            grad_x = by_x if grad_x is None else grad_x.add_(by_x)
        if by_curves is not None:
            panels.append(by_curves)
    return [None if grad_x is None else grad_x.to(x.dtype), _joined(panels) if panels else None]
