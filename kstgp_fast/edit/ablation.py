"""How far a stack's predictions move when one input's curves give way to their mean."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core import checks
from .._ops import calls
from ..nn.linear import GPLinear
from .progress import Advance

# Each call of a layer solves and tabulates all of its curves, so many inputs share one call.
_BATCH_ROWS, _BATCH_ELEMENTS = 1 << 13, 1 << 23
_PROBES = 8  # Directions in which a linearised stack's outputs are measured.

# From shifts (inputs, rows, outputs) of the first layer's output: each one's mean squared effect.
Effect = Callable[[Tensor], Tensor]


def input_effects(
    layers: Sequence[GPLinear], x: Tensor, linearize: bool, advance: Advance
) -> tuple[Tensor, Tensor]:
    """For each input of the first layer: the move's root mean square, and its curves' means."""
    first, *following = layers
    effect: Effect = _mean_squares
    if following:
        effect = (_linear_effect if linearize else _exact_effect)(following, first(x))
    parameters, squares, means = first.curve_parameters(), [], []
    widest = max(layer.out_features for layer in layers)
    size = max(1, min(_BATCH_ROWS, _BATCH_ELEMENTS // widest) // len(x))
    for start in range(0, x.shape[1], size):
        indices = range(start, min(start + size, x.shape[1]))
        terms = torch.stack([_term(first, parameters, x, index) for index in indices])
        means.append(terms.mean(1))
        squares += effect(terms.sub_(means[-1][:, None])).tolist()
        advance(len(indices))
    return torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt(), torch.cat(means)


def _term(layer: GPLinear, parameters: Sequence[Tensor], x: Tensor, index: int) -> Tensor:
    """What one input adds to the layer's outputs."""
    own, column = tuple(t[:, index : index + 1] for t in parameters), x[:, index : index + 1]
    return calls.layer(column, own, None, layer.call_options())


def _through(layers: Sequence[GPLinear], x: Tensor) -> Tensor:
    return functools.reduce(lambda hidden, layer: layer(hidden), layers, x)


def _mean_squares(moves: Tensor) -> Tensor:
    return moves.cpu().double().square().mean((1, 2))


def _exact_effect(layers: Sequence[GPLinear], x: Tensor) -> Effect:
    """Runs the layers on x less each shift."""
    unshifted = _through(layers, x)

    def effect(shifts: Tensor) -> Tensor:
        if len(shifts) == 1:
            return _mean_squares(_through(layers, x - shifts) - unshifted)
        # A table depends on all rows of its call. With x among them, no shift gives no move.
        outputs = _through(layers, torch.cat([x[None], x - shifts]))
        return _mean_squares(outputs[1:] - outputs[0])

    return effect


def _linear_effect(layers: Sequence[GPLinear], x: Tensor) -> Effect:
    """Multiplies each shift by the layers' slopes at x, which a few backward passes give."""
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
