"""Measures how far a stack's predictions move when one input's curves are set to their mean."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core import checks
from .._core.neurons import Parameters
from .._core.progress import Advance, unshown
from .._ops import calls
from ..nn.linear import GPLinear

# Each call of a layer solves and tabulates all of its curves, so many inputs share one call.
_BATCH_ROWS, _BATCH_ELEMENTS = 1 << 13, 1 << 23
_PROBES = 8  # A linearised stack's outputs are measured in this many directions.
# A layer's exact scores may take this many curve values or this many passes through the stack,
# whichever is more work. Either way the work is at most quadratic in the width.
_BUDGET_CURVE_VALUES, _BUDGET_PASSES = 1 << 30, 32

# It takes shifts (inputs, rows, outputs) of the first layer's output, and returns the mean square
# of the move that each one causes in the predictions.
Effect = Callable[[Tensor], Tensor]


def input_effects(
    layers: Sequence[GPLinear], x: Tensor, threshold: float, exact: bool, advance: Advance
) -> tuple[Tensor, Tensor]:
    """Returns the effect of each input of the first layer, and the means of that input's curves.

    An effect is the root mean square of the predictions' move. An exact one takes a pass through
    the later layers. Where the budget does not allow that for every input, the effects are
    linearised, and only those nearest `threshold` are then computed exactly.
    """
    first, *following = layers
    inputs = range(first.in_features)
    if not following:
        return _effects(layers, x, inputs, _mean_squares, advance)
    hidden, affordable = first(x), _affordable_inputs(layers, len(x))
    if exact or affordable >= len(inputs):
        return _effects(layers, x, inputs, _exact_effect(following, hidden), advance)

    effects, means = _effects(layers, x, inputs, _linear_effect(following, hidden), unshown)
    advance(len(inputs) - affordable)
    nearest = (effects - threshold).abs().argsort(stable=True)[:affordable].tolist()
    effects[nearest] = _effects(layers, x, nearest, _exact_effect(following, hidden), advance)[0]
    return effects, means


def _affordable_inputs(layers: Sequence[GPLinear], rows: int) -> int:
    """Returns how many inputs of the first layer the budget allows to be scored exactly."""
    work = [rows * layer.in_features * layer.out_features for layer in layers]
    return max(_BUDGET_CURVE_VALUES, _BUDGET_PASSES * sum(work)) // sum(work[1:])


def _effects(
    layers: Sequence[GPLinear], x: Tensor, inputs: Sequence[int], effect: Effect, advance: Advance
) -> tuple[Tensor, Tensor]:
    parameters, squares, means = layers[0].call_parameters(), [], []
    widest = max(layer.out_features for layer in layers)
    size = max(1, min(_BATCH_ROWS, _BATCH_ELEMENTS // widest) // len(x))
    for start in range(0, len(inputs), size):
        indices = inputs[start : start + size]
        terms = torch.stack([_term(layers[0], parameters, x, index) for index in indices])
        means.append(terms.mean(1))
        squares += effect(terms.sub_(means[-1][:, None])).tolist()
        advance(len(indices))
    return torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt(), torch.cat(means)


def _term(layer: GPLinear, parameters: Parameters, x: Tensor, index: int) -> Tensor:
    """Returns what one input adds to the layer's outputs."""
    column = slice(index, index + 1)
    own = [t if t is None else t[:, column] for t in parameters]
    return calls.layer(x[:, column], own, None, layer.call_options())


def _through(layers: Sequence[GPLinear], x: Tensor) -> Tensor:
    return functools.reduce(lambda hidden, layer: layer(hidden), layers, x)


def _mean_squares(moves: Tensor) -> Tensor:
    return moves.cpu().double().square().mean((1, 2))


def _exact_effect(layers: Sequence[GPLinear], x: Tensor) -> Effect:
    """Returns an Effect that runs the layers on x less each shift."""
    unshifted = _through(layers, x)

    def effect(shifts: Tensor) -> Tensor:
        if len(shifts) == 1:
            return _mean_squares(_through(layers, x - shifts) - unshifted)
        # A table depends on all rows of its call. With x among them, no shift gives no move.
        outputs = _through(layers, torch.cat([x[None], x - shifts]))
        return _mean_squares(outputs[1:] - outputs[0])

    return effect


def _linear_effect(layers: Sequence[GPLinear], x: Tensor) -> Effect:
    """Returns an Effect that multiplies each shift by the layers' slopes at x."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = _through(layers, x)
        rows, outputs = y.shape
        if outputs <= _PROBES:
            probes = torch.eye(outputs, device="cpu")[:, None].expand(-1, rows, -1)
        else:
            # Random signs keep the mean square, and each row's own signs average the error away.
            seeded = torch.Generator().manual_seed(0)
            signs = torch.randint(2, (_PROBES, rows, outputs), generator=seeded, device="cpu")
            probes = (2 * signs - 1) * outputs**-0.5
        probes = probes.to(y.dtype).to(y.device)
        found = [torch.autograd.grad(y, x, probe, retain_graph=True)[0] for probe in probes]
    slopes = torch.stack(found).to(checks.compute_dtype(x.dtype))
    return lambda shifts: _mean_squares(torch.einsum("irh,prh->irp", shifts.to(slopes), slopes))
