"""Reports where a trained model's control points lie, adds more of them, and moves them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._core import checks, formulas, memory
from .._core.curves import MAX_POINTS
from .._core.kernels import BOUNDS, FITTED
from .._core.neurons import Neurons, best_projection
from .._core.progress import Advance, progress_bar
from ..nn.base import CurveModule
from ..nn.optim import Optimizers
from . import editing
from .editing import EditReport, Inputs

_QUANTILES = 192  # This many quantiles stand for an input's data in a fit.
_GRID_SHARE = 0.01  # This share of a fit's weight is spread evenly over the data's range.
_ENOUGH = 1e-3  # A fit within this share of a curve's sd tries no other kernel.
_CHUNK_ELEMENTS = 1 << 21
_CHUNK_COPIES = 16  # A fit's temporaries take up to this many times a chunk's elements.

# A plan takes the number of points, and tied curves with their inputs' spacings and ranges.
# It returns the new spacings, and candidates for the new points and kernel in order of preference.
Plan = Callable[[int, Neurons, Tensor, Tensor, Tensor], tuple[Tensor, list[Neurons]]]


@dataclass(frozen=True)
class Coverage:
    """How one layer's data lies against its control points. Each tensor has an entry per input."""

    low: Tensor  # the least value in the data
    high: Tensor
    outside: Tensor  # the share of the values beyond a curve's outermost points
    used: Tensor  # the share of the span of a curve's points that lies within low to high

    def __str__(self) -> str:
        return (
            f"data from {self.low.min():.3g} to {self.high.max():.3g}; {self.outside.mean():.1%} "
            f"of it is outside the points, and it reaches {self.used.mean():.1%} of their span"
        )


@dataclass(frozen=True)
class MoveReport(EditReport):
    before: dict[str, Coverage]
    after: dict[str, Coverage]


def _sorted_inputs(
    model: nn.Module, x: Inputs, layers: dict[str, CurveModule]
) -> dict[str, Tensor]:
    """Returns the sorted inputs, ``(columns, samples)``, of each layer that x reaches."""
    seen = editing.watch(model, x, list(layers.values()))
    found = {}
    for name, layer in layers.items():
        if layer in seen:
            values = torch.cat([layer.curve_inputs(each) for each in seen.pop(layer)]).T
            if values.numel() == 0 or not values.isfinite().all():
                raise ValueError(f"the input of {name or 'the layer'} must be finite and not empty")
            found[name] = values.to(checks.compute_dtype(values.dtype)).contiguous().sort().values
    if not found:
        raise ValueError("x reaches none of the model's layers of curves")
    return found


def _coverage(layer: CurveModule, values: Tensor) -> Coverage:
    inputs = len(layer.spacing)
    points = layer.control_x.reshape(-1, inputs, layer.num_points).to(values.dtype)
    first, last = points.amin(-1).T.contiguous(), points.amax(-1).T.contiguous()
    inside = torch.searchsorted(values, last.view(len(values), -1), right=True)
    inside -= torch.searchsorted(values, first.view(len(values), -1))
    low, high = (values[:, end].repeat_interleave(inputs // len(values)) for end in (0, -1))
    overlap = torch.minimum(last, high[:, None]) - torch.maximum(first, low[:, None])
    used = torch.where(last > first, overlap.clamp(min=0) / (last - first), (overlap >= 0).to(low))
    outside = 1 - inside.view(inputs, -1).to(low).mean(1) / values.shape[1]
    return Coverage(low, high, outside, used.mean(1))


def coverage(model: nn.Module, x: Inputs) -> dict[str, Coverage]:
    """Reports how the data lies against each layer's control points.

    Args:
        model: any module that contains layers of curves.
        x: a sample of the model's input, a tuple of its arguments or a dict of its keywords.

    Returns:
        A Coverage for each layer that x reaches, under the layer's name.

    Example:
        >>> x = torch.tensor([[0.0, 0.0], [0.5, 3.0]])
        >>> kg.coverage(kg.KSTNetwork(2), x)["inner"].outside.tolist()
        [0.0, 0.5]
    """
    layers = editing.curve_layers("inspect", model)
    with editing.evaluating(model):
        inputs = _sorted_inputs(model, x, layers)
        return {name: _coverage(layers[name], values) for name, values in inputs.items()}


def _require_room(layers: dict[CurveModule, int]) -> None:
    """Refuses to fit the layers with these numbers of points where memory cannot hold that.

    Every old tensor stays until the edit has succeeded, and one layer is fitted at a time.
    """
    held: Counter[torch.device] = Counter()
    working: Counter[torch.device] = Counter()
    for layer, points in layers.items():
        values, old_points = layer.control_y, layer.num_points
        groups, curves = layer.control_x.numel() // old_points, values.numel() // old_points
        old, new = (
            sum(memory.layer_elements(values.shape[:-1], n, layer.tied, layer.kernel).values())
            for n in (old_points, points)
        )
        chunk = (_QUANTILES + 4 * points) * (groups * points + curves)
        # In the solve's dtype: the old values, and the new ones in chunks, joined and reordered.
        solved = old + 3 * new + _CHUNK_COPIES * min(chunk, _CHUNK_ELEMENTS)
        held[values.device] += new * values.element_size()
        working[values.device] = max(
            working[values.device], solved * formulas.solve_dtype(values).itemsize
        )
    what = f"fitting curves of {max(layers.values())} points"
    for device, size in (held + working).items():
        memory.require(what, size, device, "Use fewer points, or edit one layer at a time.")


def _refit_layers(
    inputs: dict[CurveModule, Tensor],
    num_points: int | None,
    tail: float,
    plan: Plan,
    progress: bool,
) -> None:
    """Refits each layer on its sorted `inputs`. Without `num_points` it keeps its number."""
    points = {layer: num_points or layer.num_points for layer in inputs}
    _require_room(points)
    curves = sum(layer.control_y.numel() // layer.num_points for layer in inputs)
    with progress_bar(progress, "fitting", curves, "curve") as advance:
        for layer, values in inputs.items():
            _refit(layer, values, points[layer], tail, plan, advance)


def _refit(
    layer: CurveModule, values: Tensor, points: int, tail: float, plan: Plan, advance: Advance
) -> None:
    """Gives the layer the positions that `plan` chooses, and the curves nearest its old ones."""
    dtype = formulas.solve_dtype(values)
    own, inputs = layer.control_x.shape[:-1], len(layer.spacing)
    groups, last = math.prod(own), values.shape[1] - 1
    ranks = torch.linspace(0, last, min(last + 1, _QUANTILES), dtype=torch.float64, device="cpu")
    ranks = torch.cat(
        [ranks.round(), ranks.new_tensor([int(tail * last), last - int(tail * last)])]
    )
    data = values[:, ranks.long()].to(dtype).repeat_interleave(inputs // len(values), 0)
    data, (low, high) = data[:, :-2], data[:, -2:].unbind(1)

    # Curves that share their points and kernel form a group. Each group is an input of tied curves.
    whole = Neurons._make(
        tensor.to(dtype).reshape(-1, groups, *tensor.shape[len(own) :])
        for tensor in layer.curve_parameters()
    )
    curves = len(whole.control_y)
    even = torch.linspace(0, 1, 4 * points, dtype=dtype, device=data.device)
    shares = ((data.shape[1], 1 - _GRID_SHARE), (len(even), _GRID_SHARE))
    weights = torch.cat([even.new_full((count,), share / count) for count, share in shares])

    spacing, chunks = layer.spacing.to(dtype, copy=True), []
    size = max(1, _CHUNK_ELEMENTS // (len(weights) * (points + curves)))
    for chunk in torch.arange(groups, device=data.device).split(size):
        old, column = whole.of_inputs(chunk), chunk % inputs
        old_unit = layer.spacing[column].to(dtype)
        unit, candidates = plan(points, old, old_unit, low[column], high[column])
        spacing[column] = unit
        candidates = [candidate for candidate in candidates if layer.kind.allows(candidate.alpha)]
        if layer.learn_kernel:
            candidates = [_bounded(candidate, unit) for candidate in candidates]
        positions = candidates[0].control_x[0]
        varies = _varies(low[column], high[column])
        start = torch.where(varies, low[column], positions.amin(1))
        end = torch.where(varies, high[column], positions.amax(1))
        grid = torch.lerp(start[:, None], end[:, None], even)
        at = torch.cat([data[column], grid], dim=1)
        targets, anchors = (old.at(x, layer.mean) for x in (at, positions))
        anchored = (candidate._replace(control_y=anchors) for candidate in candidates)
        chunks.append(best_projection(anchored, at, targets, weights, layer.mean, _ENOUGH))
        advance(len(chunk) * curves)

    joined = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
    layer.set_curves(Neurons._make(t.view(-1, *own[1:], *t.shape[2:]) for t in joined), spacing)


def _bounded(curves: Neurons, spacing: Tensor) -> Neurons:
    """A learned lengthscale stays inside its bounds, so the fit must too."""
    least, most = BOUNDS[0]
    return curves._replace(
        lengthscale=curves.lengthscale.clamp(1.01 * least * spacing, 0.99 * most * spacing)
    )


def _varies(low: Tensor, high: Tensor) -> Tensor:
    return high - low > 1e-5 * torch.maximum(low.abs(), high.abs()).clamp(min=1e-10)


def _more_points(
    points: int, old: Neurons, spacing: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, list[Neurons]]:
    """Keeps the old points, and adds each new one within the data, far from the others."""
    positions, count = old.control_x[0], old.control_x.shape[-1]
    # A constant input has no range to fill, so the span of the old points stands in.
    reach, varies = spacing * max(count - 1, 1), _varies(low, high)
    start, end = (
        torch.where(varies, low, low - reach / 2),
        torch.where(varies, high, low + reach / 2),
    )
    steps = torch.linspace(0, 1, 8 * points + 1, dtype=low.dtype, device=low.device)
    places = torch.lerp(start[:, None], end[:, None], steps)
    room = (places[..., None] - positions[:, None]).abs().amin(-1)
    for _ in range(points - count):
        added = places.gather(1, room.argmax(1, keepdim=True))
        positions, room = torch.cat([positions, added], 1), room.minimum((places - added).abs())
    # Data that covers a share of the old points' span holds about that share of them.
    covered = ((end - start) / reach).clamp(max=1)
    gaps = (points - 1 - count * (1 - covered)).clamp(min=1)
    shrink = covered * max(count - 1, 1) / gaps
    # The shortest lengthscale that holds the curve is preferred, since it can learn more detail.
    new = old._replace(control_x=positions.sort().values[None])
    scales = [shrink**power for power in (1, 2 / 3, 1 / 3, 0)]
    return spacing * shrink, [new._replace(lengthscale=old.lengthscale * s) for s in scales]


def _even_points(
    points: int, old: Neurons, spacing: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, list[Neurons]]:
    # A constant input keeps its spacing, around its value.
    unit = torch.where(_varies(low, high), (high - low) / max(points - 1, 1), spacing)
    steps = torch.arange(points, dtype=low.dtype, device=low.device) - (points - 1) / 2
    positions = ((low + high) / 2)[:, None] + unit[:, None] * steps
    return unit, [
        old._replace(control_x=positions[None], lengthscale=ratio * unit[None], alpha=alpha)
        for alpha in (old.alpha, torch.full_like(old.alpha, 0.3))
        for ratio in (FITTED.start[0], 1.0, 2.5, 0.6)
    ]


def _checked_tail(tail: float) -> float:
    if checks.real("tail", tail, least=0) >= 0.5:
        raise ValueError(f"tail must be under 0.5; got {tail}")
    return tail


def refine(
    model: nn.Module,
    x: Inputs,
    num_points: int,
    *,
    tail: float = 0.001,
    max_change: float | None = None,
    optimizers: Optimizers = (),
    progress: bool = False,
) -> EditReport:
    """Gives `num_points` control points to each layer that x reaches and that has fewer.

    The model is edited in place and keeps its function on x as nearly as it can.

    Args:
        model: any module that contains layers of curves.
        x: a sample of the model's input, a tuple of its arguments or a dict of its keywords.
        num_points: the new number of control points of a curve, from 2 to 64.
        tail: the share of each input's values, at either end, that gets no points of its own.
        max_change: if the report's change would be larger, the call raises and undoes the edit.
        optimizers: those that are to go on training the model. Any other optimizer that holds a
            replaced parameter raises at its next step.
        progress: whether to show a progress bar, which needs tqdm.

    Returns:
        A report of how far the predictions for x moved.

    Example:
        >>> network = kg.KSTNetwork(2)
        >>> report = kg.refine(network, torch.rand(100, 2), 12)
        >>> network.inner.num_points, report.change < 0.05
        (12, True)
    """
    layers = editing.curve_layers("refine", model)
    points, tail = checks.integer("num_points", num_points, 2, MAX_POINTS), _checked_tail(tail)
    layers = {name: layer for name, layer in layers.items() if layer.num_points < points}
    if not layers:
        raise ValueError(f"num_points must be more than some layer has already; got {points}")
    with editing.editing_layers(model, list(layers.values()), optimizers):
        before = editing.checked_start(model, x, max_change)
        inputs = {layers[name]: values for name, values in _sorted_inputs(model, x, layers).items()}
        _refit_layers(inputs, points, tail, _more_points, progress)
        return editing.measured(before, editing.predictions(model, x), max_change)


def move_points(
    model: nn.Module,
    x: Inputs,
    num_points: int | None = None,
    *,
    tail: float = 0.001,
    max_change: float | None = None,
    optimizers: Optimizers = (),
    progress: bool = False,
) -> MoveReport:
    """Spreads each curve's control points evenly over the range that its input really covers.

    The model is edited in place. Points that are spread more thinly hold less detail, and a larger
    `num_points` makes up for that.

    Args:
        model: any module that contains layers of curves.
        x: a sample of the model's input, a tuple of its arguments or a dict of its keywords.
        num_points: the new number of control points. By default each layer keeps its own.
        tail: the share of each input's values, at either end, that the points need not cover.
        max_change: if the report's change would be larger, the call raises and undoes the edit.
        optimizers: those that are to go on training the model. Any other optimizer that holds a
            replaced parameter raises at its next step.
        progress: whether to show a progress bar, which needs tqdm.

    Returns:
        A report of how far the predictions for x moved, with the coverage `before` and `after`.

    Example:
        >>> report = kg.move_points(kg.KSTNetwork(2), 5 * torch.rand(100, 2))
        >>> bool(report.after["inner"].outside.mean() < report.before["inner"].outside.mean())
        True
    """
    if num_points is not None:
        num_points = checks.integer("num_points", num_points, 1, MAX_POINTS)
    layers, tail = editing.curve_layers("edit", model), _checked_tail(tail)
    with editing.editing_layers(model, list(layers.values()), optimizers):
        before = editing.checked_start(model, x, max_change)
        inputs = {layers[name]: values for name, values in _sorted_inputs(model, x, layers).items()}
        found = {name: _coverage(m, inputs[m]) for name, m in layers.items() if m in inputs}
        _refit_layers(inputs, num_points, tail, _even_points, progress)
        report = editing.measured(before, editing.predictions(model, x), max_change)
        return MoveReport(report.change, report.largest_change, found, coverage(model, x))
