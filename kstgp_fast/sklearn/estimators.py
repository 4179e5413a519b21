"""The classifier and the regressor."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.multiclass import check_classification_targets

from .._core import checks
from ..data.columns import Array, as_table
from .base import KSTGPEstimator
from .intervals import Intervals
from .losses import Classification, Gamma, Poisson, Quantile, Regression
from .table import Table

_LOSSES = {"squared_error": Regression, "poisson": Poisson, "gamma": Gamma, "quantile": Quantile}
_SHARED_DOC = """{summary}

    Args:
        {own}
        repetitions: the paper's R, for R + 1 units. ``"auto"`` leaves it to validation.
        num_points: the number of control points of each curve. ``"auto"`` is 6, or up to 40 on the
            inner curves where validation finds that a column needs them.
        kernel: that of the layers in `network_`. ``"auto"`` is ``"cauchy"``, and for the paper's
            network ``"fitted"``.
        epochs, batch_size, learning_rate: the settings of Adam, whose rate has cosine decay.
            ``"auto"`` is 60 epochs, or fewer above 50,000 rows.
        sparsity: the weight of the inner curves' summed standard deviation, which flattens the
            curves of useless features.
        smoothness, weight_decay: the penalties on bent and on large curves. They fade with more
            rows, and cross-validation chooses a factor for them.
        error_bars: whether to train the bags that give standard errors, intervals and
            `held_out_scores_`. They do not change the predictions.
        early_stopping, validation_fraction, n_iter_no_change: with `early_stopping`, the fit holds
            out that fraction of the rows, stops after that many epochs without a lower loss on
            them, and keeps the best epoch's network.
        categorical_features: ``"from_dtype"`` takes the columns of words, codes, booleans or a
            categorical dtype. A list of names, positions or booleans takes those, and never drops
            them. None takes none.
        monotonic_cst: 1 if the score must never fall as a feature rises, -1 if it must never rise,
            and 0 otherwise. Give one for each feature, or a dict by name.
        network: ``"default"`` for KSTNetwork, or ``"paper"`` for KSTNetwork.paper.
        device: where training runs. The fitted network is on the CPU.
        verbose: whether to show a progress bar.
        random_state: as in scikit-learn.

    Attributes:
        network_: the KSTNetwork, in float64. Its inputs are ``scaling_.apply(X)``.
        feature_importances_: each feature's share of the effect on the score.
        history_: each epoch's loss and score, on the training and any validation rows.
        validation_losses_: the cross-validated losses of a constant and of each kind of model.
        held_out_scores_: scores on the training rows, each from the bags that left it out.
        n_iter_, best_epoch_: the number of epochs run, and the one whose network was kept.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(60, 2))
        >>> model = kg.sklearn.{name}(epochs=10, random_state=0).fit(X, {target})
        >>> int(model.feature_importances_.argmax())
        1
    """


@dataclass(kw_only=True, repr=False, eq=False)
class KSTGPClassifier(ClassifierMixin, KSTGPEstimator):
    __doc__ = _SHARED_DOC.format(
        summary="Fits a KSTNetwork to the log-odds of two classes, or to the logits of more.",
        own="""class_weight: ``"balanced"``, or a dict with a weight for some of the labels. It
            multiplies each row's loss.""",
        name="KSTGPClassifier",
        target="X[:, 1] > 0",
    )

    class_weight: Any = None

    def decision_function(self, X: Any) -> Array:
        """Computes the network's scores.

        Args:
            X: rows with the features that `fit` saw.

        Returns:
            The log-odds of ``classes_[1]``, ``(rows,)``. With more than two classes it returns
            their logits, ``(rows, classes)``.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> model = kg.sklearn.KSTGPClassifier(epochs=2).fit(X, X[:, 0] > 0)
            >>> model.decision_function(X).shape
            (40,)
        """
        return self._scores(self._rows(X)).squeeze(1).numpy()

    def predict_proba(self, X: Any) -> Array:
        """Predicts the probability of each class.

        Args:
            X: rows with the features that `fit` saw.

        Returns:
            An array ``(rows, classes)``, in the order of `classes_`.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> model = kg.sklearn.KSTGPClassifier(epochs=2).fit(X, X[:, 0] > 0)
            >>> np.allclose(model.predict_proba(X).sum(1), 1)
            True
        """
        return self._logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: Any) -> Array:
        """Predicts the logarithm of each class's probability.

        Args:
            X: rows with the features that `fit` saw.

        Returns:
            An array ``(rows, classes)``, in the order of `classes_`.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> model = kg.sklearn.KSTGPClassifier(epochs=2).fit(X, X[:, 0] > 0)
            >>> np.allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
            True
        """
        return self._logits(X).log_softmax(1).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """Predicts the most probable class.

        Args:
            X: rows with the features that `fit` saw.

        Returns:
            One of `classes_` for each row.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> model = kg.sklearn.KSTGPClassifier(epochs=2).fit(X, X[:, 0] > 0)
            >>> model.predict(X).dtype
            dtype('bool')
        """
        indices = self._logits(X).argmax(1).numpy()
        return self.classes_[indices]

    def _logits(self, X: Any) -> torch.Tensor:
        outputs = self._scores(self._rows(X))
        return torch.nn.functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs

    def _numeric_targets(self, y: NDArray[Any], *, reset: bool) -> NDArray[Any]:
        if reset:
            if y.dtype == object and len({isinstance(label, str) for label in y}) > 1:
                raise ValueError("y mixes text with other labels; give them all one type")
            numbers = y.dtype == object and isinstance(y[0], Real | np.bool_)
            # Numbers held as objects must be whole too. Other objects, such as dates, are labels.
            if numbers or y.dtype != object:
                check_classification_targets(y.astype(float) if numbers else y)
            self.classes_ = np.unique(y)
        unknown = ~np.isin(y, self.classes_)
        if unknown.any():
            raise ValueError(f"y_val has the label {y[unknown].tolist()[0]!r}, which y does not")
        return np.searchsorted(self.classes_, y)

    def _task(self, table: Table) -> Classification:
        if len(np.unique(table.targets)) < 2:
            raise ValueError("y needs at least 2 classes with some weight; got 1 class")
        if len(self.classes_) > 2 and self.monotonic_cst is not None:
            raise ValueError(f"monotonic_cst needs 2 classes; got {len(self.classes_)}")
        totals = np.bincount(table.targets, table.weights, len(self.classes_))
        weights = self._class_weights(totals)
        if np.count_nonzero(weights * totals) < 2:
            raise ValueError("class_weight must leave at least 2 classes some weight")
        return Classification(weights * totals.sum() / (weights @ totals))

    def _class_weights(self, totals: NDArray[Any]) -> Array:
        given, labels = self.class_weight, self.classes_.tolist()
        if isinstance(given, str) and given == "balanced":
            return np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        if given is not None and not isinstance(given, Mapping):
            raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {given!r}")
        given = given or {}
        # A fold may lack a class. A wrong key also leaves some class without a weight.
        if (unknown := set(given) - set(labels)) and set(labels) - set(given):
            raise ValueError(f"class_weight has the label {unknown.pop()!r}, which y does not")
        return np.array([checks.real("class_weight", given.get(c, 1), least=0) for c in labels])


@dataclass(kw_only=True, repr=False, eq=False)
class KSTGPRegressor(MultiOutputMixin, RegressorMixin, KSTGPEstimator):
    __doc__ = _SHARED_DOC.format(
        summary="Fits a KSTNetwork to one target or several, and gives intervals for new rows.",
        own="""loss: ``"squared_error"``, ``"poisson"``, ``"gamma"`` or ``"quantile"``. Poisson
            and gamma take one target, and the network gives the logarithm of its prediction.
        quantile: the one to predict under the quantile loss, between 0 and 1.""",
        name="KSTGPRegressor",
        target="X[:, 1]",
    )
    _has_log_link = False  # A fit sets it.

    loss: str = "squared_error"
    quantile: float | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma")
        tags.target_tags.multi_output = not tags.target_tags.positive_only
        return tags

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predicts the targets.

        Args:
            X: rows with the features that `fit` saw.
            return_std: whether to return the standard deviation of a new observation too. It has
                both the row's noise and the model's own uncertainty.

        Returns:
            An array ``(rows,)``, or ``(rows, targets)`` if y had two dimensions. With `return_std`,
            two of them.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> kg.sklearn.KSTGPRegressor(epochs=2).fit(X, X[:, 0]).predict(X).shape
            (40,)
        """
        if not return_std:
            return self._shaped(self._predictions(self._scores(self._rows(X))))
        intervals, predictions, sizes = self._with_sizes(X)
        return self._shaped(predictions), self._shaped(sizes * intervals.sd)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Predicts an interval for a new observation of each row. Its width follows the row.

        Args:
            X: rows with the features that `fit` saw.
            coverage: the share of new rows that should lie in their intervals. As many of the
                others lie below as above.

        Returns:
            The two ends, ``(rows, 2)``, or ``(rows, targets, 2)`` if y had two dimensions.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> kg.sklearn.KSTGPRegressor(epochs=2).fit(X, X[:, 0]).predict_interval(X).shape
            (40, 2)
        """
        if not 0 < checks.real("coverage", coverage) < 1:
            raise ValueError(f"coverage must be between 0 and 1; got {coverage}")
        intervals, predictions, sizes = self._with_sizes(X)
        return self._shaped(intervals.ends(predictions, sizes, float(coverage)))

    def _predictions(self, scores: torch.Tensor) -> Array:
        return (scores.exp() if self._has_log_link else scores).numpy()

    def _shaped(self, values: Array) -> Array:
        return values.reshape(len(values), *self._target_shape, *values.shape[2:])

    @torch.no_grad()
    def _with_sizes(self, X: Any) -> tuple[Intervals, Array, Array]:
        rows = self._rows(X)
        if self._bags is None or self._intervals is None:
            raise ValueError(
                f"this {type(self).__name__} has no error bars: it was fitted by an earlier "
                "version, with error_bars=False, or on under six rows. Fit it again"
            )
        scores, bags = self._scores(rows), self._bags.by_columns()
        predictions = self._predictions(scores)
        deviations = self._predictions(bags.scores(bags.inputs(rows))) - predictions[:, None]
        sizes = self._intervals.sizes(as_table(X), scores.numpy(), deviations)
        return self._intervals, predictions, sizes

    def _numeric_targets(self, y: NDArray[Any], *, reset: bool) -> NDArray[Any]:
        try:
            y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        except ValueError as error:
            raise ValueError(f"y must hold finite numbers: {error}") from None
        if reset:
            self._target_shape = y.shape[1:]
        elif y[0].size != np.prod(self._target_shape):
            raise ValueError(f"y_val must have y's number of columns; got shape {y.shape}")
        return y.reshape(len(y), -1)

    def _task(self, table: Table) -> Regression:
        checks.option("loss", self.loss, _LOSSES)
        targets, options = table.targets, []
        if self.loss == "poisson" and not (targets.min() >= 0 and targets.any(0).all()):
            raise ValueError("loss='poisson' requires non-negative y and sum(y) > 0")
        if self.loss == "gamma" and targets.min() <= 0:
            raise ValueError(f"loss='gamma' requires strictly positive y; got {targets.min():g}")
        if self.loss == "quantile":
            if self.quantile is None or not 0 < checks.real("quantile", self.quantile) < 1:
                raise ValueError(f"quantile must be between 0 and 1; got {self.quantile}")
            options = [float(self.quantile)]
        task: Regression = _LOSSES[self.loss](targets, table.weights, *options)
        self._has_log_link = task.has_log_link
        return task
