"""Finds the smallest change to a row that reaches a wanted class or score."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._core import checks
from .columns import Array
from .model import ExplainedModel
from .search import shortest_steps
from .text import number, printable

Bounds = Mapping[Any, tuple[float | None, float | None]]
# It takes the scores (rows, tries, outputs) of a slice of the rows, and returns how far each is
# past its goal.
Goal = Callable[[Tensor, slice], Tensor]
_CHUNK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Counterfactuals:
    """The changed rows. Where `found` is False, `rows`, `scores` and `distance` are NaN."""

    feature_names: list[str]
    original: Array  # (rows, features)
    rows: Array  # (rows, features)
    scores: Array  # (rows, outputs), of the changed rows
    distance: Array  # (rows,): the length of the change, each feature's in shares of its range
    found: NDArray[np.bool_]

    @property
    def change(self) -> Array:
        return self.rows - self.original

    def describe(self, index: int) -> str:
        if not self.found[index]:
            return "no change was found that reaches the target within the bounds"
        changes = [
            f"{name}: {number(old, new - old)} -> {number(new, new - old)}"
            for name, old, new in zip(
                self.feature_names, self.original[index], self.rows[index], strict=True
            )
            if old != new
        ]
        return printable("; ".join(changes)) or "already at the target"

    def __str__(self) -> str:
        lines = [f"row {index}: {self.describe(index)}" for index in range(min(len(self.rows), 20))]
        return "\n".join([*lines, f"found for {self.found.sum()} of {len(self.found)} rows"])


def class_goal(model: ExplainedModel, labels: Any, count: int, margin: float) -> Goal:
    if model.classes is None:
        raise ValueError("target_class needs a classifier, or Explainer(..., classes=[...])")
    if checks.real("margin", margin) <= 0:
        raise ValueError(f"margin must be positive; got {margin}")
    known = model.classes.tolist()
    labels = _for_each_row("target_class", np.asarray(labels), count).tolist()
    for label in labels:
        if label not in known:
            raise ValueError(f"target_class must be one of {known}; got {label!r}")
    wanted = torch.tensor([known.index(label) for label in labels], device="cpu")
    chosen = torch.nn.functional.one_hot(wanted, len(known)).bool()[:, None]

    def goal(scores: Tensor, part: slice) -> Tensor:
        logits = scores if model.softmax else torch.nn.functional.pad(scores, (1, 0))
        rival = logits.masked_fill(chosen[part], -torch.inf).amax(-1)
        return (logits * chosen[part]).sum(-1) - rival - margin

    return goal


def score_goal(model: ExplainedModel, rows: Array, score: Any, output: int) -> Goal:
    values = _for_each_row("score", np.asarray(score), len(rows))
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise ValueError(f"score must be finite numbers; got {score!r}")
    wanted = torch.from_numpy(values.astype(np.float64))[:, None]
    sides = (wanted - torch.from_numpy(model.scores(rows)[:, [output]])).sign()
    return lambda scores, part: sides[part] * (scores[..., output] - wanted[part])


def _for_each_row(name: str, values: NDArray[Any], count: int) -> NDArray[Any]:
    if values.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one value or {count}; got shape {values.shape}")
    return np.broadcast_to(values, count)


def allowed_box(
    model: ExplainedModel, rows: Array, bounds: Bounds, locked: Iterable[str | int]
) -> tuple[Array, Array]:
    """Returns the least and the greatest value that each feature of each row may take."""
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must map features to (low, high); got {type(bounds).__name__}")
    low, high = np.minimum(rows, model.low), np.maximum(rows, model.high)
    for feature, pair in bounds.items():
        index, name = model.feature_index(feature), f"bounds[{feature!r}]"
        try:
            least, most = pair
            least = float(-np.inf if least is None else least)
            most = float(np.inf if most is None else most)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a pair (low, high); got {pair!r}") from None
        if not least <= most or least == np.inf or most == -np.inf:
            raise ValueError(f"{name} must have low <= high; got {pair!r}")
        low[:, index], high[:, index] = least, most
    for feature in [locked] if isinstance(locked, str | int) else locked:
        index = model.feature_index(feature)
        low[:, index] = high[:, index] = rows[:, index]
    return low, high


def find(
    model: ExplainedModel, rows: Array, goal: Goal, low: Array, high: Array, tries: int
) -> Counterfactuals:
    ranges = model.ranges
    generator = np.random.default_rng(0)
    starts = (
        generator.uniform(-1, 1, (tries, len(ranges))) * np.linspace(0, 1, tries)[:, None] ** 0.5
    )
    changed, found = np.empty_like(rows), np.empty(len(rows), dtype=bool)
    size = max(1, _CHUNK_ELEMENTS // starts.size)
    for first in range(0, len(rows), size):
        part = slice(first, first + size)

        def moved(steps: Array, part: slice = part) -> Array:
            return np.clip(rows[part, None] + steps * ranges, low[part, None], high[part, None])

        def excess(steps: Array, part: slice = part) -> tuple[Array, Array]:
            with torch.inference_mode(False), torch.enable_grad():
                inputs = model.inputs(moved(steps, part)).requires_grad_()
                value = goal(model.network(inputs), part)
                (gradient,) = torch.autograd.grad(value.sum(), inputs)
            slope = model.scaling.slope(inputs.detach().numpy()) * ranges
            return value.detach().numpy(), gradient.numpy() * slope * (low < high)[part, None]

        box = ((bound[part] - rows[part]) / ranges for bound in (low, high))
        steps, found[part] = shortest_steps(excess, next(box), next(box), starts)
        changed[part] = moved(steps[:, None])[:, 0]

    scores = model.scores(changed)
    changed[~found], scores[~found] = np.nan, np.nan
    distance = np.linalg.norm((changed - rows) / ranges, axis=1)
    return Counterfactuals(model.feature_names, rows, changed, scores, distance, found)
