"""Every edit of a trained model uses these to watch it run, to undo a failure and to report."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from ..nn import optim
from ..nn.base import CurveModule, check_model, check_whole
from ..nn.linear import GPLinear
from ..nn.network import KSTNetwork, Network
from ..nn.network.units import named_tensors
from ..nn.optim import Optimizers

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]


@dataclass(frozen=True)
class EditReport:
    """How far an edit moved the predictions on the data that it was given."""

    change: float  # the root mean square of the move, over the sd, in the output that moved most
    largest_change: float  # of any one prediction, in the predictions' units

    def __str__(self) -> str:
        return (
            f"predictions moved by {self.change:.3%} of their sd, "
            f"and at most by {self.largest_change:.3g}"
        )


def spread(predicted: Tensor) -> float:
    """Returns the sd about each output's own mean, or the size of constant predictions."""
    rows = torch.atleast_1d(predicted)
    scale = (rows - rows.mean(0)).square().mean()
    if scale <= 1e-12 * rows.square().mean():
        scale = rows.square().mean()
    return float(scale.sqrt()) or 1.0


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _takes_keywords(model: nn.Module, keywords: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**keywords)
    except TypeError:  # The model may take the mapping whole, as its one argument.
        return False
    return True


def _run(model: nn.Module, x: Inputs) -> Any:
    if isinstance(x, Mapping) and _takes_keywords(model, x):
        return model(**x)
    return model(*x) if isinstance(x, tuple) else model(x)


def _float_tensors(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):  # A ModelOutput is a mapping too.
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _float_tensors(part)


def float_outputs(model: nn.Module, x: Inputs) -> list[Tensor]:
    """Every floating-point tensor in the model's output, which may be nested."""
    return [*_float_tensors(_run(model, x))]


def predictions(model: nn.Module, x: Inputs) -> list[Tensor]:
    """`float_outputs` in float64 on the CPU. It raises if they hold no value."""
    output = _run(model, x)
    if not (found := [*_float_tensors(output)]):
        got = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"the model's output must be or hold a floating-point tensor; got {got}")
    if not any(y.numel() for y in found):
        raise ValueError("x must have at least one row")
    return [y.cpu().double() for y in found if y.numel()]


def watch(
    model: nn.Module, x: Inputs, layers: Sequence[nn.Module]
) -> dict[nn.Module, list[Tensor]]:
    """Runs the model on x, and returns the input of every call of each of the layers."""
    seen: dict[nn.Module, list[Tensor]] = {}

    def record(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        value = (*args, *keywords.values())[0]
        seen.setdefault(module, []).append(value.clone())  # The model may overwrite it.

    blocks = {m: m.block_size for m in model.modules() if isinstance(m, KSTNetwork)}
    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        for network in blocks:  # In blocks, a network does not call its layers.
            network.block_size = None
        _run(model, x)
        return seen
    finally:
        for hook in hooks:
            hook.remove()
        for network, size in blocks.items():
            network.block_size = size


def curve_layers(action: str, model: nn.Module) -> dict[str, CurveModule]:
    check_model(model)
    check_whole(action, model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, CurveModule)}
    if not layers:
        raise ValueError(f"cannot {action} a model that has no layer of curves")
    for name, layer in layers.items():
        if nn.utils.parametrize.is_parametrized(layer):
            raise ValueError(f"cannot {action} {name or 'a layer'} that has a parametrization")
    return layers


def stacked_layers(action: str, model: nn.Module) -> list[GPLinear]:
    """Returns the layers of a model that does nothing but apply GPLinear layers in turn."""
    curve_layers(action, model)
    modules: list[Any] = list(model) if isinstance(model, nn.Sequential) else [model]
    if isinstance(model, Network):
        modules = list(model.layers)
    layers = [module for module in modules if isinstance(module, GPLinear)]
    if len(set(layers)) != len(modules):
        raise TypeError(
            f"{action} takes a GPLinear, or a GPNetwork, KSTNetwork or nn.Sequential of distinct "
            "GPLinear layers"
        )
    return layers


@contextmanager
def undoing_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Restores the modules if the block raises.

    The block may rebind their attributes and tensors, but must not write into a tensor.
    """
    saved = [
        {name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(m).items()}
        for m in modules
    ]
    try:
        yield
    except BaseException:
        for module, attributes in zip(modules, saved, strict=True):
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            for name, value in attributes.items():
                current = vars(module).get(name)
                if isinstance(current, dict):  # In place: hook handles refer to these.
                    current.clear()
                    current.update(value)
                else:
                    vars(module)[name] = value
        raise


@contextmanager
def editing_layers(
    model: nn.Module, layers: Sequence[CurveModule], optimizers: Optimizers
) -> Iterator[None]:
    """Lets a block give the layers new tensors, and then has the optimizers train those.

    The block runs in eval mode and is undone if it raises. A tensor whose shape it leaves as it was
    ends up as the old object with the new values, so every optimizer still holds it.
    """
    optimizers = optim.checked_optimizers(optimizers, model)
    tensors = [named_tensors(layer) for layer in layers]
    with evaluating(model):
        with undoing_on_error(layers):
            yield
        for layer, before in zip(layers, tensors, strict=True):
            for name, new in named_tensors(layer).items():
                old = before.get(name, new)
                if new is not old and new.shape == old.shape:
                    setattr(layer, name, old.copy_(new))
    for layer, before in zip(layers, tensors, strict=True):
        optim.hand_over(before, dict(layer.named_parameters()), optimizers)
    optim.retire([tensor for before in tensors for tensor in before.values()], model)


def measured(before: list[Tensor], after: list[Tensor], max_change: float | None) -> EditReport:
    """Reports how far the predictions moved, and raises if that is too far."""
    if [y.shape for y in before] != [y.shape for y in after]:
        raise ValueError("the edit would change the shapes of the outputs; the model is unchanged")
    moves = [(new - old, spread(old)) for old, new in zip(before, after, strict=True)]
    change = max(float(move.square().mean().sqrt()) / sd for move, sd in moves)
    report = EditReport(change, max(float(move.abs().max()) for move, _ in moves))
    if not all(y.isfinite().all() for y in after):
        raise ValueError("the edit would make predictions non-finite; the model is unchanged")
    if max_change is not None and report.change > max_change:
        raise ValueError(
            f"the edit would move the predictions by {report.change:.3g} of their sd, which is "
            f"over max_change={max_change:g}; the model is unchanged"
        )
    return report


def checked_start(model: nn.Module, x: Inputs, max_change: float | None) -> list[Tensor]:
    """Checks the arguments of an edit, and returns the predictions before it."""
    if max_change is not None:
        checks.real("max_change", max_change, least=0)
    before = predictions(model, x)
    if not all(y.isfinite().all() for y in before):
        raise ValueError("the model's predictions for x must be finite")
    return before
