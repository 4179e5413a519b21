"""The classifier and the regressor share these settings, input checks and steps of a fit."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from .._core import checks
from .._core.curves import MAX_POINTS
from .._core.kernels import CAUCHY, FITTED, KERNELS
from ..data.cells import is_time
from ..data.columns import Array, array_values, as_table, column_names, is_frame, read_columns
from ..data.distributions import LIMIT, fit_scalings
from ..data.encoding import UNSEEN, Encoding
from ..explain.analysis.importance import feature_effects, shares
from .columns import (
    fit_encoding,
    learned_categories,
    monotonic_signs,
    named_categories,
    warn,
    warn_of_row_numbers,
)
from .fitting import Sample, fit_network
from .rows import Task
from .settings import Settings

_IMPORTANCE_ROWS = 2000
_CHUNK_ELEMENTS = 1 << 22


class Table(NamedTuple):
    """Holds encoded rows, with their targets as numbers."""

    features: Array
    targets: NDArray[Any]
    weights: Array

    def take(self, rows: NDArray[Any]) -> "Table":
        return Table(*(column[rows] for column in self))

    def merged(self) -> "Table":
        """Sorts the rows and merges equal ones, so that order is irrelevant and weights count."""
        # NaN would differ from itself, and infinity was refused.
        cells = np.nan_to_num(np.column_stack([self.features, self.targets]), nan=np.inf)
        _, first, group = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        weights = np.bincount(group.ravel(), self.weights).astype(np.float64)
        return self.take(first)._replace(weights=weights)

    def recoded(self, kept: dict[int, list[int]]) -> "Table":
        """Returns the rows as ``Encoding.only(kept)`` encodes them."""
        features = self.features.copy()
        for index, positions in kept.items():
            column = features[:, index]
            is_gap = np.isnan(column) & bool(positions)
            places = np.where(
                np.isin(column, positions), np.searchsorted(positions, column), UNSEEN
            )
            features[:, index] = np.where(is_gap, np.nan, places)
        return self._replace(features=features)


# scikit-learn supplies the repr, and needs estimators that compare and hash by identity.
@dataclass(kw_only=True, repr=False, eq=False)
class KSTGPEstimator(BaseEstimator, ABC):
    _task: ClassVar[Task]

    repetitions: int | str = "auto"
    num_points: int = 6
    kernel: str = "auto"
    epochs: int = 60
    batch_size: int | str = "auto"
    learning_rate: float = 0.1
    sparsity: float = 1e-3
    smoothness: float = 600.0
    weight_decay: float = 3.0
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 20
    categorical_features: Any = "from_dtype"
    monotonic_cst: Any = None
    network: str = "default"
    device: torch.device | str = "cpu"
    verbose: bool = False
    random_state: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.sparse = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Any:
        """Trains a new network. If that fails, an earlier fit stays as it was.

        Args:
            X: an array, a sparse matrix, or a frame of pandas, polars or Arrow, with a column for
                each feature. It may hold text and missing values.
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
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X = self._checked_table(X, reset=True)
        signs = monotonic_signs(X, self.monotonic_cst)
        named = named_categories(X, self.categorical_features)
        encoding, table, held_out = self._read(
            X, y, sample_weight, named, signs, X_val is None, seed
        )
        if X_val is not None:
            features = encoding.encode(self._checked_table(X_val, reset=False))
            held_out = self._table(features, y_val, None, reset=False)
        evidence = max(len(table.weights), float(table.weights.sum()))  # Weights may be fractions.
        table = table.merged()
        settings = self._settings(len(table.weights), evidence, device)
        self._prepare_targets(table)

        counts = table.weights / table.weights.sum() * evidence
        if settings.paper and signs.any():
            raise ValueError("monotonic_cst needs network='default': the paper's curves fall to 0")
        # The paper scales every column linearly.
        scalings = fit_scalings(
            table.features, counts, encoding, signs, may_squeeze=not settings.paper
        )
        if settings.points == 1 and scalings[0].indicators:
            raise ValueError("num_points must be at least 2 for categories and missing values")
        fitted = fit_network(
            self._task,
            self._sample(table),
            None if held_out is None else self._sample(held_out),
            scalings,
            signs,
            {*(named or ()), *np.flatnonzero(signs).tolist()},
            settings,
            torch.Generator().manual_seed(seed),
        )
        self.network_, self.scaling_, self.history_, self.best_epoch_ = fitted[:4]
        self.n_iter_ = len(self.history_["train_loss"])
        self.validation_losses_ = fitted.validation_losses
        self._finish()
        self.feature_importances_ = self._importances(table, seed)

    def _read(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        named: list[int] | None,
        signs: NDArray[np.int_],
        may_split: bool,
        seed: int,
    ) -> tuple[Encoding, Table, Table | None]:
        """Returns the learned categories, the training rows, and any rows that are held out."""
        columns, weights = read_columns(X), _checked_weights(sample_weight, X.shape[0])
        encoding = fit_encoding(columns, _copies(weights), named, signs)
        table = self._table(encoding.encode_columns(columns), y, weights, reset=True)
        held_out = None
        if may_split and self.early_stopping:
            table, held_out = self._split(table, seed)
        rows, _, counts = table._replace(weights=_copies(table.weights)).merged()
        repeats = table._replace(weights=np.ones_like(table.weights)).merged().weights
        kept = {}
        for index, column in enumerate(columns):
            if index in encoding.categories:
                kept[index] = learned_categories(
                    column, index, rows, counts, repeats, is_named=named is not None
                )
            elif len(columns) > 1:
                warn_of_row_numbers(rows[:, index], column.label)
        return encoding.only(kept), table.recoded(kept), held_out and held_out.recoded(kept)

    @abstractmethod
    def _numeric_targets(self, y: NDArray[Any], *, reset: bool) -> NDArray[Any]: ...

    @abstractmethod
    def _prepare_targets(self, table: Table) -> None:
        """Learns what `_target_tensor` needs."""

    @abstractmethod
    def _target_tensor(self, targets: NDArray[Any]) -> torch.Tensor: ...

    def _finish(self) -> None:
        return

    def _checked_table(self, X: Any, *, reset: bool) -> Any:
        """Returns a data frame or a two-dimensional array, after scikit-learn's checks of it."""
        table = as_table(X)
        if not is_frame(table) or 0 in table.shape:
            cells = np.empty(table.shape) if is_frame(table) else table
            table = check_array(cells, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, table, reset=reset, skip_check_array=True)
        # scikit-learn checks only names that are text, and a file without a header has numbers.
        names, known = column_names(X), getattr(self, "_column_names", None)
        if reset:
            self._column_names = names
        elif names and known and names != known and sorted(names) == sorted(known):
            raise ValueError("X has the columns of the training table, but in another order")
        return table

    def _table(self, features: Array, y: Any, sample_weight: Any, *, reset: bool) -> Table:
        _check_targets(y, are_labels=is_classifier(self))
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
        y = column_or_1d(y, warn=True) if is_classifier(self) else y
        check_consistent_length(features, y)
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

    def _settings(self, rows: int, evidence: float, device: torch.device) -> Settings:
        batch_size = _integer_or_auto("batch_size", self.batch_size, 1)
        patience = checks.integer("n_iter_no_change", self.n_iter_no_change)
        if checks.real("learning_rate", self.learning_rate) <= 0:
            raise ValueError(f"learning_rate must be positive; got {self.learning_rate}")
        repetitions = _integer_or_auto("repetitions", self.repetitions, 0)
        checks.option("network", self.network, ("default", "paper"))
        checks.option("kernel", self.kernel, ("auto", *KERNELS))
        usual = FITTED if self.network == "paper" else CAUCHY
        return Settings(
            units=None if repetitions is None else repetitions + 1,
            points=checks.integer("num_points", self.num_points, 1, MAX_POINTS),
            kernel=usual.name if self.kernel == "auto" else self.kernel,
            paper=self.network == "paper",
            epochs=checks.integer("epochs", self.epochs),
            batch_size=batch_size or min(max(math.ceil(rows / 10), 16), 2048),
            learning_rate=float(self.learning_rate),
            sparsity=checks.real("sparsity", self.sparsity, least=0),
            smoothness=checks.real("smoothness", self.smoothness, least=0),
            weight_decay=checks.real("weight_decay", self.weight_decay, least=0),
            patience=patience if self.early_stopping else None,
            progress=bool(self.verbose),
            device=device,
            evidence=evidence,
        )

    def _sample(self, table: Table) -> Sample:
        return Sample(table.features, self._target_tensor(table.targets), table.weights)

    def _importances(self, table: Table, seed: int) -> Array:
        if len(table.features) > _IMPORTANCE_ROWS:
            chances = table.weights / table.weights.sum()
            picks = np.random.default_rng(seed).choice(len(chances), _IMPORTANCE_ROWS, p=chances)
            table = table.take(picks)._replace(weights=np.ones(_IMPORTANCE_ROWS))
        inputs = torch.from_numpy(self.scaling_.inputs(table.features))
        softmax = is_classifier(self) and self.network_.out_features > 1
        rows, groups, counts = table.features, self.scaling_.groups, _copies(table.weights)
        return shares(feature_effects(self.network_, rows, inputs, groups, counts, softmax=softmax))

    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        table, scaling = self._checked_table(X, reset=False), self.scaling_
        names = list(getattr(self, "feature_names_in_", ()))
        rows = scaling.encoding.encode(table, names)
        far = (abs(scaling.unclipped(rows)) > np.maximum(scaling.limit, LIMIT)) & (
            scaling.limit > 0
        )
        if far.any():
            column = far.any(0).argmax()
            warn(
                f"{read_columns(table, names)[column].label} has values far outside the training "
                f"data, such as {rows[far[:, column].argmax(), column]:g}. They were clipped, so "
                "the prediction does not follow them"
            )
        # Indicators can make the inputs far wider than the table.
        pieces = np.array_split(rows, math.ceil(len(rows) * scaling.input_count / _CHUNK_ELEMENTS))
        with torch.no_grad():
            return torch.cat([self.network_(torch.from_numpy(scaling.inputs(p))) for p in pieces])


def _integer_or_auto(name: str, value: object, least: int) -> int | None:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be an integer or 'auto'; got {value!r}")
        return None
    return checks.integer(name, value, least)


def _copies(weights: Array) -> Array:
    """Returns how many rows each one stands for. Fractions are raised to a mean of 1."""
    return weights * max(1, np.count_nonzero(weights) / weights.sum())


def _check_targets(y: Any, *, are_labels: bool) -> None:
    """scikit-learn's own check misses None and pandas' NA, and takes dates for numbers."""
    cells = np.asarray(y)
    if cells.dtype.kind in "OmM" and cells.ndim:
        values = array_values(cells.ravel())
        if (missing := np.equal(values, np.array(None)).reshape(cells.shape)).any():
            raise ValueError(f"y has missing values (NaN), first in row {missing.nonzero()[0][0]}")
        if not are_labels and any(map(is_time, values)):
            raise ValueError("y holds dates or durations; convert them to numbers")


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
