"""Finds the smallest change to a row that reaches a wanted class or score."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._core import checks
from ...data.columns import Array
from ...data.text import feature_label, number, printable
from ...data.times import seconds, time_of
from .model import ExplainedModel
from .search import shortest_steps

Bounds = Mapping[Any, tuple[Any, Any]]
Indices = NDArray[np.intp]
# It takes scores (rows, tries, outputs) with the positions of their rows, and returns how far each
# is past its goal.
Goal = Callable[[Tensor, Indices], Tensor]
MARGIN, TRIES = 0.01, 24
_CHUNK_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Counterfactuals:
    """The changed rows. Where `found` is False, `rows`, `scores` and `distance` are NaN."""

    feature_names: list[str]
    original: NDArray[Any]  # (rows, features), of objects if a feature is categorical
    rows: NDArray[Any]  # likewise
    scores: Array  # (rows, outputs), of the changed rows
    distance: Array  # (rows,): the length of the change, each feature's in shares of its range
    found: NDArray[np.bool_]
    categorical: tuple[int, ...] = ()  # the positions of such features

    @property
    def changed(self) -> NDArray[np.bool_]:
        """Marks the cells that differ from the original's. A missing value never changes."""
        present = self.original == self.original
        return (self.rows != self.original) & present & self.found[:, None]

    @property
    def change(self) -> Array:
        """The new numbers less the old, and for times in seconds. Another category counts as 1."""
        change = np.where(self.found[:, None], self.changed, np.nan)
        moved = self.changed & ~np.isin(np.arange(change.shape[1]), self.categorical)
        change[moved] = [*map(_number, self.rows[moved] - self.original[moved])]
        return change

    def texts(self, index: int) -> dict[int, tuple[str, str]]:
        """Returns the old and the new value of each feature that changed in one row."""
        texts = {}
        for feature in np.flatnonzero(self.changed[index]).tolist():
            old, new = self.original[index, feature], self.rows[index, feature]
            if feature in self.categorical:
                texts[feature] = str(old), str(new)
            elif time := time_of(old):
                span = abs(seconds(new - old))
                texts[feature] = time.text(seconds(old), span), time.text(seconds(new), span)
            else:
                texts[feature] = number(old, new - old), number(new, new - old)
        return texts

    def describe(self, index: int) -> str:
        if not self.found[index]:
            return "no change was found that reaches the target within the bounds"
        changes = [
            f"{feature_label(self.feature_names[feature])}: {old} -> {new}"
            for feature, (old, new) in self.texts(index).items()
        ]
        return printable("; ".join(changes)) or "already at the target"

    def __str__(self) -> str:
        lines = [f"row {index}: {self.describe(index)}" for index in range(min(len(self.rows), 20))]
        return "\n".join([*lines, f"found for {self.found.sum()} of {len(self.found)} rows"])


def _number(value: Any) -> float:
    return seconds(value) if time_of(value) else float(value)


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

    def goal(scores: Tensor, part: Indices) -> Tensor:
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
    categorical = list(model.encoding.categories)
    low[:, categorical], high[:, categorical] = -np.inf, np.inf
    for feature, pair in bounds.items():
        index, name = model.feature_index(feature), f"bounds[{feature!r}]"
        if index in categorical:
            raise ValueError(f"{name}: a categorical feature has no bounds, but it can be locked")
        try:
            least, most = pair
            least = -np.inf if least is None else _number(least)
            most = np.inf if most is None else _number(most)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a pair (low, high); got {pair!r}") from None
        time = model.encoding.times.get(index)
        if any(end is not None and time_of(end) is not time for end in pair):
            raise TypeError(f"{name} must hold {time.value if time else 'numbers'}; got {pair!r}")
        if not least <= most or least == np.inf or most == -np.inf:
            raise ValueError(f"{name} must have low <= high; got {pair!r}")
        low[:, index], high[:, index] = least, most
    for feature in [locked] if isinstance(locked, str | int) else locked:
        index = model.feature_index(feature)
        low[:, index] = high[:, index] = rows[:, index]
    # A missing value, or a code that stands for one, is not something that could be changed.
    movable = model.is_number(rows)
    movable[:, categorical] = ~np.isnan(rows[:, categorical])
    return np.where(movable, low, rows), np.where(movable, high, rows)


def find(
    model: ExplainedModel,
    rows: Array,
    goal: Goal,
    bounds: Bounds,
    locked: Iterable[str | int],
    tries: int,
) -> Counterfactuals:
    """Moves the numbers alone, and then also switches one category or grade after another."""
    low, high = allowed_box(model, rows, bounds, locked)
    best, lengths = np.full_like(rows, np.nan), np.full(len(rows), np.inf)
    owners, starts = np.arange(len(rows)), rows.copy()
    for feature, choices in model.choices.items():
        outside = (rows[:, feature] < low[:, feature]) | (rows[:, feature] > high[:, feature])
        for row in np.flatnonzero(outside):
            allowed = choices[(choices >= low[row, feature]) & (choices <= high[row, feature])]
            if not len(allowed):
                raise ValueError(f"the bounds of {model.feature_names[feature]!r} allow no value")
            starts[row, feature] = allowed[abs(allowed - rows[row, feature]).argmin()]
    discrete = np.isin(np.arange(rows.shape[1]), list(model.choices))
    for _ in range(2 * len(model.choices) + 1):
        box = (np.where(discrete, starts, bound[owners]) for bound in (low, high))
        moved, found = _move_numbers(model, starts, owners, goal, next(box), next(box), tries)
        found_lengths = np.where(found, model.distances(rows[owners], moved), np.inf)
        for row, new, length in zip(owners, moved, found_lengths, strict=True):
            if length < lengths[row]:
                best[row], lengths[row] = new, length
        beams = {}
        for row in np.unique(owners):
            tried = _switched(model, starts[owners == row], low[row], high[row])
            beams[row] = _promising(model, rows[row], *tried, lengths[row], goal, row)
        owners = np.array([row for row, beam in beams.items() for _ in beam])
        if not len(owners):
            break
        starts = np.vstack([*beams.values()])

    found = np.isfinite(lengths)
    scores = model.scores(np.where(found[:, None], best, rows))
    scores[~found], lengths[~found] = np.nan, np.nan
    old, new = map(model.encoding.decode, (rows, best))
    categorical = tuple(model.encoding.categories)
    return Counterfactuals(model.feature_names, old, new, scores, lengths, found, categorical)


def _switched(model: ExplainedModel, beam: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Returns every row that one switch makes of a row of the beam, after the row it came from."""
    pairs = {}
    for old in beam:
        for feature, choices in model.choices.items():
            for value in choices[(choices >= low[feature]) & (choices <= high[feature])]:
                new = old.copy()
                new[feature] = value
                pairs[new.tobytes()] = old, new
    both = np.reshape([*pairs.values()], (-1, 2, beam.shape[1]))
    return both[:, 0], both[:, 1]


def _promising(
    model: ExplainedModel, row: Array, old: Array, new: Array, best: float, goal: Goal, owner: int
) -> Array:
    """Keeps the switch that gets nearest to the goal, and the two that gain most for their cost."""
    before, after = model.distances(row, old), model.distances(row, new)
    useful = (before < after) & (after < best)
    if not useful.any():
        return new[:0]
    old, new, before, after = old[useful], new[useful], before[useful], after[useful]
    scores = torch.from_numpy(model.scores(np.vstack([old, new])))
    start, end = goal(scores[None], np.array([owner])).clamp(max=0).view(2, -1).numpy()
    thrifty = np.argsort((start - end) / (after**2 - before**2), kind="stable")[:2]
    return new[np.unique([np.lexsort((after, -end))[0], *thrifty])]


def _move_numbers(
    model: ExplainedModel,
    rows: Array,
    owners: Indices,
    goal: Goal,
    low: Array,
    high: Array,
    tries: int,
) -> tuple[Array, NDArray[np.bool_]]:
    """Returns each row after its smallest move within the box, and whether it meets the goal."""
    ranges, network = model.ranges, model.by_columns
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
            points = moved(steps, part)
            with torch.inference_mode(False), torch.enable_grad():
                inputs = model.inputs(points).requires_grad_()
                value = goal(network.rest(network.sums(inputs)), owners[part])
                # The last term serves a network of categories alone, which has no slopes.
                (gradient,) = torch.autograd.grad(value.sum() + 0 * inputs.sum(), inputs)
            free = (low < high)[part, None]
            return value.detach().numpy(), _slopes(model, points, free, gradient.numpy())

        box = (np.nan_to_num((bound[part] - rows[part]) / ranges) for bound in (low, high))
        steps, found[part] = shortest_steps(excess, next(box), next(box), starts)
        changed[part] = moved(steps[:, None])[:, 0]
    return changed, found


def _slopes(model: ExplainedModel, rows: Array, free: NDArray[np.bool_], gradient: Array) -> Array:
    """Turns a gradient for the network's inputs into one for the free features, per range.

    Each input comes from one feature, so one difference gives the slopes of them all. It also
    passes through a Pipeline's steps, which have no derivatives.
    """
    step = np.maximum(1e-6 * model.ranges, 16 * np.spacing(abs(rows))) * free
    ahead, behind = (model.inputs(rows + sign * step).numpy() for sign in (1, -1))
    change, sources = (gradient * (ahead - behind))[..., 0], model.by_columns.sources
    if any(own != [feature] for feature, own in enumerate(sources)):
        change = np.stack([change[..., own].sum(-1) for own in sources], -1)
    return np.divide(change * model.ranges, 2 * step, out=np.zeros_like(rows), where=step > 0)
