"""Puts layers of curves in place of chosen modules of an existing model."""

import fnmatch
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._core import checks
from ..nn.activation import GPActivation, WithCurves
from ..nn.base import CurveModule, check_model
from ..nn.conv import GPConv, GPConv1d, GPConv2d, GPConv3d
from ..nn.form import Default, value_of
from ..nn.linear import GPLinear
from . import activations, editing, side_effects
from .editing import Inputs

Choice = str | type | Sequence[str | type] | Callable[[str, nn.Module], bool]

# Exact types only: a subclass may do more, or its owner may read its weight, as attention does.
_WEIGHTED: dict[type, type[GPLinear] | type[GPConv]] = {
    nn.Linear: GPLinear,
    nn.Conv1d: GPConv1d,
    nn.Conv2d: GPConv2d,
    nn.Conv3d: GPConv3d,
}
_CONV_ARGUMENTS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")


def _is_transposed_linear(module: nn.Module) -> bool:
    """Whether it is the Conv1D of transformers' GPT-2, whose weight is (inputs, outputs)."""
    return type_before_parametrizations(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _counterpart(module: nn.Module) -> type[CurveModule]:
    if _is_transposed_linear(module):
        return GPLinear
    return _WEIGHTED.get(type_before_parametrizations(module), GPActivation)


def _chosen(model: nn.Module, which: Choice) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    rules = [which] if isinstance(which, str) or not isinstance(which, Sequence) else which
    found: set[nn.Module] = set()
    for rule in rules:
        if isinstance(rule, str):
            matches = {m for name, m in modules.items() if fnmatch.fnmatchcase(name, rule)}
        elif isinstance(rule, type):
            matches = {m for m in modules.values() if type_before_parametrizations(m) is rule}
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
        if isinstance(module, CurveModule | WithCurves):
            raise TypeError(f"cannot swap {name}, a {type(module).__name__}: it has curves already")
        if _counterpart(module) is GPActivation and not activations.is_elementwise(module):
            raise TypeError(
                f"cannot swap {name}, a {type(module).__name__}: only nn.Linear, nn.Conv1d to 3d, "
                "transformers' Conv1D and modules that apply one fixed function to each element "
                "have a counterpart"
            )
        if "forward" in vars(module):
            raise TypeError(
                f"cannot swap {name}: its forward method was replaced, as by accelerate's "
                "dispatch, and that would be lost. Swap first."
            )
        if inner := [other for other in chosen if other.startswith(f"{name}.")]:
            raise ValueError(f"cannot swap both {name} and {inner[0]}, which is a part of it")
        if any(owners[id(parameter)] > 1 for parameter in module.parameters()):
            raise ValueError(f"cannot swap {name}: another module shares its parameters")
    return chosen


def _accepted(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if name in inspect.signature(kind).parameters}


def _weighted(name: str, old: nn.Module, keep_function: bool, options: dict[str, Any]) -> nn.Module:
    kind: Any = _counterpart(old)
    weight, bias = side_effects.weight_and_bias(name, old)
    is_trained, weight = weight.requires_grad, weight.T if _is_transposed_linear(old) else weight
    own = {"bias": bias is not None, "device": weight.device, "dtype": weight.dtype}
    if kind is GPLinear:
        own |= {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    else:
        own |= {key: getattr(old, key) for key in (*_CONV_ARGUMENTS, "groups", "padding_mode")}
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
        if bias is not None:
            new.bias.copy_(bias)
    new.requires_grad_(is_trained)
    if bias is not None:
        new.bias.requires_grad_(bias.requires_grad)
    return cast(nn.Module, new)


def swap(
    model: nn.Module,
    which: Choice = nn.Linear,
    *,
    example: Inputs | None = None,
    keep_function: bool = True,
    base: str | Default[Any] | None = Default("auto"),
    **options: Any,
) -> list[str]:
    """Replaces the chosen modules inside `model` with layers of curves.

    nn.Linear and transformers' Conv1D become GPLinear, torch's convolutions become ours, and any
    elementwise module becomes a GPActivation. If one module cannot be replaced, none is. The new
    layers take over the old ones' hooks, and the weight that a norm or a pruning mask gives them.

    Args:
        model: the module to edit in place.
        which: a type, a name with ``*`` wildcards, a sequence of those, or a function of ``(name,
            module)``.
        example: the model's input, a tuple of its arguments or a dict of its keywords. It tells
            each activation its number of channels along ``dim``. Without it, or where that number
            varies, an activation gets one shared curve. The swapped model is tried on it, and
            the swap is refused if that fails, or if outputs that should stay have moved.
        keep_function: whether a new layer starts as the old module's function. Otherwise its
            curves are random, or it starts as a `base` that you name.
        base: ``"auto"`` keeps each activation's function and adds curves that start at zero. A
            name of GPActivation's must be that function. With None the curves are only fitted to
            it over ``domain``, and a warning tells where that fit is poor. With an ``init`` or
            without `keep_function`, the default is no base.
        options: keywords for the new layers, such as ``num_points=8``. Each layer gets those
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
    if isinstance(base, Default) and ("init" in options or not keep_function):
        base = Default(None)
    kinds = {_counterpart(module) for module in chosen.values()}
    given = options if base is None or isinstance(base, Default) else options | {"base": base}
    if unused := given.keys() - {name for kind in kinds for name in _accepted(kind, given)}:
        raise TypeError(f"none of the new layers takes {', '.join(sorted(unused))}")

    elementwise = {name: m for name, m in chosen.items() if _counterpart(m) is GPActivation}
    seen: dict[nn.Module, list[torch.Tensor]] = {}
    if example is not None and elementwise:
        with editing.evaluating(model):
            seen = editing.watch(model, example, list(dict.fromkeys(elementwise.values())))
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    replacements: dict[nn.Module, nn.Module] = {}
    with torch.inference_mode(False), torch.no_grad():
        for name, old in chosen.items():
            if old in replacements:
                continue
            if name in elementwise:
                inputs, called = seen.get(old, []), side_effects.called_module(model, name)
                own = activations.placement(like, inputs) | _accepted(GPActivation, options)
                new = activations.replacement(name, called, inputs, keep_function, base, own)
                if called is not old and base == "auto" and isinstance(new, GPActivation):
                    # States without a record come from a swap that took the hidden module's base.
                    new._named -= {"base"}
                    new._form_without_record = {"base": activations.base_of(old)}
            else:
                new = _weighted(name, old, keep_function, options)
            if old not in new.children():
                side_effects.carry_hooks(old, new)
            replacements[old] = new.train(old.training)
        # Where warnings are errors, these too must come before the model changes.
        pairs = {name: (old, replacements[old]) for name, old in elementwise.items()}
        activations.warn_of_second_pass(pairs)
        keeps_activations = keep_function and "init" not in options
        if keeps_activations and base is None:
            activations.warn_of_poor_fit(pairs, seen)

    is_exact = keeps_activations and value_of(base) is not None if elementwise else keep_function
    trial = None if example is None else side_effects.Trial(model, example, is_exact)
    with editing.undoing_on_error(list(model.modules())):
        exchange(model, {name: replacements[old] for name, old in chosen.items()})
        leave_fused_paths(model)
        if trial is not None:
            trial.require_no_change()
    return list(chosen)


def exchange(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Puts the modules into the model under their names, and returns those that they replace."""
    present = dict(model.named_modules(remove_duplicate=False))
    replaced = {name: present[name] for name in modules}
    for name, module in modules.items():
        owner, _, attribute = name.rpartition(".")
        setattr(parent := model.get_submodule(owner), attribute, module)
        if isinstance(parent, nn.TransformerDecoderLayer) and attribute == "activation":
            vars(parent)[attribute] = module  # Without this, torch gives each copy a ReLU instead.
    return replaced


def leave_fused_paths(model: nn.Module) -> None:
    """In inference torch's encoder reads its layers' weights and skips their forward methods."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder) and any(
            isinstance(inner, CurveModule) for inner in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0
