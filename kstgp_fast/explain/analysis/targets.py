"""Takes scores back to the target's units, for an estimator inside a TransformedTargetRegressor."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.columns import Array


class TargetUnits(nn.Module):
    def __init__(self, transformer: Any, has_log_link: bool) -> None:
        super().__init__()
        self._transformer, self._has_log_link = copy.deepcopy(transformer), has_log_link

    def _undone(self, scores: Array) -> Tensor:
        flat = (np.exp(scores) if self._has_log_link else scores).reshape(-1, scores.shape[-1])
        found = np.array(self._transformer.inverse_transform(flat.copy()), dtype=float)
        if found.size != scores.size:
            raise ValueError("the target's transformer must keep the number of targets")
        return torch.from_numpy(found.reshape(scores.shape))

    def forward(self, scores: Tensor) -> Tensor:
        plain = scores.detach().numpy()
        found = self._undone(plain)
        if not scores.requires_grad:
            return found
        # A transformer has no derivatives, so differences stand in for them.
        sizes, moves = 1e-6 * (1 + abs(plain)), scores - scores.detach()
        for output, step in enumerate(np.eye(plain.shape[-1])):
            change = self._undone(plain + sizes * step) - self._undone(plain - sizes * step)
            found = found + change * (moves / torch.from_numpy(2 * sizes))[..., [output]]
        return found
