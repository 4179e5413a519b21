"""The four launches that a GPU backend provides for tied layers, and the arrays that they take.

Every array is contiguous, and has the inputs last wherever a thread works on one input:

    basis     (curves, fields, inputs)        The first curve has the centres and the kernel.
    matrix    (rows, width)                   Feature j of input i is in column j * inputs + i.
    weights   (outputs, width)                These are the matching coefficients.
    partials  (row blocks, *basis.shape)      They add up to the basis's gradient.

Where the width leaves room, the features are followed by a constant one and then by zeros. The
constant is 1 at order 0 and otherwise 0, and its weight is the output's level. So the bias and its
gradient ride along in the products.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._core.curves import Spec

THREADS = 128  # Every block has so many.
ALIGNMENT = 16  # Tensor cores need the width to be a multiple of 8, and memory likes twice that.


class PatchSteps(NamedTuple):
    """Where x lies in images. A row is (image, down, across), and an input (channel, tap)."""

    positions: int
    positions_across: int
    by_image: int
    by_down: int
    by_across: int
    taps: int
    taps_across: int
    by_channel: int
    by_tap_down: int
    by_tap_across: int


class FeatureShape(NamedTuple):
    """All that the launches need to know besides the tensors and the number of rows."""

    spec: Spec
    dtype: torch.dtype  # of the parameters, the basis and the factors
    x_dtype: torch.dtype
    matrix_dtype: torch.dtype
    inputs: int
    points: int
    # A solve or a set of weights with one curve fewer than points leaves the middle one out.
    curves: int
    width: int
    outputs: int = 0
    patches: PatchSteps | None = None

    def columns(self, most: int = 32) -> int:
        """How many inputs a block takes side by side. Its other threads take further rows."""
        return min(1 << (self.inputs - 1).bit_length(), most)


class Launches(Protocol):
    """One backend's kernels for one FeatureShape. An argument of None is skipped."""

    fuses_solve: bool  # Only then do `prepare` and `finish` take a source.
    # Whether a thread holds all of an input's curves. Otherwise `backward` goes over the rows
    # several times, so it cannot remake the features, and grad_x must have the basis's dtype.
    is_one_pass: bool

    def prepare(
        self,
        source: Sequence[Tensor | None] | None,
        basis: Tensor | None,
        control_y: Tensor | None,
        bias: Tensor | None,
        totals: Tensor | None,
        weights: Tensor | None,
    ) -> None:
        """Solves the basis from control_x, lengthscale, alpha and noise, and packs the weights.

        With c the middle coefficient, leaving it out makes the others theirs less c, and adds c
        times the input's total to the level. Without `totals`, each is the gain.
        """

    def forward(
        self, x: Tensor, basis: Tensor, factors: Tensor | None, matrix: Tensor, block_rows: int
    ) -> None:
        """Fills the matrix. The factors are (rows, inputs)."""

    def backward(
        self,
        x: Tensor,
        basis: Tensor,
        factors: Tensor | None,
        matrix: Tensor,
        grad_x: Tensor | None,
        partials: Tensor | None,
        block_rows: int,
        kernel_grads: bool,
        remakes: bool,
    ) -> None:
        """Reads the features' gradient in the matrix, and with `remakes` leaves the features there.

        grad_x is (rows, inputs), and leaves the factors out.
        """

    def finish(
        self,
        source: Sequence[Tensor | None] | None,
        partials: Tensor | None,
        grad_control_x: Tensor | None,
        grad_weights: Tensor | None,
        totals: Tensor | None,
        grad_control_y: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """The backward of `prepare`."""
