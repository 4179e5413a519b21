"""A tied layer or convolution as its features and torch's product, a chunk of rows at a time.

A step of one chunk takes seven launches: `prepare`, the features and a product; then a product, the
features' backward, another product and `finish`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.curves import LEVEL, Grads, Kept, Patches, Spec, WantedGradients
from ..compiled import dense
from ..tied_product import feature_count, with_middle
from .features import Features, contiguous
from .launches import ALIGNMENT, FeatureShape, PatchSteps

CHUNK_BYTES = 128_000_000
# Where rows repeat, the roundings of a float32 sum all lean one way. This many cost 4e-5.
LONGEST_SUM = 8192
# Larger weights are kept for the backward pass only while x is larger still. A sharded model
# would otherwise hold every layer's whole weights.
_KEPT_WEIGHT_BYTES = 1 << 22


def padded_width(inputs: int, points: int, spec: Spec) -> int:
    return (inputs * feature_count(points, spec.mean) // ALIGNMENT + 1) * ALIGNMENT


def _patch_steps(patches: Patches, channels: int, height: int, width: int) -> PatchSteps:
    down, across = patches.positions(height, width)
    of_rows = channels * height * width, patches.stride_down * width, patches.stride_across
    of_inputs = height * width, patches.dilation_down * width, patches.dilation_across
    taps = patches.height * patches.width, patches.width
    return PatchSteps(down * across, across, *of_rows, *taps, *of_inputs)


class Product:
    """The passes for one shape of x and control_y, of which neither is empty.

    With `spec.patches` of one group, they take a convolution's images as they are. A *sample* is a
    row or an image.
    """

    def __init__(
        self,
        features_for: Callable[[FeatureShape, int], Features],
        spec: Spec,
        x_shape: torch.Size,
        shape: torch.Size,
        x_dtype: torch.dtype,
        dtype: torch.dtype,
    ) -> None:
        outputs, inputs, points = shape
        self._dtype, self._product_dtype, self._result_dtype = dtype, dtype, x_dtype
        if spec.autocast != "off" and dtype == torch.float32:
            self._product_dtype = self._result_dtype = getattr(torch, spec.autocast)
        self._patches, self._grid, steps = spec.patches, tuple[int, ...](), None
        if spec.patches is not None:
            self._grid = spec.patches.positions(*x_shape[2:])
            steps = _patch_steps(spec.patches, *x_shape[1:])
        self._width, self._sample_rows = padded_width(inputs, points, spec), math.prod(self._grid)
        row_bytes = self._width * self._product_dtype.itemsize
        chunks = -(-x_shape[0] // max(CHUNK_BYTES // (row_bytes * self._sample_rows), 1))
        self._chunk = -(-x_shape[0] // chunks)
        sizes = inputs, points, feature_count(points, spec.mean), self._width, outputs, steps
        own = FeatureShape(spec, dtype, x_dtype, self._product_dtype, *sizes)
        self._features = features_for(own, self._chunk * self._sample_rows)
        self._launches, self._outputs = self._features.launches, outputs
        self._keeps = outputs * row_bytes <= max(x_shape.numel() * 4, _KEPT_WEIGHT_BYTES)
        is_final = steps is None and self._result_dtype is self._product_dtype
        self._is_one_product = is_final and chunks == 1
        self._gradients = self._chunk_gradients if chunks == 1 else self._summed_gradients
        self.is_whole = self._launches.fuses_solve and spec.full_shapes

    # These two are a WholePass, if `is_whole`.
    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Kept]:
        x, control_x, control_y, *kernel, bias = contiguous(operands)
        basis, weights = self._prepared([control_x, *kernel], control_y, bias)
        y = self._output(x, basis, weights, None)
        return y, Kept(None, None, basis, weights) if self._keeps else Kept()

    def backward(
        self, grad: Tensor, operands: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool]
    ) -> Grads | None:
        # The kernel's gradients need the separate steps, which take the line out of them.
        if True in wanted[3:6]:
            return None
        x, control_x, control_y, *kernel, basis, weights = contiguous((*operands[:6], *kept[2:]))
        source = [control_x, *kernel]
        if weights is None:
            basis, weights = self._prepared(source, control_y, None)
        asked = WantedGradients(wanted[0], wanted[1], False, wanted[2] or wanted[6])
        grad_x, partials, of_weights = self._gradients(grad, x, None, basis, weights, asked)
        of_points = torch.empty_like(control_x) if wanted[1] else None
        of_values = torch.empty_like(control_y) if wanted[2] else None
        of_bias = control_y.new_empty(self._outputs) if wanted[6] else None
        self._launches.finish(source, partials, of_points, of_weights, None, of_values, of_bias)
        return [grad_x, of_points, of_values, None, None, None, of_bias]

    def output(
        self,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
    ) -> Tensor:
        """`Backend.tied`, or with factors `Backend.tied_derivative`."""
        x, control_y, bias, factors = contiguous((x, control_y, bias, factors))
        basis, _, weights = self._packed(basis, control_y, bias)
        return self._output(x, basis, weights, factors)

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        wanted: WantedGradients,
        factors: Tensor | None,
    ) -> Grads:
        """`Backend.tied_derivative_backward`."""
        x, control_y, factors = contiguous((x, control_y, factors))
        own, totals, weights = self._packed(basis, control_y, None)
        grad_x, partials, of_weights = self._gradients(grad, x, factors, own, weights, wanted)
        grad_basis = None if partials is None else partials.sum(0).permute(2, 1, 0)
        if grad_basis is not None and totals is not None:
            grad_basis = with_middle(grad_basis, torch.zeros_like(basis[..., :1]))
        of_values = torch.empty_like(control_y) if wanted.control_y else None
        self._launches.finish(None, None, None, of_weights, totals, of_values, None)
        return [grad_x, *contiguous([grad_basis]), of_values]

    def _prepared(
        self, source: list[Tensor | None], control_y: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        basis = control_y.new_empty(*self._features.basis_shape)
        weights = control_y.new_empty(self._outputs, self._width, dtype=self._product_dtype)
        self._launches.prepare(source, basis, control_y, bias, None, weights)
        return basis, weights

    def _packed(
        self, basis: Tensor, control_y: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The basis as the launches take it, its totals if a curve is left out, and the weights."""
        own, totals, middle = basis.permute(2, 1, 0), None, basis.shape[2] // 2
        if self._features.shape.curves < len(own):
            own, totals = torch.cat([own[:middle], own[middle + 1 :]]), basis[:, LEVEL].sum(1)
        weights = control_y.new_empty(self._outputs, self._width, dtype=self._product_dtype)
        self._launches.prepare(None, None, control_y, bias, totals, weights)
        return own.contiguous(), totals, weights

    def _chunks(self, x: Tensor, *others: Tensor | None) -> list[list[Any]]:
        parts = [slice(start, start + self._chunk) for start in range(0, len(x), self._chunk)]
        return [[t if t is None else t[part] for t in (x, *others)] for part in parts]

    def _output(self, x: Tensor, basis: Tensor, weights: Tensor, factors: Tensor | None) -> Tensor:
        if self._is_one_product:
            return _mm(self._features.matrix(x, basis, factors, self._chunk), weights.t())
        y = x.new_empty(x.shape[0], self._outputs, *self._grid, dtype=self._result_dtype)
        for own_x, own_factors, own_y in self._chunks(x, factors, y):
            rows = own_x.shape[0] * self._sample_rows
            found = _mm(self._features.matrix(own_x, basis, own_factors, rows), weights.t())
            own_y.copy_(found.view(-1, *self._grid, self._outputs).movedim(-1, 1))
        return y

    def _summed_gradients(
        self,
        grad: Tensor,
        x: Tensor,
        factors: Tensor | None,
        basis: Tensor,
        weights: Tensor,
        wanted: WantedGradients,
    ) -> Grads:
        grad_x = torch.empty_like(x) if wanted.x else None
        of_basis = basis.new_zeros(1, *basis.shape, dtype=torch.float64) if wanted.curves else None
        of_weights = torch.zeros_like(weights, dtype=self._dtype) if wanted.control_y else None
        for own_x, own_grad, own_factors, own_grad_x in self._chunks(x, grad, factors, grad_x):
            chunk = own_grad, own_x, own_factors
            found: list[Any] = self._chunk_gradients(*chunk, basis, weights, wanted)
            if own_grad_x is not None:
                own_grad_x.copy_(found[0])
            if of_basis is not None:
                of_basis += found[1].sum(0)
            if of_weights is not None:
                of_weights += found[2]
            del found
        return [grad_x, None if of_basis is None else of_basis.to(self._dtype), of_weights]

    def _chunk_gradients(
        self,
        grad: Tensor,
        x: Tensor,
        factors: Tensor | None,
        basis: Tensor,
        weights: Tensor,
        wanted: WantedGradients,
    ) -> Grads:
        """The gradient of x, the partial sums of the basis's, and that of the weights."""
        rows, features = x.shape[0] * self._sample_rows, self._features
        if self._patches is not None:
            grad = grad.movedim(1, -1).to(weights.dtype, memory_format=torch.contiguous_format)
            grad = grad.reshape(rows, self._outputs)
        grad, grad_x, partials = dense(grad, weights.dtype), None, None
        if wanted.x or wanted.curves:
            matrix = _mm(grad, weights)
            if wanted.x:  # Where it is added up further, it must be rounded only at the end.
                is_final = self._patches is None and self._launches.is_one_pass
                grad_x = (x if is_final else basis).new_empty(rows, features.shape.inputs)
            partials = features.gradients(matrix, x, basis, factors, grad_x, wanted)
        else:
            matrix = features.matrix(x, basis, factors, rows)
        if grad_x is not None and self._patches is not None:
            grad_x = _folded(grad_x, x, self._patches)
        if grad_x is not None and grad_x.dtype is not x.dtype:
            grad_x = grad_x.to(x.dtype)
        return [grad_x, partials, _sum_over_rows(grad, matrix) if wanted.control_y else None]


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """The product in the factors' own dtype. Autocast skips a call with `out`, which is slower."""
    if torch_private.any_autocast():
        return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))
    return left.mm(right)


def _folded(grad_patches: Tensor, x: Tensor, patches: Patches) -> Tensor:
    by_image = grad_patches.view(len(x), -1, grad_patches.shape[1]).mT
    return torch.nn.functional.fold(
        by_image, x.shape[2:], patches[:2], patches[4:6], 0, patches[2:4]
    )


def _sum_over_rows(grad: Tensor, matrix: Tensor) -> Tensor:
    """``grad.T @ matrix``. A long float32 sum is cut into equal pieces and a short rest."""
    (rows, outputs), width = grad.shape, matrix.shape[1]
    if rows <= LONGEST_SUM or grad.dtype is not torch.float32:
        return _mm(grad.t(), matrix)
    pieces = -(-rows // LONGEST_SUM)
    whole = rows - rows % pieces
    sums = grad.new_empty(pieces + (whole < rows), outputs, width)
    factors = grad[:whole].view(pieces, -1, outputs).mT, matrix[:whole].view(pieces, -1, width)
    torch.bmm(*factors, out=sums[:pieces])
    if whole < rows:
        torch.mm(grad[whole:].t(), matrix[whole:], out=sums[pieces])
    return sums.sum(0)
