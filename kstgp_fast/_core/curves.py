"""What every backend agrees on: a layer's parameters, its options, and its solved curves.

A solved layer is one tensor of *curves*, ``(inputs, 4 + 2 points, outputs)``. Its fields are the
four below, then the centres, then the weights (csrc/args.h has the same table)::

    curve(x) = level + slope (x - centre[0]) + sum_j weight[j] k(x, centre[j])
"""

from typing import NamedTuple

from torch import Tensor

LEVEL, SLOPE, LENGTHSCALE, ALPHA, CENTRES = range(5)
MAX_POINTS = 64

KERNEL_NAMES = ("lengthscale", "alpha", "noise")
MEANS = ("zero", "linear")
METHODS = ("auto", "exact", "table")
# summed, tied: x (rows, inputs) -> (rows, outputs).
# channels: x (outer, outputs, inner) -> the same shape; the parameters have one input.
LAYOUTS = ("summed", "tied", "channels")


def field_count(points: int) -> int:
    return CENTRES + 2 * points


def point_count(curves: Tensor) -> int:
    return (curves.shape[1] - CENTRES) // 2


class Neurons(NamedTuple):
    """Float32 or float64 parameters. All but control_y may have size 1 along any dimension."""

    control_x: Tensor  # (outputs, inputs, points)
    control_y: Tensor  # (outputs, inputs, points)
    lengthscale: Tensor  # (outputs, inputs)
    alpha: Tensor  # (outputs, inputs)
    noise: Tensor  # (outputs, inputs)

    def expanded(self) -> "Neurons":
        shape = self.control_y.shape
        kernel = (tensor.expand(shape[:2]) for tensor in self[2:])
        return Neurons(self.control_x.expand(shape), self.control_y, *kernel)


class Spec(NamedTuple):
    layout: str
    mean: str
    method: str
    gain: float  # multiplies every curve
