"""Turns curves into Chebyshev coefficients through exact values at the nodes, and back.

The coefficients are (inputs, capacity, 2, pitch), with a high and a low 16-bit number for each.
They are allocated at full capacity, but only the orders in use are ever touched.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...._core.curves import point_count
from .. import high_low
from ..covariance import FITTED
from ..curve import CENTRES, curve_slopes, curve_values
from ..device_math import add_product, lanes, program_pair
from ..high_low import ALIGNMENT, pitch, pitch_of
from ..launch import ceil_div, float32_precision, kernel, launch, machine_of
from ..plan import HIGH, LOW, ORDERS, SPLIT_ORDERS, Plan, plan_entry
from .planning import chebyshev, order_capacity

ORDER_BLOCK = tl.constexpr(4)  # The coefficients' gradient comes in blocks of so many orders.
_MOST_COPIES = tl.constexpr(2)


@triton.jit
def gradient_slots(orders: tl.tensor, CAPACITY: tl.constexpr) -> tl.tuple:
    """Returns the slots that a series' gradient takes, and how many partial sums of it fit."""
    slots = tl.maximum(tl.cdiv(orders, ORDER_BLOCK), 1) * ORDER_BLOCK
    return slots.to(tl.int64), tl.minimum(CAPACITY // slots, _MOST_COPIES)


@triton.jit
def _transform(order: tl.tensor, node: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns (1 if order == 0 else 2) / count * T_order(node), the cosine transform's weight."""
    weight = chebyshev(order, node, count) * (
        tl.where(order == 0, 1.0, 2.0) * tl.div_rn(1.0, count.to(tl.float32))
    )
    return tl.where((order < count) & (node < count), weight, 0)


@triton.jit
def _has_series(
    intervals: tl.tensor, bounds: tl.tensor, i: tl.tensor, o: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    size = tl.load(bounds + i * outputs + o, o < outputs, other=-1)
    return tl.where(plan_entry(intervals, i, LOW) <= plan_entry(intervals, i, HIGH), size, -1) >= 0


@kernel("coefficients")
def series_transform_kernel(
    curves: tl.tensor,  # (inputs, fields, outputs)
    intervals: tl.tensor,  # (inputs, COLUMNS)
    counts: tl.tensor,  # (inputs, COLUMNS)
    bounds: tl.tensor,  # (inputs, outputs)
    nodes: tl.tensor,  # (inputs, capacity)
    largest: tl.tensor,  # (outputs,) for values in float16, or None for slopes in bfloat16
    coefficients: tl.tensor,  # (inputs, capacity, 2, pitch)
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    POINTS: tl.constexpr,
    CAPACITY: tl.constexpr,
    TERMS: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes coefficients[i, k, o] = sum over n of transform[k, n] * curve[i, o](nodes[i, n]).

    Without `largest`, it transforms the curves' slopes instead. Each program handles one input and
    one block of outputs. A curve that is left to the exact kernel gets zeros.
    """
    i, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    own_o = tl.minimum(o, outputs - 1)
    fields = curves + i * (CENTRES + 2 * POINTS) * outputs + own_o
    served = _has_series(intervals, bounds, i, o, outputs)
    count, step = plan_entry(counts, i, ORDERS).to(tl.int32), pitch_of(outputs)
    for first_order in range(0, count, TERMS):
        order = first_order + tl.arange(0, TERMS)[:, None]
        sums = tl.zeros((TERMS, OUTPUTS), tl.float32)
        for first_node in range(0, count, NODES):
            node = first_node + tl.arange(0, NODES)
            at = tl.load(nodes + i * CAPACITY + tl.minimum(node, count - 1))[:, None]
            if largest is None:
                found = curve_slopes(at, fields, outputs, POINTS, FITTED)
            else:
                found = curve_values(at, fields, outputs, POINTS, FITTED)
            sums = add_product(_transform(order, node[None, :], count), found, sums, PRECISION)
        if largest is not None:
            sums *= tl.div_rn(1.0, high_low.float16_unit(tl.load(largest + own_o)))
        high, low = high_low.split(tl.where(served, sums, 0), largest is None)
        target = coefficients + (i * CAPACITY + order) * (2 * step) + o
        tl.store(target, high, (order < count) & (o < step))
        tl.store(target + step, low, (order < plan_entry(counts, i, SPLIT_ORDERS)) & (o < step))


@kernel("grad_series")
def series_adjoint_kernel(
    grad_series: tl.tensor,  # (inputs, capacity, pitch)
    intervals: tl.tensor,  # (inputs, COLUMNS)
    counts: tl.tensor,  # (inputs, COLUMNS)
    bounds: tl.tensor,  # (inputs, outputs)
    nodes: tl.tensor,  # (inputs, capacity)
    positions: tl.tensor,  # (capacity, inputs)
    grad_nodes: tl.tensor,  # (inputs, capacity, outputs)
    inputs: tl.int64,
    outputs: tl.int64,
    PRECISION: tl.constexpr,
    CAPACITY: tl.constexpr,
    TERMS: tl.constexpr,
    NODES: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Computes grad_nodes[i, n, o] = sum over k of transform[k, n] * grad_series[i, k, o].

    Each program handles one input and one block of outputs, and adds up the partial sums in
    `grad_series` as it reads them. It also copies the nodes to `positions`, in the layout of an x.
    """
    i, output_block = program_pair(outputs, OUTPUTS)
    o = output_block * OUTPUTS + lanes(OUTPUTS)[None, :]
    served = _has_series(intervals, bounds, i, o, outputs)
    count, step = plan_entry(counts, i, ORDERS).to(tl.int32), pitch_of(outputs)
    slots, copies = gradient_slots(count, CAPACITY)
    for first_node in range(0, count, NODES):
        node = first_node + tl.arange(0, NODES)[:, None]
        sums = tl.zeros((NODES, OUTPUTS), tl.float32)
        for first_order in range(0, count, TERMS):
            order = first_order + tl.arange(0, TERMS)
            inside = (order < count)[:, None] & (o < step)
            found = tl.zeros((TERMS, OUTPUTS), tl.float32)
            for copy in tl.static_range(_MOST_COPIES):
                source = grad_series + (i * CAPACITY + copy * slots + order[:, None]) * step + o
                found += tl.load(source, inside & (copy < copies), other=0)
            sums = add_product(_transform(order[None, :], node, count), found, sums, PRECISION)
        target = grad_nodes + (i * CAPACITY + node) * outputs + o
        tl.store(target, tl.where(served, sums, 0), (node < count) & (o < outputs))
        at = tl.load(nodes + i * CAPACITY + node, node < count)
        tl.store(positions + node * inputs + i, at, (node < count) & (output_block == 0))


def _tile(curves: Tensor, terms: int, nodes: int) -> tuple[tuple[int], dict[str, int | str]]:
    (inputs, _, outputs), machine = curves.shape, machine_of(curves.device)
    output_block = max(machine.tile(machine.product_columns // 2, outputs, 256), ALIGNMENT.value)
    return (inputs * ceil_div(outputs, output_block),), {
        "PRECISION": float32_precision(),
        "CAPACITY": order_capacity(curves),
        "TERMS": machine.tile(terms, 64, 64),
        "NODES": machine.tile(nodes, 64, 64),
        "OUTPUTS": output_block,
        "num_stages": 1,
    }


def coefficients_of(curves: Tensor, plan: Plan, largest: Tensor | None) -> Tensor:
    """Returns the values' coefficients, in units that suit each output's `largest` curve.

    Without `largest`, it returns the slopes' coefficients.
    """
    inputs, _, outputs = curves.shape
    shape = inputs, order_capacity(curves), 2, pitch(outputs)
    coefficients = curves.new_empty(shape, dtype=high_low.storage(bfloat=largest is None))
    grid, tile = _tile(curves, terms=64, nodes=16)
    launch(
        series_transform_kernel,
        grid,
        *(curves, *plan, largest, coefficients, outputs),
        POINTS=point_count(curves),
        **tile,
    )
    return coefficients


def gradient_at_nodes(grad_series: Tensor, curves: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the curves' values at the nodes, and the nodes' positions."""
    (inputs, _, outputs), capacity = curves.shape, order_capacity(curves)
    grad_nodes = curves.new_empty((inputs, capacity, outputs))
    positions = curves.new_empty((capacity, inputs))
    grid, tile = _tile(curves, terms=16, nodes=64)
    operands = grad_series, *plan, positions, grad_nodes, inputs, outputs
    launch(series_adjoint_kernel, grid, *operands, **tile)
    return grad_nodes, positions
