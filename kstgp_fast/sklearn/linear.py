"""Fits the linear model that is the floor of every fit, and writes it as a network."""

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor

from ..nn.network import KSTNetwork
from .networks import flat_network, set_lines
from .rows import Layout, Rows, Task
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

    def __init__(self, task: Task, rows: Rows, weights: Tensor, signs: Tensor) -> None:
        rows = rows.to(torch.float64)
        self._task, self._targets, self._weights = task, rows.targets, weights.double()
        shares = rows.weights / rows.weights.sum()
        self._means = shares @ rows.numbers
        self._sds = (shares @ (rows.numbers - self._means).square()).sqrt().clamp(min=1e-6)
        self._inputs = self._standardised(rows)
        # The shape is (inputs, models, outputs), and the last input is the intercept.
        self.values = shares.new_zeros(self._inputs.shape[1], len(weights), rows.targets.shape[1])
        self.values[-1] = task.constant(self._targets, self._weights)
        directions = np.zeros(self.values.shape)
        directions[: len(signs)] = signs.numpy()[:, None, None]
        low, high = np.where(directions > 0, 0, -np.inf), np.where(directions < 0, 0, np.inf)
        self._bounds = Bounds(low.ravel(), high.ravel()) if signs.any() else None

    def _standardised(self, rows: Rows) -> Tensor:
        numbers = (rows.numbers - self._means) / self._sds
        return torch.cat([numbers, rows.indicators, numbers.new_ones(len(numbers), 1)], 1)

    def predict(self, rows: Rows) -> Tensor:
        """Returns the first model's scores for any rows."""
        return (self._standardised(rows) @ self.values[:, 0]).float()

    def scores(self, values: Tensor | None = None) -> Tensor:
        """Returns ``(rows, models, outputs)``."""
        return torch.tensordot(self._inputs, self.values if values is None else values, 1)

    def fit(self, ridge: float, iterations: int) -> None:
        """Minimises the mean loss plus `ridge` times the squared coefficients."""
        targets, weights = self._targets[:, None], self._weights.T / len(self._inputs)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            values = torch.from_numpy(flat).view_as(self.values)
            scores = self.scores(values)
            loss = (self._task.losses(scores, targets) * weights).sum()
            slopes = self._task.slopes(scores, targets) * weights[..., None]
            gradient = torch.tensordot(self._inputs.T, slopes, 1)
            gradient[:-1] += 2 * ridge * values[:-1]
            return float(loss + ridge * values[:-1].square().sum()), gradient.numpy().ravel()

        options = {"maxiter": iterations, "ftol": 1e-13, "gtol": 1e-3 / iterations**2}
        start = self.values.numpy().ravel()
        found = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=self._bounds, options=options
        )
        self.values = torch.from_numpy(found.x).view_as(self.values)

    @torch.no_grad()
    def network(self, layout: Layout, settings: Settings, model: int = 0) -> KSTNetwork:
        """Writes one model with straight curves, and one unit for each output."""
        values, count = self.values[:, model], len(layout.numbers)
        outputs = values.shape[1]
        units = settings.units or outputs
        network = flat_network(layout, units, outputs, settings)
        slopes = values[:count] / self._sds[:, None]
        weights = torch.cat([slopes, layout.centred(values[count:-1])])
        routes = torch.eye(outputs, units, dtype=values.dtype, device="cpu")
        set_lines(network.inner, layout.numbers + layout.indicators, (weights @ routes).T)
        set_lines(network.outer, list(range(units)), routes)
        network.outer.bias = torch.nn.Parameter(values[-1] - self._means @ slopes)
        return network
