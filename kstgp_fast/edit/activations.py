"""Finds out what a model's activation computes, and builds the curves that take its place."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.bases import FUNCTIONS
from .._core.formulas import Elementwise
from ..functional import gp_activation
from ..nn.activation import GPActivation, WithCurves
from ..nn.form import Default, value_of
from ..nn.initial import CurveInit

_POOR_FIT = 0.1  # A gap of this share of the function's sd over the domain gets a warning.
_TAIL_REACH = 3  # The tails are looked at out to so many times the domain's half width.


def _on_cpu(module: nn.Module, dtype: torch.dtype) -> Elementwise:
    """The module's function, with no hooks and no effect on the module or on the argument."""
    own = copy.deepcopy(module).to("cpu", dtype)
    return lambda x: own.forward(x.clone())


def _probes(dtype: torch.dtype) -> Tensor:
    """An even number of values, dense near zero and reaching far beyond any clipping."""
    sizes = torch.logspace(-3, 9, 600, dtype=dtype, device="cpu")
    return torch.cat([-sizes, sizes])


def is_elementwise(module: nn.Module) -> bool:
    """Whether it applies one fixed function to each element, in training and in inference."""
    if any(tensor.numel() > 1 for tensor in (*module.parameters(), *module.buffers())):
        return False
    x = _probes(torch.float32)
    found = []
    with torch.no_grad(), torch.random.fork_rng([]):
        try:
            for mode, shape in ((False, (2, -1)), (True, (2, 3, 4, -1))):
                function = _on_cpu(copy.deepcopy(module).train(mode), x.dtype)
                whole = function(x.view(shape))
                if whole.shape != x.view(shape).shape:
                    return False
                # Among other neighbours and at another place, a value must give the same result.
                found += [whole.flatten()[::7], function(x[::7].flip(0)).flip(0)]
            return all(torch.allclose(y, found[0], 1e-4, 1e-6, equal_nan=True) for y in found)
        except Exception:  # Whatever cannot take such tensors is no elementwise function.
            return False


def base_of(module: nn.Module) -> str | None:
    """The base that computes the module's function, or None if there is none."""
    if [*module.parameters()]:  # It may have a base's shape now, but training would change that.
        return None
    x = _probes(torch.float64)
    y = _on_cpu(module, x.dtype)(x).to(x.dtype)
    matches = (name for name, f in FUNCTIONS.items() if torch.allclose(y, f(x), 1e-6, 1e-6))
    return next(matches, None)


def _channel_count(name: str, inputs: Sequence[Tensor], dim: int) -> int:
    if any(not -x.dim() <= dim < x.dim() for x in inputs):
        raise ValueError(f"the input of {name} has no dimension {dim}")
    sizes = {x.shape[dim] for x in inputs}
    return sizes.pop() if len(sizes) == 1 else 1


def placement(parameter: Tensor, inputs: Sequence[Tensor]) -> dict[str, Any]:
    """The device and dtype of one of the model's parameters, unless the inputs need others."""
    x = inputs[0] if inputs and inputs[0].is_floating_point() else parameter
    fits = parameter.dtype in (x.dtype, checks.compute_dtype(x.dtype))
    return {"device": x.device, "dtype": parameter.dtype if fits else x.dtype}


def _works_in_place(module: nn.Module) -> bool:
    x = _probes(torch.float32)
    copy.deepcopy(module).to("cpu", x.dtype).forward(x)
    return not torch.equal(x, _probes(torch.float32))


def replacement(
    name: str,
    old: nn.Module,
    inputs: Sequence[Tensor],
    keep_function: bool,
    base: str | Default[Any] | None,
    options: dict[str, Any],
) -> nn.Module:
    """The module that takes an activation's place. `inputs` are those that it was seen to get."""
    count, wanted = _channel_count(name, inputs, options.get("dim", -1)), value_of(base)
    options, is_named = {"inplace": _works_in_place(old), **options}, not isinstance(base, Default)

    def curves(
        own: str | None, init: Elementwise | CurveInit | None, **changes: Any
    ) -> GPActivation:
        arguments: dict[str, Any] = {"init": init, **options, **changes}
        layer = GPActivation(count, base=own if is_named else Default(own), **arguments)
        if not is_named:  # States without a record come from a swap whose default was no base.
            layer._form_without_record = {"base": None}
        return layer

    if wanted is None:
        return curves(None, _on_cpu(old, torch.float32) if keep_function else CurveInit())
    checks.option("base", wanted, ("auto", *FUNCTIONS))
    own = base_of(old)
    if wanted == "auto" and own is None:
        added = curves(None, torch.zeros_like, inplace=False)
        return WithCurves(old, added, options["inplace"], is_named)
    if keep_function and wanted not in ("auto", own):
        raise ValueError(
            f"base={wanted!r} would change the function of {name}, a {type(old).__name__}. Use "
            f"base={own or 'auto'!r} to keep it, or keep_function=False to change it."
        )
    return curves(own if wanted == "auto" else wanted, None)


def _poor_fit(old: nn.Module, new: GPActivation, inputs: Sequence[Tensor]) -> str | None:
    """Says where the new curves are far from the old function, if they are anywhere."""
    function = _on_cpu(old, torch.float32)
    curve = [tensor[:1].cpu().float() for tensor in new.curve_parameters()]
    (low, high), middle = new.domain, sum(new.domain) / 2
    allowed = _POOR_FIT * function(torch.linspace(low, high, 513, device="cpu")).std()
    reach = _TAIL_REACH * (high - middle)
    ranges = {"in the tails": (middle - reach, middle + reach)}
    if values := [x[x.isfinite()] for x in inputs if x.isfinite().any()]:
        seen = min(x.min().item() for x in values), max(x.max().item() for x in values)
        ranges = {"on the example": seen} | ranges
    for where, ends in ranges.items():
        x = torch.linspace(*ends, 513, dtype=torch.float32, device="cpu")
        got, want = gp_activation(x[:, None], *curve, mean=new.mean)[:, 0], function(x)
        gaps = (got - want).abs().nan_to_num(0)
        if gaps[worst := gaps.argmax()] > allowed:
            return f"{where}: at {x[worst]:.3g} it gives {got[worst]:.3g} for {want[worst]:.3g}"
    return None


def warn_of_poor_fit(
    swapped: dict[str, tuple[nn.Module, Any]], seen: dict[nn.Module, list[Tensor]]
) -> None:
    """Warns once for a swap whose curves were fitted to the old modules."""
    for name, (old, new) in swapped.items():
        if not new.control_y.is_meta and (fault := _poor_fit(old, new, seen.get(old, []))):
            warnings.warn(
                f"the curve that replaces {name}, a {type(old).__name__}, is a poor fit {fault}. "
                "That can ruin a trained model. Leave base=None out to keep the function exactly.",
                UserWarning,
                stacklevel=3,
            )
            return


def warn_of_second_pass(swapped: dict[str, tuple[nn.Module, Any]]) -> None:
    kinds = {type(old).__name__ for old, new in swapped.values() if isinstance(new, WithCurves)}
    if kinds:
        warnings.warn(
            f"no fused base computes {' or '.join(sorted(kinds))}, so each such module stays and "
            "its curves are added in a second pass, which takes more time and memory",
            RuntimeWarning,
            stacklevel=3,
        )
