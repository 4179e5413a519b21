"""Puts layers of curves in place of chosen modules of an existing model."""

import fnmatch
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._core import checks
from ..nn.activation import GPActivation
from ..nn.base import CurveModule, check_model
from ..nn.conv import GPConv, GPConv1d, GPConv2d
from ..nn.initial import CurveInit
from ..nn.linear import GPLinear
from . import editing
from .editing import Inputs

Choice = str | type | Sequence[str | type] | Callable[[str, nn.Module], bool]

# Exact types only: a subclass may do more, or its owner may read its weight, as attention does.
_WEIGHTED: dict[type, type[GPLinear] | type[GPConv]] = {
    nn.Linear: GPLinear,
    nn.Conv1d: GPConv1d,
    nn.Conv2d: GPConv2d,
}
_ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Identity),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish),
)
_CONV_ARGUMENTS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")


def _chosen(model: nn.Module, which: Choice) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    rules = [which] if isinstance(which, str) or not isinstance(which, Sequence) else which
    found: set[nn.Module] = set()
    for rule in rules:
        if isinstance(rule, str):
            matches = {m for name, m in modules.items() if fnmatch.fnmatchcase(name, rule)}
        elif isinstance(rule, type):
            matches = {m for m in modules.values() if type(m) is rule}
        elif callable(rule) and not isinstance(rule, nn.Module):
            matches = {m for name, m in modules.items() if rule(name, m)}
        else:
            raise TypeError(f"which must hold names, types or a function; got {rule!r}")
        if not matches:
            raise ValueError(f"{rule!r} matches no module inside the model")
        found |= matches
    chosen = {name: module for name, module in modules.items() if module in found}

    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    for name, module in chosen.items():
        if type(module) not in (*_WEIGHTED, *_ELEMENTWISE):
            raise TypeError(
                f"cannot swap {name}, a {type(module).__name__}: only nn.Linear, nn.Conv1d, "
                "nn.Conv2d and torch's elementwise activations have a counterpart"
            )
        if any(owners[id(parameter)] > 1 for parameter in module.parameters()):
            raise ValueError(f"cannot swap {name}: another module shares its parameters")
    return chosen


def _accepted(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if name in inspect.signature(kind).parameters}


def _weighted(old: Any, keep_function: bool, options: dict[str, Any]) -> CurveModule:
    kind, weight = _WEIGHTED[type(old)], old.weight
    own = {"bias": old.bias is not None, "device": weight.device, "dtype": weight.dtype}
    if kind is GPLinear:
        own |= {"in_features": old.in_features, "out_features": old.out_features}
    else:
        own |= {name: getattr(old, name) for name in (*_CONV_ARGUMENTS, "groups", "padding_mode")}
    if fixed := own.keys() & options.keys():
        raise TypeError(f"{', '.join(sorted(fixed))} comes from the module that is swapped")
    new = kind(**own, **_accepted(kind, options))
    if keep_function:
        if new.mean != "linear" or new.num_points < 2 or new.gain == 0:
            raise ValueError(
                "keep_function needs mean='linear', two or more points and a gain that is not zero"
            )
        # Control points on a line give that line, inside the domain and outside.
        wide = checks.compute_dtype(weight.dtype)
        new.control_y.copy_(weight.flatten(1)[..., None].to(wide) / new.gain * new.control_x)
        if new.bias is not None:
            new.bias.copy_(old.bias)
    return new.requires_grad_(weight.requires_grad)


def _channel_count(name: str, inputs: Sequence[torch.Tensor], dim: int) -> int:
    if any(not -x.dim() <= dim < x.dim() for x in inputs):
        raise ValueError(f"the input of {name} has no dimension {dim}")
    sizes = {x.shape[dim] for x in inputs}
    return sizes.pop() if len(sizes) == 1 else 1


def swap(
    model: nn.Module,
    which: Choice = nn.Linear,
    *,
    example: Inputs | None = None,
    keep_function: bool = True,
    **options: Any,
) -> list[str]:
    """Replaces the chosen modules inside `model` with layers of curves.

    nn.Linear, nn.Conv1d and nn.Conv2d become GPLinear, GPConv1d and GPConv2d, and an elementwise
    activation becomes a GPActivation. If one module cannot be replaced, none is. Hooks on the old
    modules are not carried over.

    Args:
        model: the module to edit in place.
        which: a type, a name with ``*`` wildcards, a sequence of those, or a function of ``(name,
            module)``.
        example: an input of the model. It tells each activation its number of channels along
            ``dim``. Without it, or where that number varies, an activation gets one shared curve.
        keep_function: whether a new layer starts as the old module's function. That is exact for
            weights, and a fit over ``domain`` for an activation. Otherwise the curves are random.
        options: keywords for the new layers, such as ``kernel="cauchy"``. Each layer gets those
            that it takes.

    Returns:
        The names of the replaced modules.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        >>> kg.swap(model, nn.Linear, num_points=4)
        ['0', '2']
    """
    check_model(model)
    chosen = _chosen(model, which)
    kinds = {_WEIGHTED.get(type(module), GPActivation) for module in chosen.values()}
    if unused := options.keys() - {name for kind in kinds for name in _accepted(kind, options)}:
        raise TypeError(f"none of the new layers takes {', '.join(sorted(unused))}")

    activations = list({m: None for m in chosen.values() if type(m) in _ELEMENTWISE})
    seen: dict[nn.Module, list[torch.Tensor]] = {}
    if example is not None and activations:
        with editing.evaluating(model):
            seen = editing.watch(model, example, activations)
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    replacements: dict[nn.Module, nn.Module] = {}
    with torch.no_grad():
        for name, old in chosen.items():
            if old in replacements:
                continue
            if type(old) in _WEIGHTED:
                new = _weighted(old, keep_function, options)
            else:
                own: dict[str, Any] = {"init": old.forward if keep_function else CurveInit()}
                own |= {"device": like.device, "dtype": like.dtype}
                count = _channel_count(name, seen.get(old, []), options.get("dim", -1))
                new = GPActivation(count, **own | _accepted(GPActivation, options))
            replacements[old] = new.train(old.training)

    for name, old in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[old])
    _leave_fused_paths(model)
    return list(chosen)


def _leave_fused_paths(model: nn.Module) -> None:
    """In inference torch's encoder reads its layers' weights and skips their forward methods."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder) and any(
            isinstance(inner, CurveModule) for inner in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0
