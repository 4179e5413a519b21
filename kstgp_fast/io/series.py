"""An untied Cauchy layer as features and a matrix product, for runtimes that lack our kernels.

With u = (x - middle) / width and the angle t = 2 atan(u), the whole real line becomes one period,
and a Cauchy curve is a Fourier series in t whose terms fall geometrically. A bump of weight w is
Im(w b / (u - q)), where b = sqrt(2) lengthscale / width and q = (centre - middle) / width + i b. So

    bump = Im(first (1 + (1 + ratio) sum over k >= 1 of ratio^(k - 1) exp(-i k t)))

with first = -w b / (i + q) and ratio = (i - q) / (i + q). The series holds for every input, so it
needs no look at the data. Triton's rational series has fewer terms, but many more operators.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from .._core.casts import keeping_32_bits
from .._core.curves import Patches, Solved, Spec, split_fields
from .._ops import shapes
from ..backends.standard import StandardOperators
from ..nn.frozen import FrozenConv, FrozenLinear
from ..nn.tracing import as_leaf

MOST_HARMONICS = 384
# The recurrence's rounding grows with the square of its steps, and the terms fall much faster.
_MOST_BLOCKS = 12
# The terms that are left out add up to at most this share of a curve's weights. That is about what
# float32 loses in the exact sum.
_TOLERANCE = 2.0**-22


class _SeriesSteps(StandardOperators):
    """The series is a tied layer, whose basis is each input's middle and width."""

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        u = (x.to(basis.dtype) - basis[:, 0, 0]) / basis[:, 1, 0]
        angle = 2 * torch.atan(u)[:, None]
        harmonics = control_y.shape[2] // 2
        size = _block_size(harmonics)

        def waves(first: int) -> Tensor:
            orders = torch.arange(first, first + size, dtype=u.dtype, device=u.device)
            angles = angle * orders[:, None]
            return torch.stack([angles.cos(), angles.sin()], 2).flatten(1, 2)

        # Sines are slow, so each block of harmonics follows from the two before it.
        previous, block, factor = waves(1 - size), waves(1), 2 * (size * angle).cos()
        table = control_y.permute(2, 1, 0)
        y = u @ table[0] if bias is None else torch.addmm(bias, u, table[0])
        for first in range(1, 2 * harmonics, 2 * size):
            if first > 1:
                previous, block = block, factor * block - previous
            y = torch.addmm(y, block.flatten(1), table[first : first + 2 * size].flatten(0, 1))
        return y.to(x.dtype)

    def members(self, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
        """The series has no features to share, so a convolution's groups take turns."""
        assert solved.coefficients is not None
        count = x.shape[0]
        groups = zip(
            x, solved.curves.chunk(count), solved.coefficients.chunk(count, 1), strict=True
        )
        return torch.stack([self.tied(*group, None, spec) for group in groups])


def _block_size(harmonics: int) -> int:
    return math.ceil(harmonics / _MOST_BLOCKS)


def series_of(curves: Tensor) -> Solved | None:
    """The series of solved Cauchy curves, or None if it would need over MOST_HARMONICS."""
    level, slope, kernel, centres, weights = split_fields(curves.cpu().double())
    heights = math.sqrt(2) * kernel[:, :1]
    low, high = centres.amin((1, 2), keepdim=True), centres.amax((1, 2), keepdim=True)
    middle, width = (low + high) / 2, torch.hypot((high - low) / 2, heights.amin(2, keepdim=True))
    poles = (centres - middle + 1j * heights) / width
    first, ratio = -weights * poles.imag / (1j + poles), (1j - poles) / (1j + poles)
    term, decay = first * (1 + ratio), ratio.abs()
    left_out, allowed = term.abs() / (1 - decay), _TOLERANCE * weights.abs().sum(1)
    coefficients: list[Tensor] = []
    for count in range(1, MOST_HARMONICS + 1):
        coefficients.append(term.sum(1).to(torch.complex64))
        term, left_out = term * ratio, left_out * decay
        if count % _block_size(count) == 0 and (left_out.sum(1) <= allowed).all():
            break
    else:
        return None
    waves = torch.stack([part for each in coefficients for part in (each.imag, -each.real)])
    table = torch.cat([(slope * width)[None, :, 0].float(), waves])
    bias = (level + slope * (middle - centres[:, :1])).sum((0, 1)) + first.imag.sum((0, 1))
    parts = torch.cat([middle, width], 1), table.permute(2, 1, 0), bias
    return Solved(*(part.to(curves).contiguous() for part in parts))


class SeriesLayer(nn.Module):
    """Takes the place of a frozen layer or convolution."""

    basis: Tensor
    coefficients: Tensor
    bias: Tensor

    def __init__(self, layer: FrozenLinear | FrozenConv, series: Solved) -> None:
        super().__init__()
        self.geometry = layer.geometry if isinstance(layer, FrozenConv) else None
        for name, tensor in zip(("basis", "coefficients", "bias"), series[:3], strict=True):
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SeriesLayer":
        super()._apply(keeping_32_bits(fn), recurse)
        return self

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        series, spec = Solved(self.basis, self.coefficients, self.bias), Spec("tied", "zero", "", 1)
        if self.geometry is None:
            checks.float_tensor("x", x)
            outputs, inputs, _ = self.coefficients.shape
            shape = shapes.result_shape(x, inputs, outputs, None, None)
            return _SeriesSteps().apply(x.reshape(-1, inputs), series, spec).reshape(shape)
        spec = spec._replace(patches=Patches(*self.geometry.patches()))
        return self.geometry.result(_SeriesSteps().apply(self.geometry.images(x), series, spec), x)
