"""Works out a network's memory and work from its shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._core import checks, memory
from ..._core.curves import field_count
from ..initial import initializer_bytes
from ..linear import GPLinear
from .units import Blocks, named_tensors

BLOCK_GRAIN = 64  # Whole SIMD vectors and GPU tiles, and enough units to share a table's stencils.
# A block's intermediates. A GPU needs more work in each launch.
_CPU_BLOCK_BYTES, _GPU_BLOCK_BYTES = 1 << 25, 1 << 28
ADVICE = (
    "Use fewer units, or build it on the meta device and spread it over more ranks with "
    "kstgp_fast.distributed.shard_units."
)


@dataclass(frozen=True)
class Estimate:
    """The cost of a training step with fused Adam. Bytes and work are those of the fullest rank."""

    neurons: int
    parameters: int
    parameter_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # the batch, and one block's solved curves and sums, with gradients
    block_size: int | None
    solves: int  # linear systems in a forward pass
    kernel_values: int  # in a forward pass by the exact method

    @property
    def training_bytes(self) -> int:
        held = self.parameter_bytes + self.buffer_bytes
        return held + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes

    def require(self, device: torch.device | str = "cpu") -> None:
        """Raises ValueError, with the figure, unless `training_bytes` are free on the device."""
        memory.require("training this network", self.training_bytes, torch.device(device), ADVICE)

    def __str__(self) -> str:
        parts = ", ".join(
            f"{name} {memory.in_words(getattr(self, f'{name}_bytes'))}"
            for name in ("parameter", "buffer", "gradient", "optimizer", "activation")
        )
        return (
            f"{self.neurons:,} neurons, {self.parameters:,} parameters\n"
            f"memory per rank: {memory.in_words(self.training_bytes)} ({parts})\n"
            f"forward pass per rank: {self.solves:,} solves, {self.kernel_values:,} kernel values"
        )


def _element_bytes(layer: GPLinear) -> int:
    return checks.compute_dtype(layer.control_y.dtype).itemsize


def _bytes_per_unit(inner: GPLinear, outer: GPLinear, rows: int) -> int:
    """Returns the bytes of a unit's solved curves and inner sums, with their gradients."""
    # Tied curves are solved once for each input, as one basis curve for each point.
    inner_curves = 0 if inner.tied else inner.in_features
    outer_curves = outer.num_points if outer.tied else outer.out_features
    elements = inner_curves * field_count(inner.num_points) + rows
    return 2 * (elements + outer_curves * field_count(outer.num_points)) * _element_bytes(inner)


def choose_blocks(
    setting: int | str | None, inner: GPLinear, outer: GPLinear, rows: int, units: int
) -> Blocks | None:
    """Returns the blocks in which to work through this many units, or None for all at once."""
    budget = _GPU_BLOCK_BYTES if inner.control_y.is_cuda else _CPU_BLOCK_BYTES
    if isinstance(setting, str):
        setting = max(budget // _bytes_per_unit(inner, outer, rows) // BLOCK_GRAIN, 1) * BLOCK_GRAIN
        if units <= 2 * setting:  # Two blocks would save too little to pay for their second solve.
            return None
    if setting is None or units <= setting:
        return None
    return Blocks(setting, keep_sums=rows * units * _element_bytes(inner) <= 2 * budget)


class HeldBytes(NamedTuple):
    parameters: int
    trained: int  # This is the part of `parameters` that needs gradients.
    buffers: int

    @property
    def total(self) -> int:
        return self.parameters + self.buffers


Sized = list[tuple[GPLinear, list[int]]]  # Each layer comes with its [outputs, inputs].


def _resized(inner: GPLinear, outer: GPLinear, units: int) -> Sized:
    """Pairs each layer with its [outputs, inputs] in a network of this many units."""
    return [(inner, [units, inner.in_features]), (outer, [outer.out_features, units])]


def held_bytes(inner: GPLinear, outer: GPLinear, units: int) -> HeldBytes:
    """Returns the memory that the two layers would hold if they had this many units."""
    return _held_bytes(_resized(inner, outer, units))


def _held_bytes(layers: Sized) -> HeldBytes:
    parameters = trained = buffers = 0
    for layer, batch in layers:
        elements = memory.layer_elements(batch, layer.num_points, layer.tied, layer.kernel)
        for name, tensor in named_tensors(layer).items():
            size = elements.get(name.removeprefix("raw_"), tensor.numel()) * tensor.element_size()
            if isinstance(tensor, torch.nn.Parameter):
                parameters += size
                trained += size * tensor.requires_grad
            else:
                buffers += size
    return HeldBytes(parameters, trained, buffers)


def require_room(
    inner: GPLinear, outer: GPLinear, units: int, device: torch.device, *, extra: int = 0
) -> None:
    """Raises unless the layers can be built with this many units, beside `extra` bytes."""
    _require_room(_resized(inner, outer, units), device, extra, ADVICE)


def require_room_for_stack(layers: Sequence[GPLinear], device: torch.device) -> None:
    """Raises unless layers like these, which may be on the meta device, can be built."""
    sized = [(layer, [layer.out_features, layer.in_features]) for layer in layers]
    _require_room(sized, device, 0, "Use narrower or fewer layers.")


def _require_room(layers: Sized, device: torch.device, extra: int, advice: str) -> None:
    held = _held_bytes(layers)
    drawn = max(
        initializer_bytes(batch, layer.num_points, layer.tied, layer.control_y.dtype)
        for layer, batch in layers
    )
    neurons = sum(outputs * inputs for _, (outputs, inputs) in layers)
    what = f"building {neurons:,} neurons ({memory.in_words(held.parameters)} of parameters)"
    memory.require_to_build(what, held.total + extra, drawn, device, advice)


def estimate(
    inner: GPLinear, outer: GPLinear, setting: int | str | None, rows: int, ranks: int
) -> Estimate:
    units, inputs, outputs = -(-inner.out_features // ranks), inner.in_features, outer.out_features
    parameters, trained, buffers = held_bytes(inner, outer, units)
    blocks = choose_blocks(setting, inner, outer, rows, units)
    block_size, kept_sums = (blocks.size, units * blocks.keep_sums) if blocks else (None, 0)
    batch = rows * (inputs + kept_sums + 2 * outputs) * _element_bytes(inner)
    inner_solves = inputs * (1 if inner.tied else units)
    outer_solves = units * (1 if outer.tied else outputs)
    return Estimate(
        neurons=inner.out_features * (inputs + outputs),
        parameters=sum(p.numel() for layer in (inner, outer) for p in layer.parameters()),
        parameter_bytes=parameters,
        buffer_bytes=buffers,
        gradient_bytes=trained,
        optimizer_bytes=2 * trained,
        activation_bytes=batch + (block_size or units) * _bytes_per_unit(inner, outer, rows),
        block_size=block_size,
        solves=inner_solves + outer_solves,
        kernel_values=rows * (inner_solves * inner.num_points + outer_solves * outer.num_points),
    )
