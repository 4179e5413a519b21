"""Weighs the rows by their noise, and says how far the noise leaves a formula undecided."""

import numpy as np
from scipy import special

from ..data.columns import Array
from .forms import log_slopes
from .refit import Data, Free, Problem, root_mean_square
from .tree import Sum, evaluate

_LEVELS = (0, 0.01, 0.2, 0.5, 0.9)  # Below these quantiles of the predictions, noise is absolute.
_WIDEST = 1e-15  # Smaller predictions, as in a Gaussian's tail, must not get all of the weight.
_PLAUSIBLE = 0.02  # A kind of noise with a greater chance counts in the standard errors.
_MIXED_NOISE = 3.0  # Noise between the two kinds costs these nats.


def likely_size(weights: Array, errors: Array) -> float:
    """Returns a size of the errors whose logarithm is their negative log-likelihood for each row.

    It is in y's units, so it compares formulas whose rows have other weights.
    """
    return root_mean_square(weights / np.exp(np.log(weights).mean()) * errors) + 1e-300


def envelope(data: Data) -> Array:
    """Returns weights that follow y's size through many decades, but not through a wave's zeros."""
    logs = log_slopes(data.aimed(data.y, 1 / (abs(data.y) + 1e-300))) @ data.logs
    sizes, largest = np.exp((logs - np.median(logs)).clip(-200, 200)), abs(data.y).max()
    sizes = np.hypot(data.y, sizes * np.quantile((abs(data.y) / sizes)[data.y != 0], 0.7))
    return np.asarray(1 / sizes.clip(_WIDEST * largest, largest / _WIDEST))


def _slopes(formula: Sum, data: Data) -> Array:
    problem = Problem(formula, data.aimed(data.y, np.ones(data.rows)), Free.UNROUNDED)
    return problem.jacobian(problem.values)


def _left_out(errors: Array, slopes: Array, weights: Array) -> tuple[Array, Array]:
    """Returns each row's weight and error as a prediction from a linear refit to the other rows.

    The weight is less where the other rows leave the prediction vague.
    """
    span = np.linalg.qr((slopes * weights).T)[0]
    own = np.maximum(1 - np.square(span).sum(1), 1e-6)
    refitted = errors - span @ (span.T @ (errors * weights)) / weights
    return weights * np.sqrt(own), refitted / own


def left_out_errors(formula: Sum, data: Data) -> tuple[Array, Array]:
    """Returns each row's weight, and its error in y's units had the fit not seen it."""
    return _left_out(evaluate(formula, data.x) - data.y, _slopes(formula, data), data.weights)


def kinds(data: Data, formula: Sum) -> list[tuple[float, Array]]:
    """Returns the chances and weights of absolute noise, relative noise, and some in between."""
    predicted = evaluate(formula, data.x)
    if data.unit_error is not None or not (np.isfinite(predicted).all() and predicted.any()):
        return [(1.0, data.weights)]
    levels = np.quantile(abs(predicted), _LEVELS).clip(min=_WIDEST * abs(predicted).max())
    choices = [np.ones(data.rows), *(1 / np.hypot(predicted, level) for level in levels)]
    choices = [weights / root_mean_square(weights * data.y) for weights in choices]
    errors, slopes = predicted - data.y, _slopes(formula, data)
    costs = data.rows * np.log([likely_size(*_left_out(errors, slopes, w)) for w in choices])
    costs[2:] += _MIXED_NOISE
    return list(
        zip(special.softmax(-np.nan_to_num(costs, nan=1e300)).tolist(), choices, strict=True)
    )


def weighted(data: Data, formula: Sum) -> Data:
    """Weighs the rows for the likeliest kind of noise."""
    return data.aimed(data.y, max(kinds(data, formula), key=lambda kind: kind[0])[1])


def covariance_root(jacobian: Array) -> Array:
    """Returns R such that ``R @ R.T`` is the constants' covariance at a noise of 1."""
    norms = np.linalg.norm(jacobian, axis=1) + 1e-150
    _, sizes, axes = np.linalg.svd(np.linalg.qr(jacobian.T / norms, mode="r"))
    root: Array = axes.T / np.maximum(sizes, 1e-13) / norms[:, None]
    return root


def standard_errors(slopes: Array, formula: Sum, data: Data) -> Array:
    """Returns those of the constants by which the rows have these slopes.

    Few rows leave the kind of noise open, so each plausible kind adds its spread and its estimate.
    """
    variances, errors = [], evaluate(formula, data.x) - data.y
    for weights in (weights for chance, weights in kinds(data, formula) if chance > _PLAUSIBLE):
        root = covariance_root(jacobian := slopes * weights)
        shifts = root @ (root.T @ (jacobian @ (errors * weights)))
        # The form was chosen for its small errors too, so it counts as one more constant.
        level = noise_level(errors * weights - shifts @ jacobian, len(slopes) + 1, data)
        variances.append(np.square(level * root).sum(1) + np.square(shifts))
    return np.sqrt(np.nan_to_num(np.mean(variances, 0), nan=np.inf, posinf=np.inf))


def noise_level(residuals: Array, constants: int, data: Data) -> float:
    """Returns the sd of a weighted row. From few rows it is widened to that of Student's t."""
    if data.unit_error is not None:
        return data.unit_error
    return float(np.linalg.norm(residuals) / np.sqrt(max(len(residuals) - constants - 2, 0.5)))
