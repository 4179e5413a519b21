"""Many layers of one shape, the *members*, as a few calls of a backend's ordinary steps.

Their curves lie side by side as the inputs of one layer, so one solve serves them all. x is
``(members, rows, inputs)``, and each member sums over its own inputs alone. The functions here work
out of place, so they are differentiable wherever the steps are.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.curves import Grads, Solved, Spec, WantedGradients
from .tied_product import without_autocast

# Members go together while all their curves' values, or their features, have so few elements. One
# that has more by itself keeps a device busy alone, and takes a step that stores none of them.
MOST_ELEMENTS = 1 << 22


def _as_channels(x: Tensor, curves: Tensor) -> tuple[Tensor, Tensor]:
    (inputs, fields, outputs), rows = curves.shape, x.shape[0]
    wide_x = x.T[:, None].expand(inputs, outputs, rows).reshape(1, inputs * outputs, rows)
    return wide_x, curves.transpose(0, 1).reshape(1, fields, inputs * outputs)


def each_curve(steps: Any, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
    """Every curve's values, or a tied layer's features, as ``(inputs, curves, rows)``."""
    if spec.layout == "tied":
        found: Tensor = steps.features(x, curves, spec)
        return found
    found = steps.evaluate(*_as_channels(x, curves), spec._replace(layout="channels"))
    return found.reshape(curves.shape[0], curves.shape[2], x.shape[0])


def each_curve_backward(
    steps: Any, grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, wanted: WantedGradients
) -> Grads:
    if spec.layout == "tied":
        grads: Grads = steps.features_backward(grad, x, curves, spec, wanted)
        return grads
    (inputs, fields, outputs), (wide_x, wide) = curves.shape, _as_channels(x, curves)
    own = spec._replace(layout="channels")
    of_x, of_curves = steps.evaluate_backward(grad.reshape(wide_x.shape), wide_x, wide, own, wanted)
    return [
        None if of_x is None else of_x.reshape(inputs, outputs, x.shape[0]).sum(1).T,
        None if of_curves is None else of_curves.reshape(fields, inputs, outputs).transpose(0, 1),
    ]


def _parts(x: Tensor, solved: Solved) -> Iterator[tuple[slice, Solved]]:
    """Runs of members, each with its part of the layer."""
    (count, rows, inputs), (curves, coefficients, _, slopes) = x.shape, solved
    size = count
    if torch_private.is_untraced(x):
        size = max(1, MOST_ELEMENTS // max(rows * inputs * curves.shape[2], 1))
    for first in range(0, count, size):
        start, length = first * inputs, min(size, count - first) * inputs
        own = [t if t is None else t.narrow(1, start, length) for t in (coefficients, slopes)]
        yield (
            slice(first, first + size),
            Solved(curves.narrow(0, start, length), own[0], None, own[1]),
        )


def _side_by_side(x: Tensor) -> Tensor:
    return x.transpose(0, 1).reshape(x.shape[1], x.shape[0] * x.shape[2])


def _by_member(tensor: Tensor, count: int) -> Tensor:
    """From ``(outputs, members * inputs, ...)`` to one matrix for each member."""
    return tensor.reshape(tensor.shape[0], count, -1).transpose(0, 1)


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim)).contiguous()


def _output(steps: Any, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
    count, rows, inputs = x.shape
    if count == 1:
        y: Tensor = steps.apply(x[0], solved, spec)
        return y[None]
    values = each_curve(steps, _side_by_side(x), solved.curves, spec)
    if solved.coefficients is None:
        return values.reshape(count, inputs, values.shape[1], rows).sum(1).mT
    features = values.reshape(count, inputs * values.shape[1], rows)
    return features.mT @ _by_member(solved.coefficients, count).mT


def _gradients(
    steps: Any, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
) -> Grads:
    (count, rows, inputs), (curves, coefficients, _, slopes) = x.shape, solved
    if count == 1:
        of_x, *others = steps.apply_backward(grad[0], x[0], solved, spec, wanted)
        return [None if of_x is None else of_x[None], *others]
    wide, width = _side_by_side(x), curves.shape[2]
    of_x = of_curves = of_coefficients = None
    if wanted.x or wanted.curves:
        if coefficients is None:
            of_values = grad.mT[:, None].expand(count, inputs, width, rows)
        else:
            of_values = _by_member(coefficients, count).mT @ grad.mT
        of_values = of_values.reshape(count * inputs, width, rows)
        of_x, of_curves = each_curve_backward(steps, of_values, wide, curves, spec, wanted)
    if of_x is not None:
        of_x = of_x.reshape(rows, count, inputs).transpose(0, 1)
        of_x = of_x if slopes is None else of_x + grad @ _by_member(slopes, count)
    if wanted.control_y and coefficients is not None:
        features = each_curve(steps, wide, curves, spec).reshape(count, inputs * width, rows)
        of_coefficients = (grad.mT @ features.mT).transpose(0, 1).reshape(coefficients.shape)
    return [of_x, of_curves, of_coefficients]


def output(steps: Any, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
    """`Backend.members`."""
    wide, own = x.to(solved.curves.dtype), spec._replace(members=0)
    with without_autocast(x):
        parts = [_output(steps, wide[some], part, own) for some, part in _parts(x, solved)]
    return _joined([part.to(x.dtype) for part in parts])


def gradients(
    steps: Any, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
) -> Grads:
    """`Backend.members_backward`."""
    dtype, own = solved.curves.dtype, spec._replace(members=0)
    grad, wide = grad.to(dtype), x.to(dtype)
    with without_autocast(x):
        parts = [
            _gradients(steps, grad[some], wide[some], part, own, wanted)
            for some, part in _parts(x, solved)
        ]
    of_x, of_curves, of_coefficients = (
        [t for t in same if t is not None] for same in zip(*parts, strict=True)
    )
    return [
        _joined(of_x).to(x.dtype) if of_x else None,
        _joined(of_curves) if of_curves else None,
        _joined(of_coefficients, 1) if of_coefficients else None,
    ]
