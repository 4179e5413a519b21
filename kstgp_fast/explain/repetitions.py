"""Measures the trade-off between the score and the number of curves that a reader must follow."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core import checks
from .._core.extras import require
from ..data.columns import Array
from ..data.text import Cells, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Tradeoff:
    """The cross-validated scores of an estimator at each R. `tradeoff` returns it."""

    metric: str
    repetitions: list[int]
    curve_counts: list[int]
    train_scores: Array  # (repetitions, folds)
    test_scores: Array  # (repetitions, folds)

    def cells(self) -> Cells:
        train, test = self.train_scores, self.test_scores
        figures = np.column_stack([train.mean(1), test.mean(1), test.std(1)])
        lines = [
            [str(level), str(count), *(f"{value:.4f}" for value in row)]
            for level, count, row in zip(self.repetitions, self.curve_counts, figures, strict=True)
        ]
        return [["R", "curves", f"train {self.metric}", f"test {self.metric}", "sd"], *lines]

    def __str__(self) -> str:
        return text_table(self.cells())

    def plot(self) -> "Figure":
        """Returns a figure of the training and test scores against R."""
        require("drawing", "matplotlib")
        from .plots import charts, style

        return charts.draw_tradeoff(style.pyplot_figure(), **vars(self))


def tradeoff(
    estimator: Any,
    X: Any,
    y: Any,
    repetitions: Iterable[int] = (0, 1, 2, 4),
    *,
    cv: Any = 5,
    n_jobs: int | None = None,
) -> Tradeoff:
    """Cross-validates copies of an estimator at each R, on the same folds.

    Args:
        estimator: a KSTGPClassifier or KSTGPRegressor, which stays as it is.
        X, y: the data, as the estimator's ``fit`` takes it.
        repetitions: the values of R to try.
        cv, n_jobs: as in scikit-learn's ``cross_validate``.

    Returns:
        A Tradeoff with the scores of every fold. It prints as a table and has ``plot()``.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(40, 2))
        >>> estimator = kg.sklearn.KSTGPRegressor(epochs=2)
        >>> kg.explain.tradeoff(estimator, X, X[:, 0], repetitions=[0, 2], cv=2).curve_counts
        [3, 9]
    """
    require("tradeoff", "sklearn")
    from sklearn.base import clone, is_classifier
    from sklearn.model_selection import check_cv, cross_validate

    if not (hasattr(estimator, "get_params") and "repetitions" in estimator.get_params()):
        raise TypeError(
            f"estimator must be a KSTGPClassifier or KSTGPRegressor; got {type(estimator).__name__}"
        )
    levels = sorted({checks.integer("repetitions", level, least=0) for level in repetitions})
    if not levels:
        raise ValueError("repetitions must hold at least one value")
    classifier = is_classifier(estimator)
    folds = list(check_cv(cv, y, classifier=classifier).split(X, y))  # The same for every R.
    runs = [
        cross_validate(
            clone(estimator).set_params(repetitions=level, error_bars=False),
            X,
            y,
            cv=folds,
            n_jobs=n_jobs,
            return_train_score=True,
            return_estimator=True,
            error_score="raise",
        )
        for level in levels
    ]
    networks = [run["estimator"][0].network_ for run in runs]
    return Tradeoff(
        "accuracy" if classifier else "R²",
        levels,
        [(net.repetitions + 1) * (net.in_features + net.out_features) for net in networks],
        np.array([run["train_score"] for run in runs]),
        np.array([run["test_score"] for run in runs]),
    )
