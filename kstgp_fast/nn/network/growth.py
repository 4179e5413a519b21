"""Adds units to a network in training, keeping its function and its optimizers' state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ..base import held_like
from ..initial import point_spacing
from ..linear import GPLinear
from .footprint import require_room
from .units import INNER, OUTER, named_tensors, resized_arguments, unit_dim

# Optimizer state that scales a step. The step count is shared with the old units, so it corrects
# no bias: from zero, Adam's first steps would be up to six times the learning rate.
_SCALES = (
    *("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "sum", "step_size"),
    *("row_var", "col_var", "variance"),
)


@torch.no_grad()
def add_units(
    inner: GPLinear, outer: GPLinear, count: int, optimizers: Sequence[Optimizer]
) -> None:
    """Adds `count` units. Nothing changes until all is built, so a failure loses nothing."""
    parameters = [*inner.parameters(), *outer.parameters()]
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS):
            raise TypeError("LBFGS's history cannot grow: call grow without it and make a new one")
    companions = [p.grad for p in parameters] + [
        value for o in optimizers for p in parameters for value in o.state.get(p, {}).values()
    ]
    units = inner.out_features + count
    extra = sum(t.nbytes for t in companions if isinstance(t, Tensor)) * units // inner.out_features
    require_room(inner, outer, units, inner.control_y.device, extra=extra)

    tensors, states = [], []
    for side, layer in ((INNER, inner), (OUTER, outer)):
        additions = named_tensors(_new_units(layer, side, count))
        for name, old in named_tensors(layer).items():
            if (dim := unit_dim(layer, side, name)) is None:
                continue
            new = _joined(old, additions[name].to(old.dtype), dim)
            tensors.append((layer, name, new))
            for optimizer in optimizers:
                state = optimizer.state.get(old, {})
                grown = {key: _grown_state(key, state[key], old, new, dim) for key in state}
                states.append((optimizer, old, new, grown))

    for layer, name, new in tensors:
        setattr(layer, name, new)
    inner.out_features = outer.in_features = units
    for optimizer, old, new, grown in states:
        for group in optimizer.param_groups:
            group["params"][:] = [new if p is old else p for p in group["params"]]
        if optimizer.state.pop(old, None):
            optimizer.state[new] = grown


def _new_units(layer: GPLinear, side: int, count: int) -> GPLinear:
    arguments = resized_arguments(layer, side, count)
    new = GPLinear(**arguments, device=layer.control_y.device, dtype=layer.control_y.dtype)
    if side == OUTER:
        # A zero curve adds nothing, yet has a gradient; once it moves, so do its inner curves.
        new.control_y.zero_()
    elif not layer.tied:
        _follow_moved_points(new, layer)
    return new


def _follow_moved_points(new: GPLinear, old: GPLinear) -> None:
    """Where an input's points were moved onto its data, the new curves go there too."""
    stretch = old.spacing / point_spacing(old.domain, old.num_points)
    middle = sum(old.domain) / 2
    centres = torch.where(old.spacing == new.spacing, middle, old.control_x.mean((0, 2)))
    kernel = (new.lengthscale * stretch, *new.curve_parameters()[3:])
    new.control_x.sub_(middle).mul_(stretch[:, None]).add_(centres[:, None])
    new.spacing.copy_(old.spacing)
    new.set_kernel(*kernel)


def _joined(old: Tensor, addition: Tensor, dim: int) -> Tensor:
    # A parameter is a new object, since a graph that is still alive remembers the old one's shape.
    joined = held_like(old, torch.cat([old, addition], dim))
    if isinstance(old, nn.Parameter) and old.grad is not None:
        joined.grad = torch.cat([old.grad, torch.zeros_like(addition)], dim)
    return joined


def _grown_state(key: str, value: Any, old: Tensor, new: Tensor, dim: int) -> Any:
    # Adafactor's factors are means over the last dimension and the one before it.
    averaged = {"row_var": old.dim() - 1, "col_var": old.dim() - 2}.get(key)
    if not isinstance(value, Tensor) or value.dim() == 0 or dim == averaged:
        return value
    units = old.shape[dim]
    if value.dim() != old.dim() or value.shape[dim] != units:
        raise ValueError(
            f"the optimizer's state {key!r} of shape {tuple(value.shape)} cannot grow with a "
            f"parameter of shape {tuple(old.shape)}: call grow without it and make a new one"
        )
    if key == "ax":  # ASGD's running average of the parameter.
        return torch.cat([value, new.narrow(dim, units, new.shape[dim] - units)], dim)
    fill = value.mean(dim, keepdim=True)
    shape = list(value.shape)
    shape[dim] = new.shape[dim] - units
    return torch.cat(
        [value, (fill if key in _SCALES else torch.zeros_like(fill)).expand(shape)], dim
    )
