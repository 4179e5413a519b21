"""The classifier and the regressor share these settings, input checks and steps of a fit."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from .._core import checks
from .._core.curves import MAX_POINTS
from .._core.kernels import CAUCHY, FITTED, KERNELS
from ..data.columns import Array, as_table, column_names, is_frame, read_columns
from ..data.distributions import LIMIT, fit_scalings
from ..data.encoding import Encoding
from ..explain.analysis.by_columns import Bags, ColumnNetwork
from ..explain.analysis.importance import feature_effects, shares
from ..explain.analysis.record import FitRecord
from .columns import (
    fit_encoding,
    learned_categories,
    monotonic_signs,
    named_categories,
    warn,
    warn_of_row_numbers,
)
from .fitting import Fitted, fit_network
from .intervals import Intervals
from .losses import Task
from .settings import USUAL_EPOCHS, USUAL_POINTS, Settings
from .table import Table, check_targets, checked_weights, copies

_IMPORTANCE_ROWS = 2000


# scikit-learn supplies the repr, and needs estimators that compare and hash by identity.
@dataclass(kw_only=True, repr=False, eq=False)
class KSTGPEstimator(BaseEstimator, ABC):
    # A fit sets these. Released pickles lack them, and so read the defaults.
    _bags = cast(Bags | None, None)
    _intervals = cast(Intervals | None, None)

    repetitions: int | str = "auto"
    num_points: int | str = "auto"
    kernel: str = "auto"
    epochs: int | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: float = 0.1
    sparsity: float = 1e-3
    smoothness: float = 600.0
    weight_decay: float = 3.0
    error_bars: bool = True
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
        task = self._task(table)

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
            task,
            table,
            held_out,
            scalings,
            signs,
            {*(named or ()), *np.flatnonzero(signs).tolist()},
            settings,
            torch.Generator().manual_seed(seed),
        )
        self.network_, self.scaling_, self.history_, self.best_epoch_ = fitted[:4]
        self.n_iter_ = len(self.history_["train_loss"])
        self.validation_losses_, self.held_out_scores_ = (
            fitted.choice.losses,
            fitted.held_out.scores,
        )
        self._bags, self._intervals = fitted.bags, fitted.held_out.intervals
        self._record = self._recorded(fitted, y, evidence)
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
        columns, weights = read_columns(X), checked_weights(sample_weight, X.shape[0])
        encoding = fit_encoding(columns, copies(weights), named, signs)
        table = self._table(encoding.encode_columns(columns), y, weights, reset=True)
        held_out = None
        if may_split and self.early_stopping:
            table, held_out = self._split(table, seed)
        tallies = np.column_stack([copies(table.weights), np.ones_like(table.weights)])
        rows, _, tallies = table._replace(weights=tallies).merged()
        counts, repeats = tallies.T
        kept = {}
        for index, column in enumerate(columns):
            if index in encoding.categories:
                kept[index] = learned_categories(
                    column, index, rows, counts, repeats, is_named=named is not None
                )
            elif len(columns) > 1 and index not in encoding.times:
                warn_of_row_numbers(rows[:, index], column.label)
        return encoding.only(kept), table.recoded(kept), held_out and held_out.recoded(kept)

    @abstractmethod
    def _numeric_targets(self, y: NDArray[Any], *, reset: bool) -> NDArray[Any]: ...

    @abstractmethod
    def _task(self, table: Table) -> Task: ...

    def _recorded(self, fitted: Fitted, y: Any, evidence: float) -> FitRecord:
        inner, name = fitted.network.inner, getattr(y, "name", None)
        model = {
            "linear": "linear",
            "additive": f"additive, with a curve of {inner.num_points} points for each column",
            "network": f"a network of {inner.out_features} units, with {inner.num_points} points "
            "on each inner curve",
        }[fitted.choice.kind]
        settings = {key: str(value) for key, value in self.get_params().items()}
        names = column_names(y) or ([] if name in (None, "") else [str(name)])
        return FitRecord(names, round(evidence), model, settings, *fitted.held_out[:2])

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
        check_targets(y, are_labels=is_classifier(self))
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
        y = y if get_tags(self).target_tags.multi_output else column_or_1d(y, warn=True)
        check_consistent_length(features, y)
        weights = checked_weights(sample_weight, len(features))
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
        points = _integer_or_auto("num_points", self.num_points, 1, MAX_POINTS)
        epochs = _integer_or_auto("epochs", self.epochs, 1)
        if not isinstance(self.error_bars, bool | np.bool_):
            raise TypeError(f"error_bars must be True or False; got {self.error_bars!r}")
        return Settings(
            units=None if repetitions is None else repetitions + 1,
            points=points or USUAL_POINTS,
            most_points=points or MAX_POINTS,
            kernel=usual.name if self.kernel == "auto" else self.kernel,
            paper=self.network == "paper",
            epochs=epochs or USUAL_EPOCHS,
            has_fixed_epochs=epochs is not None,
            batch_size=batch_size or min(max(math.ceil(rows / 10), 16), 2048),
            learning_rate=float(self.learning_rate),
            sparsity=checks.real("sparsity", self.sparsity, least=0),
            smoothness=checks.real("smoothness", self.smoothness, least=0),
            weight_decay=checks.real("weight_decay", self.weight_decay, least=0),
            patience=patience if self.early_stopping else None,
            error_bars=bool(self.error_bars),
            progress=bool(self.verbose),
            device=device,
            evidence=evidence,
        )

    def _importances(self, table: Table, seed: int) -> Array:
        if len(table.features) > _IMPORTANCE_ROWS:
            chances = table.weights / table.weights.sum()
            picks = np.random.default_rng(seed).choice(len(chances), _IMPORTANCE_ROWS, p=chances)
            table = table.take(picks)._replace(weights=np.ones(_IMPORTANCE_ROWS))
        network, rows = ColumnNetwork.of(self.network_, self.scaling_), table.features
        softmax = is_classifier(self) and self.network_.out_features > 1
        inputs, counts = network.inputs(rows), copies(table.weights)
        return shares(feature_effects(network, rows, inputs, counts, softmax=softmax))

    def _rows(self, X: Any) -> Array:
        """Checks and encodes the rows to predict."""
        check_is_fitted(self)
        table, scaling = self._checked_table(X, reset=False), self.scaling_
        names = list(getattr(self, "feature_names_in_", ()))
        rows = scaling.encoding.encode(table, names)
        far = (abs(scaling.unclipped(rows)) > np.maximum(scaling.limit, LIMIT)) & (
            scaling.limit > 0
        )
        if far.any():
            column = int(far.any(0).argmax())
            value = scaling.encoding.text(column, rows[far[:, column].argmax(), column])
            warn(
                f"{read_columns(table, names)[column].label} has values far outside the training "
                f"data, such as {value}. They were clipped, so the prediction does not follow them"
            )
        return rows

    @torch.no_grad()
    def _scores(self, rows: Array) -> torch.Tensor:
        network = ColumnNetwork.of(self.network_, self.scaling_)
        return network.scores(network.inputs(rows))


def _integer_or_auto(name: str, value: object, least: int, most: int | None = None) -> int | None:
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"{name} must be an integer or 'auto'; got {value!r}")
        return None
    return checks.integer(name, value, least, most)
