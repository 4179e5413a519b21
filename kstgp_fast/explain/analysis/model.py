"""Bundles what every analysis needs: a network, the user's names and units, and rows of data."""

import copy
import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..._core import checks
from ...data.columns import Array, as_table, checked_names, column_names, select_columns
from ...data.encoding import Encoding
from ...data.scaling import Scaling, same, usual_range
from ...nn.base import check_whole
from ...nn.linear import GPLinear
from ...nn.network import GPNetwork, Network
from ...nn.scaler import Scaler
from ...nn.stacks import is_plain, stacked_modules
from .by_columns import Bags, ColumnNetwork
from .importance import Importance, feature_effects, unit_ranges
from .record import FitRecord
from .support import Support
from .targets import TargetUnits

_MOST_GRADES = 10  # A column with up to this many whole numbers takes no other values.
_IMPORTANCE_ROWS, _IMPORTANCE_SCORES = 10_000, 1_000_000


class ExplainedModel:
    """Holds a copy of the network with its scaling, names and data.

    The copy is in float64 on the CPU, so that the parts of an explanation add up and the original
    is never changed. Its methods take and give encoded rows (data/encoding.py).
    """

    # Released pickles lack these, and so read the defaults.
    bags: Bags | None = None
    record: FitRecord | None = None
    target_units: TargetUnits | None = None
    has_log_link = False

    def __init__(
        self,
        source: Any,
        data: Any,
        feature_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        classes: Sequence[Any] | None,
        target_transformer: Any = None,
    ) -> None:
        # The move comes before the cast, since MPS has no float64.
        scaler, network = _parts_of(source)
        self.network = copy.deepcopy(network).cpu().double().eval()
        self.network.requires_grad_(False)
        if not all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            raise ValueError("the network's parameters are not all finite")
        outputs = self.network.out_features
        own = Scaling.identity(self.network.in_features) if scaler is None else scaler.scaling()
        self.scaling: Scaling = copy.deepcopy(getattr(source, "scaling_", own))
        self.history: dict[str, list[float]] | None = getattr(source, "history_", None)
        self.bags, self.record = getattr(source, "_bags", None), getattr(source, "_record", None)
        self.has_log_link = getattr(source, "_has_log_link", False)
        if target_transformer is not None:
            self.target_units = TargetUnits(target_transformer, self.has_log_link)
            self.has_log_link = False
        self._name_features(source, data, feature_names, len(self.scaling.centre))
        hidden = self.network.widths[1:-1]
        self.unit_names = [
            f"unit {unit + 1}" if len(hidden) == 1 else f"unit {depth + 1}.{unit + 1}"
            for depth, width in enumerate(hidden)
            for unit in range(width)
        ]

        classes = getattr(source, "classes_", None) if classes is None else classes
        self.classes: NDArray[Any] | None = None if classes is None else np.asarray(classes)
        if self.classes is not None:
            checked_names("classes", list(self.classes), max(outputs, 2))
        if output_names is None:
            output_names = self._default_output_names()
        self.output_names = checked_names("output names", output_names, outputs)

        # What an ignored column holds is not kept.
        used = (index for index, known in self.encoding.categories.items() if known)
        self._hold(self.encoding.encode(self._ordered(data), self.feature_names, learn=used))

    def _name_features(
        self, source: Any, data: Any, names: Sequence[str] | None, count: int
    ) -> None:
        # A DataFrame's columns are found by these names, whatever they are called in the results.
        self._columns: list[str] | None = list(
            getattr(source, "feature_names_in_", ())
        ) or column_names(data)
        if names is None:
            names = self._columns or [f"x{index}" for index in range(count)]
        self.feature_names = checked_names("feature names", names, count)

    @functools.cached_property
    def _feature_places(self) -> dict[str, int]:
        return _places(self.feature_names)

    def _hold(self, rows: Array) -> None:
        self.data = rows
        columns = zip(rows.T, self.is_number(rows).T, strict=True)
        self.low, self.high = np.array([usual_range(column[kept]) for column, kept in columns]).T
        self.ranges = np.where(self.high > self.low, self.high - self.low, self._fallback_ranges())

    def _fallback_ranges(self) -> Array | float:
        """A constant column has no range, so the network's own stands in."""
        low, high = self.scaling.undo(np.outer([-1, 1], np.ones(len(self.feature_names))))
        return high - low

    @property
    def encoding(self) -> Encoding:
        return self.scaling.encoding

    @property
    def _sources(self) -> list[list[int]] | None:
        """The estimator's columns that come from each feature, if they are not the same."""
        return None

    @property
    def _last_steps(self) -> list[nn.Module]:
        return [] if self.own.target_units is None else [self.own.target_units]

    @functools.cached_property
    def by_columns(self) -> ColumnNetwork:
        first, *later = self.network.layers
        rest = nn.Sequential(*later, *self._last_steps)
        return ColumnNetwork(first, rest, self.scaling, self._sources)

    @functools.cached_property
    def bags_by_columns(self) -> ColumnNetwork | None:
        bags = self.own.bags
        return None if bags is None else bags.by_columns(*self._last_steps, sources=self._sources)

    @functools.cached_property
    def ignored(self) -> set[int]:
        """The features that do not reach the network."""
        return self.scaling.ignored

    @property
    def learned_encoding(self) -> Encoding:
        """The encoding without the categories that only the explained rows have brought."""
        ends = {i: int(self.choices[i].max(initial=-1)) + 1 for i in self.encoding.categories}
        return self.encoding.only({index: range(end) for index, end in ends.items()})

    @functools.cached_property
    def support(self) -> Support:
        return Support(self.data, np.ones(len(self.data)))

    def is_number(self, rows: Array) -> NDArray[np.bool_]:
        return self.scaling.is_number(rows)

    @functools.cached_property
    def choices(self) -> dict[int, Array]:
        """The values of each feature that has nothing between them: categories, or grades."""
        found = {index: self._categories(index) for index in self.encoding.categories}
        times = self.encoding.times
        for index, kept in enumerate(self.is_number(self.data).T):
            column = self.data[kept, index]
            if index not in found and index not in times and (column == column.round()).all():
                values = np.unique(column)
                # In a handful of rows any column has few values.
                if 2 <= len(values) <= min(_MOST_GRADES, len(column) / 5):
                    found[index] = values
        return found

    def _categories(self, feature: int) -> Array:
        values = np.array([one.value for one in self.scaling.indicators if one.column == feature])
        return values[~np.isnan(values)]

    @property
    def own(self) -> "ExplainedModel":
        """The model in the features that its estimator sees, which differ behind a Pipeline."""
        return self

    def own_rows(self, rows: Array) -> Array:
        return rows

    @property
    def in_columns(self) -> "ExplainedModel":
        """The model in the user's columns. That is `own` where a Pipeline mixes them."""
        return self

    def column_rows(self, table: Any) -> Array:
        """Encodes the user's rows for `in_columns`."""
        rows = self.rows(table)
        return rows if self.in_columns is self else self.own_rows(rows)

    def _default_output_names(self) -> list[str]:
        outputs = self.network.out_features
        if self.classes is None:
            name = "log of the prediction" if self.has_log_link else "score"
            return [name] if outputs == 1 else [f"{name} {index}" for index in range(outputs)]
        if outputs == 1:
            return [f"log-odds of class {self.classes[1]}"]
        return [f"logit of class {label}" for label in self.classes]

    @property
    def unit_slices(self) -> list[slice]:
        """Where each hidden layer's units lie among the `unit_names`."""
        ends = itertools.accumulate(self.network.widths[1:-1], initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @property
    def level_names(self) -> list[list[str]]:
        """The names of each layer's inputs, and then those of the outputs."""
        units = (self.unit_names[part] for part in self.unit_slices)
        mark = "" if self.own.target_units is None else "transformed "
        return [self.feature_names, *units, [mark + name for name in self.output_names]]

    def levels(self, rows: Array) -> list[Tensor]:
        """Returns the scaled numbers of these rows, and then each layer's outputs."""
        inputs = self.inputs(rows)
        found = [inputs[..., 0], self.by_columns.sums(inputs)]
        for layer in self.network.layers[1:]:
            found.append(layer(found[-1]))
        return found

    @property
    def softmax(self) -> bool:
        return self.classes is not None and self.network.out_features > 1

    def rows(self, table: Any) -> Array:
        """Checks a table, or one row of it, and copies it into a ``(rows, features)`` array."""
        # The lists of categories are this object's own. One that is new sets no indicator.
        encoding = self.encoding
        return encoding.encode(self._ordered(table), self.feature_names, learn=encoding.categories)

    def _ordered(self, table: Any) -> Any:
        count = len(self.feature_names)
        if isinstance(table, Tensor):
            table = table.detach().cpu().double().numpy()
        elif (names := column_names(table)) is not None:
            table = select_columns(table, self._positions(names))
        elif isinstance(table, Mapping) or hasattr(table, "iloc"):  # A Series is a row with names.
            items = list(table.items())
            table = [items[i][1] for i in self._positions([str(key) for key, _ in items])]
        if len((table := as_table(table)).shape) == 1:
            table = table.reshape((-1, 1) if count == 1 else (1, -1))
        shape = table.shape
        if len(shape) != 2 or shape[1] != count or not shape[0]:
            raise ValueError(f"expected rows of {count} features; got shape {shape}")
        return table

    def _positions(self, names: list[str]) -> list[int]:
        if self._columns is None and names == [str(index) for index in range(len(names))]:
            return list(range(len(names)))
        wanted = self._columns or self.feature_names
        if set(self.feature_names) <= set(names) and not set(wanted) <= set(names):
            wanted = self.feature_names
        counts, places = Counter(names), _places(names)
        for name in wanted:
            if counts[name] != 1:
                raise ValueError(f"expected one column named {name!r}; got {counts[name]}")
        return [places[name] for name in wanted]

    def distances(self, old: Array, new: Array) -> Array:
        """A number counts in shares of its range, and another category as a whole range."""
        steps, categorical = np.nan_to_num((new - old) / self.ranges), [*self.encoding.categories]
        steps[..., categorical] = ~same(new, old)[..., categorical]
        lengths: Array = np.linalg.norm(steps, axis=-1)
        return lengths

    def texts(self, row: Array, *, hide_ignored: bool = False) -> list[str]:
        """Writes out a row. A made-up one hides the ignored features, which may name someone."""
        hidden = self.ignored if hide_ignored else ()
        return ["any" if i in hidden else self.encoding.text(i, x) for i, x in enumerate(row)]

    def inputs(self, rows: Array) -> Tensor:
        """Returns what `by_columns` takes."""
        return torch.from_numpy(self.scaling.compact(self.own_rows(rows)))

    def scores(self, rows: Array) -> Array:
        return self.by_columns.scores(self.inputs(rows)).numpy()

    def sample(self, count: int) -> NDArray[np.intp]:
        """Draws the same rows at every call. A stride would follow any pattern in their order."""
        return np.random.default_rng(0).permutation(len(self.data))[:count]

    @functools.cached_property
    def _feature_effects(self) -> Array:
        rows = self.data[self.sample(self._most_rows)]
        inputs, counts = self.inputs(rows), np.ones(len(rows))
        return feature_effects(self.by_columns, rows, inputs, counts, softmax=self.softmax)

    @property
    def _most_rows(self) -> int:
        return min(_IMPORTANCE_ROWS, max(_IMPORTANCE_SCORES // self.network.out_features, 500))

    def feature_importance(self) -> Importance:
        return Importance(self.feature_names, self._feature_effects.copy())

    def unit_importance(self, output: int | None = None) -> Importance:
        ranges = unit_ranges([*self.network.layers], self.by_columns.sums(self.inputs(self.data)))
        return Importance(self.unit_names, ranges.mean(0) if output is None else ranges[output])

    def class_indices(self, scores: Array) -> NDArray[np.intp]:
        return scores.argmax(1) if self.softmax else (scores[:, 0] > 0).astype(np.intp)

    def feature_index(self, feature: str | int) -> int:
        return _index("feature", feature, self._feature_places)

    def output_index(self, output: str | int) -> int:
        return _index("output", output, _places(self.output_names))


def _parts_of(model: Any) -> tuple[Scaler | None, Network]:
    scaler, network = None, getattr(model, "network_", model)
    if isinstance(network, nn.Module) and not isinstance(network, Network):
        modules: list[Any] = [module for _, module in stacked_modules(network)]
        scaler = modules.pop(0) if modules and is_plain(modules[0], Scaler) else None
        if modules and all(is_plain(module, GPLinear) for module in modules):
            widths = [m.num_features for m in [scaler] if m] + [m.out_features for m in modules]
            if widths[:-1] != [m.in_features for m in modules][scaler is None :]:
                raise ValueError(
                    "each of the model's layers must take the outputs of the one before"
                )
            network = GPNetwork.of_layers(modules)
    if not isinstance(network, Network):
        if hasattr(model, "repetitions") and hasattr(model, "fit"):
            raise ValueError(f"this {type(model).__name__} is not fitted; call fit first")
        raise TypeError(
            "model must be a GPNetwork, a KSTNetwork, a stack of GPLinear layers that may follow a "
            "Scaler, a fitted KSTGP estimator or a Pipeline that "
            f"ends in one (of a search, its best_estimator_); got {type(model).__name__}"
        )
    for layer in network.layers:
        if not isinstance(layer, GPLinear):
            raise TypeError(f"the network's layers must be GPLinear; got {type(layer).__name__}")
    check_whole("explain", network)
    return scaler, network


def _places(names: list[str]) -> dict[str, int]:
    """Indexes the names. Searching the list for each one would take quadratic time."""
    return {name: index for index, name in enumerate(names)}


def _index(kind: str, key: str | int, places: dict[str, int]) -> int:
    if not isinstance(key, str):
        return checks.integer(kind, key, 0, len(places) - 1)
    if key not in places:
        shown = ", ".join(map(repr, list(places)[:10])) + (", ..." if len(places) > 10 else "")
        raise ValueError(f"there is no {kind} named {key!r}; the names are {shown}")
    return places[key]
