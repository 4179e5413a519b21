"""`fit` checks its arguments, runs the search, and stores the best layers in the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core import checks, memory
from ..._core.curves import MAX_POINTS
from ..._core.progress import progress_bar
from ...nn.linear import GPLinear
from ...nn.optim import Optimizers
from .. import editing
from . import starts, steps
from .report import FitReport, StageReport, report_notes
from .search import MOST_VALUES, curve_count, search
from .stages import COARSE_POINTS, NARROW, WIDE, Rows, Task
from .store import store

_LEAST_ROWS = 5
# No stage gains much below these errors, which are shares of the targets' sd.
_ROUNDING = {torch.float32: 1e-6, torch.float64: 1e-10}
# A fit without a tolerance ends here. More points would gain inside the rows, but lose beside them.
_DEFAULT_TOLERANCE = 1e-8
# Without a tolerance, one unit that comes this close leaves the model's other units nothing to do.
_ONE_UNIT_SUFFICES = {torch.float32: 1e-3, torch.float64: 1e-6}
# In a column's thin tail, only a penalty keeps a curve from swinging wildly between the rows. It
# slows the fit, so evenly spread rows go without it.
_STIFFNESS = 1e4
_ADAM = "Train it with torch.optim.Adam(kg.parameter_groups(model, lr)) instead."


def _checked_rows(layers: Sequence[GPLinear], x: Any, y: Any) -> Rows:
    x, y = checks.finite_float64("x", x), checks.finite_float64("y", y)
    inputs, outputs = layers[0].in_features, layers[-1].out_features
    if x.dim() < 2 or x.shape[-1] != inputs:
        raise ValueError(f"x must have shape (rows, {inputs}); got {tuple(x.shape)}")
    wanted = (*x.shape[:-1], outputs)
    if y.shape != wanted and (*y.shape, 1) != wanted:
        raise ValueError(f"y must have shape {wanted}; got {tuple(y.shape)}")
    if (rows := x.numel() // inputs) < _LEAST_ROWS:
        raise ValueError(f"fit needs at least {_LEAST_ROWS} rows, to hold some out; got {rows}")
    return Rows(x.reshape(rows, inputs), y.reshape(rows, outputs))


def _check_model(layers: Sequence[GPLinear]) -> None:
    for layer in layers:
        if layer.control_y.dtype not in _ROUNDING:
            raise TypeError(f"fit needs a float32 or float64 model; got {layer.control_y.dtype}")
    if len({layer.control_y.requires_grad for layer in layers}) > 1:
        raise ValueError(f"fit moves every layer, but some of these do not require grad. {_ADAM}")
    if not all(layer.gain for layer in layers):
        raise ValueError("cannot fit a layer whose gain is 0")


def _split(rows: Rows, share: float, seed: int) -> tuple[Rows, Rows]:
    """Holds rows out at random. The extremes stay, since a curve is not fitted beyond its rows."""
    count, table = len(rows.x), torch.cat(rows, 1)
    keys = torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    keys[torch.cat([table.argmin(0), table.argmax(0)])] -= 1
    held = min(max(1, round(share * count)), count - 1)
    train, held_out = keys.argsort().split([count - held, held])
    return Rows(rows.x[train], rows.y[train]), Rows(rows.x[held_out], rows.y[held_out])


def _require_room(curves: int, max_points: int) -> None:
    least = curves * min(COARSE_POINTS, max_points)
    if least > MOST_VALUES:
        raise ValueError(
            f"fit takes at most {MOST_VALUES:,} control values, but this model's {curves:,} curves "
            f"need {least:,}. {_ADAM}"
        )
    size = steps.working_bytes(min(curves * max_points, MOST_VALUES))
    memory.require(f"fitting {curves:,} curves", size, torch.device("cpu"), _ADAM)


def _spread(y: Tensor) -> float:
    """Returns the sd about each output's mean, or y's size if only float64's rounding varies."""
    sd, size = float((y - y.mean(0)).square().mean().sqrt()), float(y.abs().max())
    return sd if sd > 1e-14 * size else size or 1.0


def _tailed_columns(x: Tensor) -> list[int]:
    """Returns the columns whose middle four fifths of the rows cover under half of their range."""
    low, first, last, high = x.sort(0).values[[0, len(x) // 10, -1 - len(x) // 10, -1]]
    return ((first < last) & (last - first < (high - low) / 2)).nonzero()[:, 0].tolist()


def _model_error(layers: Sequence[GPLinear], rows: Rows) -> float:
    like = layers[0].control_y
    x = rows.x.to(like.dtype).to(like.device)
    for layer in layers:
        x = layer(x)
    return float((x.cpu().double() - rows.y).square().mean().sqrt())


def fit(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    tolerance: float | None = None,
    max_points: int = MAX_POINTS,
    max_steps: int = 100,
    held_out: float = 0.2,
    random_state: int = 0,
    optimizers: Optimizers = (),
    progress: bool = False,
) -> FitReport:
    """Fits a small network to data by least squares, in place, with Levenberg-Marquardt steps.

    It spreads each curve's points evenly over the data, and doubles them in stages until it reaches
    `tolerance` or the held-out rows stop improving. A float64 model may get a wide kernel, with
    which it reaches errors near 1e-8. If the fit fails or is interrupted, the model stays as it
    was.

    Args:
        model: a GPNetwork, a KSTNetwork, a GPLinear or an nn.Sequential of GPLinear layers, with at
            most 500 curves.
        x: a tensor or an array, ``(rows, inputs)``.
        y: the targets, ``(rows, outputs)``, or ``(rows,)`` for one output.
        tolerance: the held-out root mean square error that is enough, in y's units. By default it
            is 1e-8 of y's sd.
        max_points: the most control points that a curve may get, from 2 to 64.
        max_steps: the most steps in one stage.
        held_out: the share of the rows that only judges the fit.
        random_state: the seed that chooses those rows.
        optimizers: those that are to go on training the model. Any other optimizer that holds a
            replaced parameter raises at its next step.
        progress: whether to show a progress bar, which needs tqdm.

    Returns:
        A report with the `held_out_error`, the `stages`, and whether the kernel was changed.

    Example:
        >>> x = 1 + 2 * torch.rand(500, 2, dtype=torch.float64)
        >>> network = kg.GPNetwork([2, 1, 1], dtype=torch.float64)
        >>> kg.fit(network, x, x[:, 0] * x[:, 1], tolerance=1e-4).reached_tolerance
        True
    """
    layers = editing.stacked_layers("fit", model)
    _check_model(layers)
    if tolerance is not None:
        tolerance = checks.real("tolerance", tolerance, least=0)
    max_points = checks.integer("max_points", max_points, 2, MAX_POINTS)
    max_steps = checks.integer("max_steps", max_steps)
    if not 0 < checks.real("held_out", held_out) < 1:
        raise ValueError(f"held_out must be a share between 0 and 1; got {held_out}")
    seed = checks.integer("random_state", random_state, 0, 2**63 - 1)
    _require_room(curves := curve_count(layers), max_points)

    with (
        editing.editing_layers(model, layers, optimizers),
        progress_bar(progress, "fitting", None, "step") as advance,
        torch.device("cpu"),
    ):
        rows = _checked_rows(layers, x, y)
        train, held = _split(rows, held_out, seed)
        last, dtype = layers[-1], layers[0].control_y.dtype
        # A curve with a zero mean cannot hold a constant exactly, so it must be fitted to it.
        level = rows.y.mean(0) * (last.bias is not None or last.mean == "linear")
        scale = _spread(rows.y)
        goal = _DEFAULT_TOLERANCE if tolerance is None else tolerance / scale
        tailed = _tailed_columns(rows.x)
        task = Task(
            Rows(train.x, (train.y - level) / scale),
            Rows(held.x, (held.y - level) / scale),
            shape=WIDE if dtype == torch.float64 else NARROW,
            tolerance=max(goal, _ROUNDING[dtype]),
            max_steps=max_steps,
            stiffness=_STIFFNESS if tailed else 0.0,
            on_step=lambda: advance(1),
        )
        before = _model_error(layers, held)
        if before < scale / 2:  # The model has been trained, so its curves are a good start.
            most = max(layer.num_points for layer in layers)
            points = min(max(most, COARSE_POINTS), max_points, MOST_VALUES // curves)
            start = starts.trained_curves(task, layers, points, level, scale)
        else:
            start = starts.stretched_curves(task, layers, min(COARSE_POINTS, max_points))
        enough = _ONE_UNIT_SUFFICES[dtype] if tolerance is None else task.tolerance
        best, record = search(task, layers, start, max_points, enough)

        kinds = [(layer.kernel, layer.learn_kernel) for layer in layers]
        improved = not before <= scale * steps.error(best, *task.held_out)
        if improved:
            store(layers, best, level, scale)
        errors = _model_error(layers, train), _model_error(layers, held)
        if not np.isfinite(errors).all():
            raise ValueError(
                f"the fitted model's predictions overflow {dtype}, so the model is unchanged; "
                "scale x and y"
            )

    changed = kinds != [(layer.kernel, layer.learn_kernel) for layer in layers]
    reached = tolerance is not None and errors[1] <= tolerance
    notes = report_notes(dtype, changed, improved, None if reached else tolerance, tailed)
    stages = tuple(
        StageReport(name, s.points, s.steps, scale * s.train_error, scale * s.held_out_error)
        for name, s in record
    )
    return FitReport(*errors, reached, last.num_points, last.kernel, changed, stages, notes)
