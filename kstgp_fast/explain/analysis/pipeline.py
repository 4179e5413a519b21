"""Explains a scikit-learn Pipeline in the columns that go into it."""

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.cells import is_time
from ...data.columns import (
    Array,
    Column,
    as_table,
    column_names,
    empty_frame,
    frame_like,
    read_columns,
)
from ...data.encoding import Encoding
from ...data.kinds import has_long_integers
from .model import ExplainedModel

_PROBE_ROWS = 200
_MOST_CODES = 64  # A column of numbers with more distinct values is never taken for categories.


def explained(
    source: Any,
    data: Any,
    feature_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    classes: Sequence[Any] | None,
) -> ExplainedModel:
    """Returns the ExplainedModel of a network, an estimator, or scikit-learn's wrappers of one."""
    estimator, steps, transformer = source, [], None
    while True:
        if hasattr(estimator, "steps"):
            *earlier, estimator = (step for _, step in estimator.steps)
            steps += [step for step in earlier if hasattr(step, "transform")]
        elif transformer is None and hasattr(estimator, "regressor_"):
            estimator, transformer = estimator.regressor_, estimator.transformer_
        else:
            break
    arguments = estimator, data, feature_names, output_names, classes, transformer
    if not steps or not hasattr(estimator, "network_"):
        return ExplainedModel(*arguments)
    return PipelineModel(steps, *arguments)


class PipelineModel(ExplainedModel):
    """Its features are the Pipeline's columns, and `own` has those that reach the estimator.

    The steps are only ever called, so any transformer serves. Changing one column at a time shows
    which of the network's inputs come from it. If a step mixes columns, as PCA does, then
    only `own` can be explained.
    """

    def __init__(
        self,
        steps: list[Any],
        estimator: Any,
        data: Any,
        feature_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        classes: Sequence[Any] | None,
        target_transformer: Any,
    ) -> None:
        self._steps = copy.deepcopy(steps)
        count = getattr(steps[0], "n_features_in_", None) or np.shape(data)[-1]
        self._name_features(steps[0], data, feature_names, count)
        table = self._ordered(data)
        self._frame, columns = empty_frame(table), read_columns(table)
        categorical = [i for i, column in enumerate(columns) if _is_not_numbers(column)]
        self._encoding = Encoding.fit(columns, categorical)
        rows = self.rows(table)

        transformed = self._transformed(rows)
        names = column_names(transformed) or self._names_after_steps()
        self._own = own = ExplainedModel(
            estimator, transformed, names, output_names, classes, target_transformer
        )
        self.network, self.scaling, self.history = own.network, own.scaling, own.history
        self.classes, self.output_names = own.classes, own.output_names
        self.unit_names = own.unit_names

        self.groups = self._probe(rows)
        owned = [index for group in self.groups for index in group]
        self._is_mixed = len(owned) > len(set(owned))
        if self._is_mixed:
            warnings.warn(
                "a step of this Pipeline mixes columns, so the explanations are in the features "
                f"that reach the estimator: {', '.join(own.feature_names[:3])} and so on",
                stacklevel=4,
            )
        coded = [i for i in range(count) if i not in categorical and self._holds_codes(rows, i)]
        self._encoding = Encoding.fit(columns, sorted(categorical + coded))
        self._hold(self.rows(table))

    def _names_after_steps(self) -> list[str] | None:
        names = self._columns or self.feature_names
        for step in self._steps:
            if not hasattr(step, "get_feature_names_out"):
                return None
            # A step checks these against the names that it was fitted with, if it had any.
            names = list(step.get_feature_names_out(getattr(step, "feature_names_in_", names)))
        return names

    def _probe(self, rows: Array) -> list[list[int]]:
        """Returns the network's inputs that change with each column."""
        groups, generator, of_column = [], np.random.default_rng(0), self.scaling.groups
        for feature, column in enumerate(rows.T):
            values, counts = np.unique(column, return_counts=True)
            if feature not in self.encoding.categories and len(values) > _PROBE_ROWS:
                # The commonest values are added, since a code among them has an input of its own.
                commonest = counts.argsort()[-3:]
                spread = np.linspace(0, len(values) - 1, _PROBE_ROWS).astype(int)
                values = values[np.union1d(spread, commonest)]
            # Several rows serve as the base, since a zero in one could hide a product. They
            # are drawn, since sorted rows would be given the values that they have already.
            base = generator.choice(rows, max(len(values), _PROBE_ROWS))
            changed = base.copy()
            changed[:, feature] = np.resize(values, len(base))
            moved = (self.inputs(changed) - self.inputs(base)).abs() > 1e-9
            columns = moved.any(0).any(1).nonzero()[:, 0].tolist()
            groups.append([index for column in columns for index in of_column[column]])
        return groups

    def _holds_codes(self, rows: Array, feature: int) -> bool:
        """Returns whether a step takes this column's numbers for categories."""
        values = np.unique(rows[:, feature][~np.isnan(rows[:, feature])])
        if not 2 <= len(values) <= _MOST_CODES or not self.groups[feature]:
            return False
        between = np.repeat(rows[:1], 2 * len(values) - 2, axis=0)
        between[:, feature] = (values[:-1, None] + np.diff(values)[:, None] * [0.3, 0.7]).ravel()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                inputs = self.inputs(between)
        except ValueError:  # An encoder refuses a category that it does not know.
            return True
        return bool((inputs == inputs[0]).all())

    def _transformed(self, rows: Array) -> Any:
        table: Any = self.encoding.decode(rows)
        if self._frame is not None:
            table = frame_like(self._frame, table, self.encoding.categories)
        return as_table(functools.reduce(lambda x, step: step.transform(x), self._steps, table))

    @property
    def own(self) -> ExplainedModel:
        return self._own

    @property
    def in_columns(self) -> ExplainedModel:
        return self._own if self._is_mixed else self

    def own_rows(self, rows: Array) -> Array:
        found = self.own.rows(self._transformed(rows.reshape(-1, rows.shape[-1])))
        return found.reshape(*rows.shape[:-1], -1)

    @property
    def _sources(self) -> list[list[int]]:
        owners = {i: column for column, group in enumerate(self.scaling.groups) for i in group}
        return [sorted({owners[index] for index in group}) for group in self.groups]

    @functools.cached_property
    def ignored(self) -> set[int]:
        return {feature for feature, group in enumerate(self.groups) if not group}

    @property
    def encoding(self) -> Encoding:
        return self._encoding

    def is_number(self, rows: Array) -> NDArray[np.bool_]:
        found = ~np.isnan(rows)
        found[..., list(self.encoding.categories)] = False
        return found

    def _fallback_ranges(self) -> float:
        return 1.0

    def _categories(self, feature: int) -> Array:
        column = self.data[:, feature]
        return np.unique(column[~np.isnan(column)]) if self.groups[feature] else column[:0]


def _is_not_numbers(column: Column) -> bool:
    """Text, dates and long codes go to the steps as they are, even where they spell numbers."""
    if column.has_category_dtype or has_long_integers(column):
        return True
    return column.values.dtype.kind not in "fiu" and any(
        isinstance(cell, str | bytes | bool | np.bool_) or is_time(cell) for cell in column.values
    )
