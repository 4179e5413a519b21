"""The classifier and the regressor."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from ..data.columns import Array
from ..explain.analysis.neurons import layer_bias
from .base import KSTGPEstimator, Table
from .rows import CLASSIFICATION, REGRESSION

_SHARED_DOC = """{summary}

    Args:
        repetitions: the paper's R, for R + 1 units. ``"auto"`` leaves it to validation.
        num_points: the number of control points of each curve.
        kernel: that of the layers in `network_`. ``"auto"`` is ``"cauchy"``, and for the paper's
            network ``"fitted"``.
        epochs, batch_size, learning_rate: the settings of Adam, whose rate has cosine decay.
        sparsity: the weight of the inner curves' summed standard deviation, which flattens the
            curves of useless features.
        smoothness, weight_decay: the penalties on bent and on large curves. They fade with more
            rows, and cross-validation chooses a factor for them.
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
        validation_losses_: the cross-validated losses of a constant, a linear fit and a network.
        n_iter_, best_epoch_: the number of epochs run, and the one whose network was kept.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(60, 2))
        >>> model = kg.sklearn.{name}(epochs=10, random_state=0).fit(X, {target})
        >>> int(model.feature_importances_.argmax())
        1
    """


class KSTGPClassifier(ClassifierMixin, KSTGPEstimator):
    __doc__ = _SHARED_DOC.format(
        summary="Fits a KSTNetwork to the log-odds of two classes, or to the logits of more.",
        name="KSTGPClassifier",
        target="X[:, 1] > 0",
    )
    _task = CLASSIFICATION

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
        return self._outputs(X).squeeze(1).numpy()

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
        outputs = self._outputs(X)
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

    def _prepare_targets(self, table: Table) -> None:
        if len(np.unique(table.targets)) < 2:
            raise ValueError("y needs at least 2 classes with some weight; got 1 class")
        if len(self.classes_) > 2 and self.monotonic_cst is not None:
            raise ValueError(f"monotonic_cst needs 2 classes; got {len(self.classes_)}")

    def _target_tensor(self, targets: NDArray[Any]) -> torch.Tensor:
        chosen = torch.nn.functional.one_hot(torch.from_numpy(targets).long(), len(self.classes_))
        return chosen[:, 1:] if len(self.classes_) == 2 else chosen


class KSTGPRegressor(MultiOutputMixin, RegressorMixin, KSTGPEstimator):
    __doc__ = _SHARED_DOC.format(
        summary="Fits a KSTNetwork by least squares. Its outputs are in the targets' units.",
        name="KSTGPRegressor",
        target="X[:, 1]",
    )
    _task = REGRESSION

    def predict(self, X: Any) -> Array:
        """Predicts the targets.

        Args:
            X: rows with the features that `fit` saw.

        Returns:
            An array ``(rows,)``, or ``(rows, targets)`` if y had two dimensions.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> kg.sklearn.KSTGPRegressor(epochs=2).fit(X, X[:, 0]).predict(X).shape
            (40,)
        """
        outputs = self._outputs(X).numpy()
        return outputs.reshape(len(outputs), *self._target_shape)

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

    def _prepare_targets(self, table: Table) -> None:
        size = np.maximum(abs(table.targets).max(0), np.finfo(float).tiny)  # Squares can overflow.
        targets = table.targets / size
        mean = np.average(targets, 0, table.weights)
        self._target_mean = size * mean
        self._target_sd = size * np.sqrt(np.average((targets - mean) ** 2, 0, table.weights))

    def _target_tensor(self, targets: NDArray[Any]) -> torch.Tensor:
        scale = np.where(self._target_sd > 0, self._target_sd, 1)
        return torch.from_numpy((targets - self._target_mean) / scale).float()

    @torch.no_grad()
    def _finish(self) -> None:
        # A curve is linear in its control values, so the outer ones can carry the targets' units.
        outer = self.network_.outer
        mean, sd = torch.from_numpy(self._target_mean), torch.from_numpy(self._target_sd)
        outer.control_y.mul_(sd[:, None, None])
        outer.bias = torch.nn.Parameter(layer_bias(outer) * sd + mean)
