"""Optimizer settings that suit the layers."""

from typing import Any

from torch import nn

from .._core import checks
from .base import CurveModule, check_model


def parameter_groups(
    model: nn.Module,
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
        model: any module.
        lr: the learning rate of all other parameters.
        weight_decay: the weight decay of all other parameters.
        position_lr_scale: control_x and learned kernels get `lr` times this.
        positions: whether control_x and learned kernels are trained. Without them there is only
            one group, as ``torch.optim.LBFGS`` requires.

    Returns:
        One or two groups, which hold every trained parameter of the model once.

    Example:
        >>> optimizer = torch.optim.Adam(kg.parameter_groups(kg.GPLinear(3, 2), lr=0.5))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.5, 0.05]
    """
    check_model(model)
    lr = checks.real("lr", lr, least=0)
    weight_decay = checks.real("weight_decay", weight_decay, least=0)
    slow_lr = lr * checks.real("position_lr_scale", position_lr_scale, least=0)
    slow = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, CurveModule)
        for name, parameter in module.named_parameters(recurse=False)
        if name == "control_x" or name.startswith("raw_")
    }
    groups = [
        {
            "params": [p for p in model.parameters() if (id(p) in slow) == is_slow],
            "lr": slow_lr if is_slow else lr,
            "weight_decay": 0.0 if is_slow else weight_decay,
        }
        for is_slow in ((False, True) if positions else (False,))
    ]
    return [group for group in groups if group["params"]]
