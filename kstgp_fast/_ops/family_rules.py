"""The terms that the derivatives of family.py's operators are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.curves import Grads, Spec, WantedGradients, split_fields
from ..backends.base import Backend


def product(factors: Tensor | None, tensor: Tensor) -> Tensor:
    return tensor if factors is None else factors * tensor


class Rules(NamedTuple):
    """A backend's steps at one x, for any curves and order."""

    backend: Backend
    x: Tensor
    spec: Spec

    def values(self, curves: Tensor, order: int, factors: Tensor | None) -> Tensor:
        spec = self.spec._replace(order=order)
        if spec.layout == "channels":
            return product(factors, self.backend.evaluate(self.x, curves, spec))
        step = self.backend.features if spec.layout == "features" else self.backend.evaluate
        return step(self.x, curves, spec, factors)

    def gradients(
        self,
        curves: Tensor,
        order: int,
        grad: Tensor,
        factors: Tensor | None,
        wanted: Sequence[bool],
    ) -> Grads:
        """Those of x and the curves, for ``values(curves, order, factors)``."""
        if not (wanted[0] or wanted[1]):
            return [None, None]
        if self.spec.layout == "channels":
            grad, factors = product(factors, grad), None
        spec = self.spec._replace(order=order)
        asked = WantedGradients(wanted[0], wanted[1], False, False)
        backend = self.backend
        step = backend.features_backward if spec.layout == "features" else backend.evaluate_backward
        grad_x, grad_curves = step(grad, self.x, curves, spec, asked, factors)
        return [None if grad_x is None else product(factors, grad_x), grad_curves]

    def input_gradient(self, curves: Tensor, order: int, grad: Tensor) -> Tensor:
        found = self.gradients(curves, order - 1, grad, None, (True, False))[0]
        assert found is not None
        return found

    def curve_gradient(
        self, curves: Tensor, order: int, grad: Tensor, factors: Tensor | None
    ) -> Tensor:
        found = self.gradients(curves, order, grad, factors, (False, True))[1]
        assert found is not None
        return found

    def _moves(self, change: Tensor) -> Tensor:
        moves = split_fields(change)[3]
        return moves[..., :1] if self.spec.layout == "features" else moves

    def along(self, curves: Tensor, change: Tensor) -> list[tuple[Tensor, int]]:
        """The curves' derivative along a change of their fields: two curves, each with its order.

        A curve is linear in all but its centres, and moving one adds its bump's next derivative.
        """
        _, slope, settings, centres, weights = split_fields(curves)
        (new_level, new_slope, *_, new_weights), moves = split_fields(change), self._moves(change)
        zero = torch.zeros_like(slope)
        linear = [new_level - slope * moves[:, :1], new_slope, settings, centres, new_weights]
        moved = [zero, zero, settings, centres, -weights * moves]
        return [(torch.cat(linear, 1), self.spec.order), (torch.cat(moved, 1), self.spec.order + 1)]

    def gradients_along(
        self,
        curves: Tensor,
        change: Tensor,
        grad: Tensor,
        factors: Tensor | None,
        wanted: Sequence[bool],
    ) -> Grads:
        """Those of x and the curves, for the sum of the values of ``along(curves, change)``."""
        (x_linear, linear), (x_moved, moved) = (
            self.gradients(*part, grad, factors, wanted) for part in self.along(curves, change)
        )
        grad_x = None if x_linear is None or x_moved is None else x_linear + x_moved
        if linear is None or moved is None:
            return [grad_x, None]
        of_level, _, of_settings, of_centres, _ = split_fields(linear)
        *_, of_moved_centres, of_moved_weights = split_fields(moved)
        moves = self._moves(change)
        fields = [
            torch.zeros_like(of_level),
            -moves[:, :1] * of_level,
            torch.zeros_like(of_settings),
            of_centres + of_moved_centres,
            -moves * of_moved_weights,
        ]
        return [grad_x, torch.cat(fields, 1)]
