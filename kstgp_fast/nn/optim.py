"""Gives optimizers settings that suit the layers, and the parameters that edits make."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from .._core import checks
from .._core.kernels import SETTINGS
from .base import CurveModule, check_model

Optimizers = Optimizer | Iterable[Optimizer]
_POSITIONS = ("control_x", *(f"raw_{name}" for name in SETTINGS))


def _positions(layer: CurveModule) -> dict[str, nn.Parameter]:
    parameters = layer.named_parameters(recurse=False)
    return {name: p for name, p in parameters if name in _POSITIONS}


def _hold_positions(layer: CurveModule, hold: bool) -> None:
    """Gradients that no optimizer clears would pile up. What the user froze stays frozen."""
    positions = _positions(layer)
    held = {name for name, p in positions.items() if p.requires_grad or name in layer._held}
    for name in held:
        positions[name].requires_grad_(not hold)
        if hold:
            positions[name].grad = None
    layer._held = frozenset(held if hold else ())


def parameter_groups(
    model: nn.Module | Mapping[str, Tensor],
    lr: float,
    *,
    weight_decay: float = 0.0,
    position_lr_scale: float = 0.1,
    positions: bool = True,
) -> list[dict[str, Any]]:
    """Sorts a model's parameters into groups for any torch optimizer.

    control_x and learned kernels move more slowly than the rest. They also get no weight decay,
    which would pull a curve's points together.

    Args:
        model: any module, or its parameters by name, as ``torch.func.stack_module_state`` gives.
        lr: the learning rate of all other parameters.
        weight_decay: the weight decay of all other parameters.
        position_lr_scale: control_x and learned kernels get `lr` times this.
        positions: whether control_x and learned kernels are trained. Without them there is only
            one group, as ``torch.optim.LBFGS`` requires, and they stop requiring gradients until
            a later call asks for them again.

    Returns:
        One or two groups, which hold every trained parameter of the model once.

    Example:
        >>> optimizer = torch.optim.Adam(kg.parameter_groups(kg.GPLinear(3, 2), lr=0.5))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.5, 0.05]
    """
    lr = checks.real("lr", lr, least=0)
    weight_decay = checks.real("weight_decay", weight_decay, least=0)
    slow_lr = lr * checks.real("position_lr_scale", position_lr_scale, least=0)
    parameters: list[Tensor]
    if isinstance(model, Mapping):
        slow = {id(p) for name, p in model.items() if name.rpartition(".")[2] in _POSITIONS}
        parameters = [*{id(p): p for p in model.values()}.values()]
    else:
        check_model(model)
        layers = [module for module in model.modules() if isinstance(module, CurveModule)]
        slow = {id(parameter) for layer in layers for parameter in _positions(layer).values()}
        parameters = [*model.parameters()]
        for layer in layers:
            _hold_positions(layer, not positions)
    groups = [
        {
            "params": [p for p in parameters if (id(p) in slow) == is_slow],
            "lr": slow_lr if is_slow else lr,
            "weight_decay": 0.0 if is_slow else weight_decay,
        }
        for is_slow in ((False, True) if positions else (False,))
    ]
    return [group for group in groups if group["params"]]


def checked_optimizers(optimizers: Optimizers, model: nn.Module) -> list[Optimizer]:
    listed = [*optimizers] if isinstance(optimizers, Iterable) else [optimizers]
    own = {id(parameter) for parameter in model.parameters()}
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer; got {type(optimizer).__name__}")
        if own.isdisjoint(id(p) for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("optimizer holds none of this model's parameters")
    return listed


def hand_over(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], optimizers: Sequence[Optimizer]
) -> None:
    """Gives the optimizers a layer's new parameters, with no state, in place of its old ones."""
    successors = {id(old): after.get(name) for name, old in before.items()}
    added = [parameter for name, parameter in after.items() if name not in before]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            held = [*group["params"]]
            new = [successors.get(id(parameter), parameter) for parameter in held]
            new += added * any(parameter is before["control_y"] for parameter in held)
            group["params"][:] = [parameter for parameter in new if parameter is not None]
            for old in held:
                if successors.get(id(old), old) is not old:
                    optimizer.state.pop(old, None)
                    if isinstance(optimizer, LBFGS):  # Its history spans all parameters.
                        optimizer.state.clear()
                        optimizer._numel_cache = None


class _Retired(nn.Parameter):
    """An optimizer that still held it would step without error, and train nothing."""

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        raise RuntimeError(
            "this parameter is no longer its layer's, since refine, move_points, prune, fit or "
            "grow replaced it. Pass the optimizer to that call, or make a new one."
        )


def retire(tensors: Iterable[Tensor], model: nn.Module) -> None:
    """Marks those of the parameters that the model no longer has."""
    present = {id(parameter) for parameter in model.parameters()}
    for tensor in tensors:
        if type(tensor) is nn.Parameter and id(tensor) not in present:
            tensor.__class__ = _Retired
