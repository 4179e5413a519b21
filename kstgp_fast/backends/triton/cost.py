"""Estimates a training step's time by each method, from the shapes alone.

Work is counted in cycles of one multiprocessor. The fitted kernel's constants come from timings on
one H100, which docs/gpu.md lists. The Cauchy kernel's are scaled from those by instruction counts,
and other GPUs' by their published rates.
"""

import math
from typing import NamedTuple

from .launch import Machine, ceil_div


class _Rates(NamedTuple):
    """What one multiprocessor does in a cycle."""

    lanes: int  # float32 instructions
    tensor: int  # float16 multiply-adds that are summed in float32
    memory: int  # bytes


# The key is the compute capability. Cards that share one differ, and these are the slower ones'.
_RATES = {
    80: _Rates(64, 1024, 10),
    86: _Rates(128, 256, 5),
    89: _Rates(128, 256, 3),
    90: _Rates(128, 2048, 13),
    100: _Rates(128, 2048, 20),  # Its narrow tiles are not expected to use its faster tensor cores.
    120: _Rates(128, 256, 4),
}
_CYCLES_PER_SECOND = 1.75e9
# Beside each multiply-add of a product, a wide tile spends so many issue slots on its features.
_FEATURE_SLOTS = 0.065


class _Kernel(NamedTuple):
    exact_slots: float  # issue slots for a kernel value and its gradients
    products: dict[str, float]  # 16-bit ones in a table's step at six points, by precision
    neuron_bytes: float  # A table takes as long for a neuron as moving so much memory does.
    table_host_seconds: float


_EXACT_HOST_SECONDS = 1.35e-3
_KERNELS = {
    # The Chebyshev series' length depends on x. This one lies between uniform and N(0, 1) inputs.
    "fitted": _Kernel(
        62, {"full": 350, "tf32": 240, "float16": 230, "bfloat16": 110}, 13e3, 3.2e-3
    ),
    "cauchy": _Kernel(25, {"full": 220, "tf32": 160, "float16": 190, "bfloat16": 90}, 2e3, 1.5e-3),
}


def step_seconds(
    machine: Machine, rows: int, inputs: int, outputs: int, points: int, kernel: str, precision: str
) -> tuple[float, float]:
    """Returns the times by the exact kernel and by the table, on an NVIDIA GPU."""
    rates = _RATES[max(known for known in _RATES if known <= machine.capability)]
    own, length = _KERNELS[kernel], max(points - 1, 5) / 5
    exact = rows * inputs * outputs * points * own.exact_slots / rates.lanes

    # Narrow tiles are padded, and building their features takes as long as a wide tile's product.
    padded = ceil_div(rows, 128) * 128 * ceil_div(inputs, 32) * 32 * ceil_div(outputs, 128) * 128
    busy = min(ceil_div(rows, 64) * ceil_div(outputs, 64) / machine.processors, 1)
    # Only one of the three products cannot share out anything but rows and outputs.
    table = padded * own.products[precision] * length * (2 + 1 / busy) / 3
    table *= 1 / rates.tensor + _FEATURE_SLOTS * 128 / machine.product_columns / rates.lanes
    table += inputs * outputs * own.neuron_bytes * length * max(points / 6, 1) ** 0.5 / rates.memory

    # The host launches while the GPU works, so the two times overlap in part.
    per_second = machine.processors * _CYCLES_PER_SECOND
    return (
        math.hypot(exact / per_second, _EXACT_HOST_SECONDS),
        math.hypot(table / per_second, own.table_host_seconds),
    )
