"""Weighs the rows by their noise, and says how far the noise leaves a formula undecided."""

import copy

import numpy as np

from ..data.columns import Array
from .refit import Data, Free, Problem, root_mean_square
from .tree import Sum, evaluate

_LEVELS = (0, 0.01, 0.2, 0.5, 0.9)  # Below these quantiles of the predictions, noise is absolute.
_WIDEST = 1e-15  # Smaller predictions, as in a Gaussian's tail, must not get all of the weight.
_FEW_ROWS, _MIXED_NOISE = 100, 3.0  # On few rows, noise between the two kinds costs these nats.


def likely_size(weights: Array, errors: Array) -> float:
    """Returns a size of the errors whose logarithm is their negative log-likelihood for each row.

    It is in y's units, so it compares formulas whose rows have other weights.
    """
    return root_mean_square(weights * errors) / float(np.exp(np.log(weights).mean())) + 1e-300


def weighted(data: Data, formula: Sum) -> Data:
    """Weighs the rows for the noise that the residuals show: absolute, relative or in between."""
    predicted = evaluate(formula, data.x)
    if data.unit_error is not None or not (np.isfinite(predicted).all() and predicted.any()):
        return data
    levels = np.quantile(abs(predicted), _LEVELS).clip(min=_WIDEST * abs(predicted).max())
    choices = [np.ones(data.rows), *(1 / np.hypot(predicted, level) for level in levels)]
    costs = np.log([likely_size(weights, predicted - data.y) for weights in choices])
    costs[2:] += (data.rows < _FEW_ROWS) * _MIXED_NOISE / data.rows
    found, weights = copy.copy(data), choices[costs.argmin()]
    found.weights = weights / root_mean_square(weights * data.y)
    return found


def left_out_errors(formula: Sum, data: Data) -> Array:
    """Returns what each row's error would be had the constants been fitted without it.

    It is in y's units, and exact as far as the formula is linear in its constants.
    """
    problem = Problem(formula, data, Free.UNROUNDED)
    leverages = np.square(np.linalg.qr(problem.jacobian(problem.values).T)[0]).sum(1)
    found: Array = (evaluate(formula, data.x) - data.y) / np.maximum(1 - leverages, 1e-6)
    return found


def covariance_root(jacobian: Array) -> Array:
    """Returns R such that ``R @ R.T`` is the constants' covariance at a noise of 1."""
    norms = np.linalg.norm(jacobian, axis=1) + 1e-150
    _, sizes, axes = np.linalg.svd(np.linalg.qr(jacobian.T / norms, mode="r"))
    root: Array = axes.T / np.maximum(sizes, 1e-13) / norms[:, None]
    return root


def noise_level(residuals: Array, constants: int, data: Data) -> float:
    """Returns the sd of a weighted row. From few rows it is widened to that of Student's t."""
    if data.unit_error is not None:
        return data.unit_error
    return float(np.linalg.norm(residuals) / np.sqrt(max(len(residuals) - constants - 2, 0.5)))
