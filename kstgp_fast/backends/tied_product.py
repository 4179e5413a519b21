"""A tied layer as a backend's features and torch's own matrix product.

The functions here work out of place, so they are differentiable wherever the features are.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import torch_private
from .._core.curves import LEVEL, Grads, Spec, WantedGradients

# Leaving a feature out takes a few more calls, which pay from so many rows and multiply-adds on.
_FEWEST_ROWS, _LEAST_WORK = 32, 1 << 24


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    is_on = torch_private.any_autocast() and torch.amp.is_autocast_available(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def feature_count(points: int, mean: str) -> int:
    """With the linear mean an input's features add up to a constant, so one can be left out."""
    return points - 1 if mean == "linear" and points > 1 else points


def without_middle(tensor: Tensor) -> Tensor:
    index = tensor.shape[-1] // 2
    return torch.cat([tensor[..., :index], tensor[..., index + 1 :]], -1)


def with_middle(tensor: Tensor, middle: Tensor) -> Tensor:
    index = (tensor.shape[-1] + 1) // 2
    return torch.cat([tensor[..., :index], middle, tensor[..., index:]], -1)


class TiedProduct(NamedTuple):
    """The factors of the product. With the linear mean, they may leave the middle feature out.

    An input's cardinal curves then add up to a constant. So with c the middle coefficient, the
    others become theirs less c, and c times the constant joins the output's level.
    """

    basis: Tensor
    coefficients: Tensor  # (outputs, inputs, features)
    middle: Tensor | None = None  # (outputs, inputs, 1), the coefficients that were left out
    totals: Tensor | None = None  # (inputs,), the constants

    @staticmethod
    def shortened(basis: Tensor, control_y: Tensor) -> "TiedProduct":
        index = control_y.shape[2] // 2
        middle, totals = control_y[..., index : index + 1], basis[:, LEVEL].sum(1).detach()
        coefficients = without_middle(control_y) - middle
        return TiedProduct(without_middle(basis), coefficients, middle, totals)

    @staticmethod
    def for_rows(rows: int, basis: Tensor, control_y: Tensor, spec: Spec) -> "TiedProduct":
        """Whichever factors are quicker."""
        pays = rows >= _FEWEST_ROWS and rows * control_y.numel() >= _LEAST_WORK
        if pays and spec.mean == "linear" and control_y.shape[2] > 2:
            return TiedProduct.shortened(basis, control_y)
        return TiedProduct(basis, control_y)

    def level(self, bias: Tensor | None) -> Tensor | None:
        """What is added to every row of the product."""
        if self.middle is None or self.totals is None:
            return bias
        level = (self.middle[..., 0] * self.totals).sum(1)
        return level if bias is None else level + bias

    def output(
        self,
        features_of: Callable[..., Tensor],
        x: Tensor,
        bias: Tensor | None,
        spec: Spec,
        dtype: torch.dtype,
        factors: Tensor | None = None,
    ) -> Tensor:
        """`Backend.tied` from `Backend.features`, with a product in this dtype."""
        features = features_of(x.to(self.basis.dtype), self.basis, spec, factors).flatten(0, 1)
        with without_autocast(x):
            # The other way round, MKL takes twice as long where the rows are a power of two.
            y = (self.coefficients.flatten(1).to(dtype) @ features.to(dtype)).T.contiguous()
        level = None if spec.order else self.level(bias)
        return (y if level is None else y + level).to(x.dtype)

    def gradients(
        self,
        features_of: Callable[..., Tensor],
        features_backward: Callable[..., Grads],
        grad: Tensor,
        x: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        dtype: torch.dtype,
        factors: Tensor | None = None,
    ) -> Grads:
        """`Backend.tied_backward`, with products in this dtype."""
        basis, (outputs, inputs, count) = self.basis, self.coefficients.shape
        rows, narrow, grad_x, grad_basis, grad_y = (
            x.to(basis.dtype),
            grad.to(dtype),
            None,
            None,
            None,
        )
        with without_autocast(x):
            if wanted.x or wanted.curves:
                of_features = self.coefficients.flatten(1).to(dtype).T @ narrow.T.contiguous()
                of_features = of_features.to(basis.dtype).view(inputs, count, x.shape[0])
                grad_x, grad_basis = features_backward(
                    of_features, rows, basis, spec, wanted, factors
                )
            if wanted.control_y:
                features = features_of(rows, basis, spec, factors).flatten(0, 1).to(dtype)
                grad_y = (narrow.T @ features.T).to(basis.dtype).view(outputs, inputs, count)
        if self.totals is not None and grad_basis is not None:
            grad_basis = with_middle(grad_basis, torch.zeros_like(grad_basis[..., :1]))
        if self.totals is not None and grad_y is not None:
            of_levels = 0 if spec.order else grad.sum(0, dtype=basis.dtype)[:, None] * self.totals
            grad_y = with_middle(grad_y, (of_levels - grad_y.sum(2))[..., None])
        return [None if grad_x is None else grad_x.to(x.dtype), grad_basis, grad_y]
