"""Reads and moves a module's hooks, for which torch has no public calls."""

from collections import OrderedDict
from typing import Any

import torch


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def set_pre_hooks(module: torch.nn.Module, hooks: dict[int, Any]) -> None:
    module._forward_pre_hooks = OrderedDict(hooks)


def share_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The hooks around a call become the target's too, and their handles still remove them."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_", "_is_full_backward_hook")
    if has_hooks(source):
        vars(target).update({name: v for name, v in vars(source).items() if name.startswith(kinds)})
