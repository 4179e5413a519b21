"""The types that every backend agrees on: a layer's options and its solved curves.

A solved layer is one tensor of *curves*, ``(inputs, 4 + 2 points, outputs)``. Its fields are the
four below, then the centres, then the weights (csrc/args.h has the same table)::

    curve(x) = level + slope (x - centre[0]) + sum_j weight[j] k(x, centre[j])
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels import FITTED, Kernel

LEVEL, SLOPE, LENGTHSCALE, ALPHA, CENTRES = range(5)
MAX_POINTS = 64
MAX_ORDER = 16  # of a curve's derivative. At usual lengthscales, higher ones overflow float32.

MEANS = ("zero", "linear")
METHODS = ("auto", "exact", "table")
AUTOCASTS = ("off", "bfloat16", "float16")
# "summed" and "tied" map x of (rows, inputs) to (rows, outputs). "channels" maps x of
# (outer, outputs, inner) to the same shape, and its parameters have one input.
LAYOUTS = ("summed", "tied", "channels")

Grads = list[Tensor | None]  # A gradient that nobody asked for is None.


def field_count(points: int) -> int:
    return CENTRES + 2 * points


def point_count(curves: Tensor) -> int:
    return (curves.shape[1] - CENTRES) // 2


def split_fields(curves: Tensor) -> Sequence[Tensor]:
    """The level, the slope, the lengthscale with alpha, the centres and the weights."""
    points = point_count(curves)
    return torch.split(curves, [1, 1, CENTRES - LENGTHSCALE, points, points], 1)


def linear_terms(curves: Tensor) -> Tensor:
    """The level, the slope and the weights: the fields in which a curve is linear."""
    return torch.cat([curves[:, :LENGTHSCALE], curves[:, CENTRES + point_count(curves) :]], 1)


def curves_shape(control_y_shape: Sequence[int], layout: str) -> tuple[int, int, int]:
    outputs, inputs, points = control_y_shape
    return inputs, field_count(points), points if layout == "tied" else outputs


def plan_bytes(rows: int, inputs: int, points: int) -> int:
    """The room for the CPU table's sorted rows and its grids, where those have an ordinary size.

    Plans that do not fit are made again. Beyond 64 MB, memory is worth more than a second sort.
    """
    each_input = 6 * rows + (rows // 2048 + 2) * (64 * points + 512)
    room = 256 + inputs * each_input
    smaller = min if isinstance(room, int) else torch.sym_min  # The latter adds no guard.
    return smaller(room, 64 << 20)


class Solved(NamedTuple):
    """A layer after its solve. Only a tied layer has more than the curves."""

    curves: Tensor  # For a tied layer these are its basis: one cardinal curve for each point.
    coefficients: Tensor | None = None  # (outputs, inputs, points), which multiply the basis
    bias: Tensor | None = None  # (outputs,); other layers have it in their first input's levels
    slopes: Tensor | None = None  # (outputs, inputs), of lines that the coefficients leave out


class Kept(NamedTuple):
    """What a forward pass hands to its backward pass, which recomputes whatever is None."""

    curves: Tensor | None = None
    plans: Tensor | None = None  # the bytes of the CPU table's grids and sorted rows
    basis: Tensor | None = None  # These two are a tied layer's on a GPU, in its kernels' layout.
    weights: Tensor | None = None


class WantedGradients(NamedTuple):
    """The gradients that the backward of an evaluation is asked for."""

    x: bool
    curves: bool
    kernel: bool  # Without it, those of the curves' lengthscale and alpha may be left at zero.
    control_y: bool  # These are a tied layer's coefficients.


class Patches(NamedTuple):
    """How a convolution cuts patches from padded images. A sequence has a width of 1."""

    height: int
    width: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    groups: int

    def span(self, axis: int) -> int:
        """How many pixels lie between a patch's two ends, both included."""
        return (self[axis] - 1) * self[4 + axis] + 1

    def positions(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the result, for images of this size."""
        down = (height - self.span(0)) // self.stride_down + 1
        return down, (width - self.span(1)) // self.stride_across + 1


class Spec(NamedTuple):
    """Everything that a backend needs to know of a call besides its tensors."""

    layout: str
    mean: str
    method: str
    gain: float  # It multiplies every curve.
    patches: Patches | None = None  # With these, x and y are (images, channels, height, width).
    kernel: Kernel = (
        FITTED  # A rational one promises that every alpha is 1, which a backend may use.
    )
    full_shapes: bool = False  # This promises that no parameter broadcasts, beyond a tied layer's.
    keeps: bool = False  # A backward pass may follow, and will get what the forward keeps.
    order: int = 0  # The curves' derivatives of this order stand in for the curves.
    # Autocast will round the result to this dtype, so a backend need not compute more digits.
    autocast: str = "off"
    base: str = "none"  # In the "channels" layout, this function of x is added to the curves.
    for_product: bool = False  # Features have their inputs last, and may leave a redundant one out.
    members: int = 0  # With these, x is (members, rows, inputs): see backends/members.py.
    is_mixed: bool = False  # This is as in Jet, for the step of that name.
