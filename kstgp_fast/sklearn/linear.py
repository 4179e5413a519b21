"""Fits the linear model that is the floor of every fit, and writes it as a network."""

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor

from ..nn.network import KSTNetwork
from .losses import Task
from .networks import flat_inner, flat_outer, joined, set_lines
from .rows import Layout, Rows
from .settings import USUAL_WEIGHT_DECAY, Settings

# Ridge penalties on standardised columns, in the order that lets each fit start from the last.
_RIDGES = (100.0, 20.0, 4.0, 0.5, 0.02)
_LEAST_RIDGE = 1e-8  # It only keeps the fit of separable classes finite.


def ridges(weight_decay: float) -> list[float]:
    """Returns the penalties to try. A line has no bends, so `smoothness` plays no part."""
    scaled = (ridge * (weight_decay / USUAL_WEIGHT_DECAY) for ridge in _RIDGES)
    return [*(ridge for ridge in scaled if ridge > _LEAST_RIDGE), _LEAST_RIDGE]


class LinearFit:
    """Holds one linear model for each row of `weights`, ``(models, rows)``, in float64."""

    def __init__(self, task: Task, layout: Layout, rows: Rows, weights: Tensor) -> None:
        self._task, self._layout, self._weights = task, layout, weights.double()
        self._targets, self._codes = rows.targets.double(), rows.codes
        numbers, shares = rows.numbers.double(), rows.weights.double() / rows.weights.sum()
        self._means = shares @ numbers
        self._sds = (shares @ (numbers - self._means).square()).sqrt().clamp(min=1e-6)
        self._numbers = self._standardised(rows)
        # The shape is (inputs, models, outputs): the numbers, the indicators and the intercept.
        inputs = len(layout.numbers) + len(layout.indicators) + 1
        self.values = shares.new_zeros(inputs, len(weights), task.outputs)
        self.values[-1] = task.constant(self._targets, self._weights)
        signs, directions = layout.signs, np.zeros(self.values.shape)
        directions[: len(signs)] = signs.numpy()[:, None, None]
        low, high = np.where(directions > 0, 0, -np.inf), np.where(directions < 0, 0, np.inf)
        self._bounds = Bounds(low.ravel(), high.ravel()) if signs.any() else None

    def _standardised(self, rows: Rows) -> Tensor:
        return (rows.numbers - self._means) / self._sds

    def _scores(self, numbers: Tensor, codes: Tensor, values: Tensor) -> Tensor:
        flat, count = values.flatten(1), numbers.shape[1]
        scores = numbers @ flat[:count] + flat[-1]
        if self._layout.indicators:
            scores = scores + self._layout.looked_up(codes, flat[count:-1])
        return scores.view(len(scores), *values.shape[1:])

    def predict(self, rows: Rows) -> Tensor:
        """Returns the scores of any rows, ``(rows, models, outputs)``."""
        return self._scores(self._standardised(rows), rows.codes, self.values).float()

    def fit(self, ridge: float, iterations: int) -> None:
        """Minimises the mean loss plus `ridge` times the squared coefficients."""
        targets, weights = self._targets[:, None], self._weights.T / len(self._targets)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            values = torch.from_numpy(flat).view_as(self.values).requires_grad_()
            scores = self._scores(self._numbers, self._codes, values)
            with torch.no_grad():
                loss = (self._task.losses(scores, targets) * weights).sum()
                slopes = self._task.slopes(scores, targets) * weights[..., None]
                (gradient,) = torch.autograd.grad(scores, values, slopes)
                gradient[:-1] += 2 * ridge * values[:-1]
                return float(loss + ridge * values[:-1].square().sum()), gradient.numpy().ravel()

        options = {"maxiter": iterations, "ftol": 1e-13, "gtol": 1e-3 / iterations**2}
        start = self.values.numpy().ravel()
        found = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        )
        self.values = torch.from_numpy(found.x).view_as(self.values)

    @torch.no_grad()
    def network(self, settings: Settings, model: int = 0) -> KSTNetwork:
        """Writes one model with straight curves, and one unit for each output."""
        layout, values, outputs = self._layout, self.values[:, model], self._task.outputs
        count, units = len(layout.numbers), settings.units or outputs
        inner, outer = flat_inner(layout, units, settings), flat_outer(units, outputs, settings)
        slopes = values[:count] / self._sds[:, None]
        weights = torch.cat([slopes, layout.centred(values[count:-1])])
        routes = torch.eye(outputs, units, dtype=values.dtype, device="cpu")
        set_lines(inner, layout.numbers + layout.indicators, (weights @ routes).T)
        set_lines(outer, list(range(units)), routes)
        outer.bias = torch.nn.Parameter(values[-1] - self._means @ slopes)
        return joined(inner, outer, settings)
