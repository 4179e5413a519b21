"""Evaluates solved layers for a graph that must run without this package, such as ONNX's.

Such a graph has no fused kernel, so each step is laid out to keep its temporaries small.
"""

import functools

import torch
from torch import Tensor

from .._core import formulas
from .._core.curves import (
    ALPHA,
    CENTRES,
    LENGTHSCALE,
    Spec,
    linear_terms,
    point_count,
    split_fields,
)
from .reference import ReferenceBackend
from .tied_product import TiedProduct

# A summed layer goes through its inputs in pieces with about so many kernel values for each row.
# Every piece adds its operators to the graph, which limits their number.
_PIECE_VALUES, _MOST_PIECES = 1024, 16
# From so many outputs on, a tied layer's shorter product pays for mixing its features.
_FEWEST_OUTPUTS_TO_MIX = 512


def _kernel(distance: Tensor, lengthscale: Tensor, alpha: Tensor, spec: Spec) -> Tensor:
    if not spec.kernel.is_rational:
        return formulas.kernel(distance, lengthscale, alpha, formulas.log1p_from_log)
    width = 2 * lengthscale * lengthscale
    return width / (width + distance * distance)


class StandardOperators(ReferenceBackend):
    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        def values(x: Tensor, curves: Tensor) -> Tensor:
            return formulas.evaluate(spec.layout, x, curves, functools.partial(_kernel, spec=spec))

        wide, (inputs, _, outputs) = x.to(curves.dtype), curves.shape
        row_values = inputs * outputs * point_count(curves)
        pieces = min(inputs, row_values // _PIECE_VALUES, _MOST_PIECES)
        if pieces < 2:
            return values(wide, curves).to(x.dtype)
        first, *others = zip(wide.chunk(pieces, 1), curves.chunk(pieces), strict=True)
        y = values(*first)
        for piece in others:
            y = y + values(*piece)
        return y.to(x.dtype)

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        """An exported layer asks for order 0 only."""
        _, _, settings, centres, _ = split_fields(basis[..., :1])
        distances, mix = x.T[:, None] - centres, linear_terms(basis).mT
        values = _kernel(distances, settings[:, :1], settings[:, 1:], spec)
        return mix[..., 1:] @ torch.cat([distances[:, :1], values], 1) + mix[..., :1]

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        """All but the features is constant, and a runtime folds it."""
        outputs, _, points = control_y.shape
        if spec.mean == "linear" and points > 2 and outputs >= _FEWEST_OUTPUTS_TO_MIX:
            product = TiedProduct.shortened(basis, control_y)
            rows = self.features(x.to(basis.dtype), product.basis, spec).flatten(0, 1).T
            # Runtimes pack a constant factor ahead of time only where it stands on the right.
            weight = product.coefficients.flatten(1)
            return torch.nn.functional.linear(rows, weight, product.level(bias)).to(x.dtype)
        # The kernel values themselves serve as features here, which saves mixing them.
        terms = linear_terms(basis) @ control_y.permute(1, 2, 0)
        # The inputs come last, since runtimes broadcast slowly along a short dimension.
        wide, centres = x.to(basis.dtype), basis[:, CENTRES : CENTRES + points, 0].T
        features = _kernel(
            wide[:, None] - centres, basis[:, LENGTHSCALE, 0], basis[:, ALPHA, 0], spec
        )
        level = terms[:, 0].sum(0) if bias is None else terms[:, 0].sum(0) + bias
        y = features.flatten(1) @ terms[:, 2:].transpose(0, 1).flatten(0, 1)
        return (y + torch.addmm(level, wide - centres[0], terms[:, 1])).to(x.dtype)


STANDARD_OPERATORS = StandardOperators()
