"""The classifier and the regressor share these settings, input checks and steps of a fit."""

import math
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core import checks
from .._core.curves import MAX_POINTS
from ..explain.analysis.columns import Array, check_columns, column_names
from ..explain.analysis.importance import feature_effects, shares
from ..explain.analysis.scaling import Scaling
from ..nn.network import KSTNetwork
from .training import Rows, Settings, Task, train

_IMPORTANCE_ROWS = 2000
# Layers draw from torch's global generator, which fits in several threads would share.
_GLOBAL_GENERATOR = threading.Lock()


class Table(NamedTuple):
    """Holds rows in the user's units, with their targets as numbers."""

    features: Array
    targets: NDArray[Any]
    weights: Array

    def take(self, rows: NDArray[Any]) -> "Table":
        return Table(*(column[rows] for column in self))

    def merged(self) -> "Table":
        """Sorts the rows and merges equal ones, so that order is irrelevant and weights count."""
        cells = np.column_stack([self.features, self.targets])
        _, first, group = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        weights = np.bincount(group.ravel(), self.weights).astype(np.float64)
        return self.take(first)._replace(weights=weights)


# scikit-learn supplies the repr, and needs estimators that compare and hash by identity.
@dataclass(kw_only=True, repr=False, eq=False)
class KSTGPEstimator(BaseEstimator, ABC):
    _task: ClassVar[Task]

    repetitions: int | str = "auto"
    num_points: int = 6
    kernel: str = "fitted"  # Released pickles have no such attribute, and so read this default.
    epochs: int = 60
    batch_size: int | str = "auto"
    learning_rate: float = 0.1
    sparsity: float = 1e-3
    smoothness: float = 600.0
    weight_decay: float = 3.0
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 20
    network: str = "default"
    device: torch.device | str = "cpu"
    verbose: bool = False
    random_state: Any = None

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Any:
        """Trains a new network. If that fails, an earlier fit stays as it was.

        Args:
            X: an array or DataFrame of numbers, ``(rows, features)``.
            y: the labels or targets.
            sample_weight: a weight for each row. A weight of k equals k copies of the row.
            X_val, y_val: rows that are measured after every epoch, into `history_`. They change the
                result only with `early_stopping`, where they replace `validation_fraction`.

        Returns:
            The estimator itself.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(40, 2))
            >>> kg.sklearn.KSTGPRegressor(epochs=2).fit(X, X[:, 0]).n_iter_
            2
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")
        before = dict(vars(self))
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self._fit(X, y, sample_weight, X_val, y_val)
        except BaseException:
            # Half of a new fit beside half of an old one would predict nonsense.
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any) -> None:
        if (device := checks.usable_device(self.device)).type == "meta":
            raise ValueError("device 'meta' cannot be used here: it holds no values")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        table = self._table(X, y, sample_weight, reset=True)
        held_out = None if X_val is None else self._table(X_val, y_val, None, reset=False)
        if self.early_stopping and held_out is None:
            table, held_out = self._split(table, seed)
        table = table.merged()
        settings = self._settings(table)

        self.scaling_ = Scaling.fit(table.features)
        outputs = self._prepare_targets(table)
        rows = self._rows(table, device)
        validation = None if held_out is None else self._rows(held_out, device)
        generator = torch.Generator().manual_seed(seed)
        network, self.history_, self.best_epoch_ = train(
            lambda attempt: self._new_network(outputs, seed + attempt).to(device),
            self._task,
            rows,
            validation,
            settings,
            generator,
        )
        self.n_iter_ = len(self.history_["train_loss"])
        # In float64 a row's prediction does not depend on the rows beside it.
        self.network_ = network.cpu().double().eval()  # In this order: MPS has no float64.
        self._finish()
        self.feature_importances_ = self._importances(table, seed)

    @abstractmethod
    def _numeric_targets(self, y: NDArray[Any], *, reset: bool) -> NDArray[Any]: ...

    @abstractmethod
    def _prepare_targets(self, table: Table) -> int:
        """Learns what `_target_tensor` needs, and returns the network's number of outputs."""

    @abstractmethod
    def _target_tensor(self, targets: NDArray[Any]) -> torch.Tensor: ...

    def _finish(self) -> None:
        return

    def _table(self, X: Any, y: Any, sample_weight: Any, *, reset: bool) -> Table:
        check_columns(X)
        _check_targets_present(y)
        features, y = validate_data(
            self, X, y, reset=reset, dtype=np.float64, multi_output=not is_classifier(self)
        )
        weights = _checked_weights(sample_weight, len(features))
        return Table(features, self._numeric_targets(y, reset=reset), weights).take(weights > 0)

    def _split(self, table: Table, seed: int) -> tuple[Table, Table]:
        fraction = checks.real("validation_fraction", self.validation_fraction)
        if not 0 < fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1; got {fraction}")
        try:
            kept, held_out = train_test_split(
                np.arange(len(table.targets)),
                test_size=fraction,
                random_state=seed,
                stratify=table.targets if is_classifier(self) else None,
            )
        except ValueError as error:
            raise ValueError(f"early_stopping cannot hold out validation rows: {error}") from None
        return table.take(kept), table.take(held_out)

    def _settings(self, table: Table) -> Settings:
        rows = len(table.features)
        evidence = max(rows, float(table.weights.sum()))  # Weights may sum to less than rows.
        batch_size = _integer_or_auto("batch_size", self.batch_size, 1)
        patience = checks.integer("n_iter_no_change", self.n_iter_no_change)
        if checks.real("learning_rate", self.learning_rate) <= 0:
            raise ValueError(f"learning_rate must be positive; got {self.learning_rate}")
        return Settings(
            epochs=checks.integer("epochs", self.epochs),
            batch_size=batch_size or min(max(math.ceil(rows / 10), 16), 2048),
            learning_rate=float(self.learning_rate),
            # The paper has one rate for both coordinates.
            position_lr_scale=1.0 if self.network == "paper" else 0.1,
            sparsity=checks.real("sparsity", self.sparsity, least=0),
            smoothness=checks.real("smoothness", self.smoothness, least=0) / evidence,
            weight_decay=checks.real("weight_decay", self.weight_decay, least=0) / evidence,
            patience=patience if self.early_stopping else None,
            progress=bool(self.verbose),
        )

    def _new_network(self, outputs: int, seed: int) -> KSTNetwork:
        checks.option("network", self.network, ("default", "paper"))
        points = checks.integer("num_points", self.num_points, 1, MAX_POINTS)
        repetitions = _integer_or_auto("repetitions", self.repetitions, 0)
        build = KSTNetwork.paper if self.network == "paper" else KSTNetwork
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return build(
                self.n_features_in_,
                outputs,
                repetitions=2 * outputs + 1 if repetitions is None else repetitions,
                num_points=points,
                kernel=self.kernel,
                device="cpu",
                dtype=torch.float32,
            )

    def _rows(self, table: Table, device: torch.device) -> Rows:
        inputs = torch.from_numpy(self.scaling_.apply(table.features)).float().contiguous()
        weights = torch.from_numpy(table.weights / table.weights.mean()).float()
        return Rows(*(t.to(device) for t in (inputs, self._target_tensor(table.targets), weights)))

    def _importances(self, table: Table, seed: int) -> Array:
        if len(table.features) > _IMPORTANCE_ROWS:
            chances = table.weights / table.weights.sum()
            picks = np.random.default_rng(seed).choice(len(chances), _IMPORTANCE_ROWS, p=chances)
            table = table.take(picks)._replace(weights=np.ones(_IMPORTANCE_ROWS))
        inputs = torch.from_numpy(self.scaling_.apply(table.features))
        softmax = is_classifier(self) and self.network_.out_features > 1
        weights = torch.from_numpy(table.weights)
        return shares(feature_effects(self.network_, inputs, weights, softmax=softmax))

    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        names = list(getattr(self, "feature_names_in_", ()))
        if not names or column_names(X) in (None, names):  # Wrong names are reported first.
            check_columns(X, names)
        features = validate_data(self, X, reset=False, dtype=np.float64)
        with torch.no_grad():
            outputs: torch.Tensor = self.network_(torch.from_numpy(self.scaling_.apply(features)))
        return outputs


def _integer_or_auto(name: str, value: object, least: int) -> int | None:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be an integer or 'auto'; got {value!r}")
        return None
    return checks.integer(name, value, least)


def _check_targets_present(y: Any) -> None:
    """scikit-learn's own check misses None and pandas' NA among labels."""
    cells = np.asarray(y)
    if cells.dtype == object and cells.ndim:
        missing = np.asarray(y.isna()) if hasattr(y, "isna") else np.equal(cells, np.array(None))
        if missing.any():
            raise ValueError(f"y has missing values (NaN), first in row {missing.nonzero()[0][0]}")


def _checked_weights(sample_weight: Any, rows: int) -> Array:
    if sample_weight is None:
        return np.ones(rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weights: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},); got {weights.shape}")
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative; got {weights.min():g}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row; at least one must be non-zero")
    return weights
