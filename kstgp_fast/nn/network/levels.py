"""Keeps a wide network's inner sums under its outer curves while it trains.

All the curves of a unit have the same gradient for their level, so an optimizer lifts them together
and their sum moves ``gain * in_features`` times as far as each does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..._core import checks
from ..linear import GPLinear


class LevelDamper:
    """Hooks into an optimizer, so that a sum's level moves only as far as a control value."""

    def __init__(self, inner: Callable[[], GPLinear], optimizer: Optimizer) -> None:
        self._inner = inner  # Growth and editing replace the layer's parameters, or the layer.
        self._before = torch.empty(0)
        self._hooks: list[RemovableHandle] = [
            optimizer.register_step_pre_hook(self._remember),
            optimizer.register_step_post_hook(self._take_back),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _values_and_levels(self) -> tuple[Tensor, Tensor]:
        values = self._inner().control_y.detach()
        if hasattr(values, "to_local"):  # A rank's shard has whole units.
            values = values.to_local()
        return values, values.mean((1, 2), keepdim=True, dtype=checks.compute_dtype(values.dtype))

    def _remember(self, *_: Any) -> None:
        self._before = self._values_and_levels()[1]

    def _take_back(self, *_: Any) -> None:
        inner = self._inner()
        leverage = max(abs(inner.gain) * inner.in_features, 1.0)
        values, levels = self._values_and_levels()
        values.sub_(levels - self._before, alpha=1 - 1 / leverage)
