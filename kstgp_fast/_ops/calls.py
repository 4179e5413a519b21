"""The calls that the layers and the public functions make. They add autocast to the operators."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import checks, torch_private
from ..backends.base import MethodChoice
from . import dispatch
from .layer import LAYER, LayerOperands, LayerOptions
from .solved_layer import SOLVED_LAYER, SolvedOperands, SolvedOptions

Options = TypeVar("Options", LayerOptions, SolvedOptions)
_AUTOCASTS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives nn.Linear's result for x, or None if it does not apply."""
    # torch's quick question leaves MPS out.
    if not (isinstance(x, Tensor) and (torch_private.any_autocast() or x.is_mps)):
        return None
    if x.dtype == torch.float64:
        return None
    device = x.device.type
    # torch 2.11 cannot compile the general question.
    available = device in ("cpu", "cuda", "mps") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _options(options: Options, autocast: torch.dtype | None) -> Options:
    """Tells the backend how the result will be rounded. An activation's will not be."""
    if autocast is None or options.dim is not None:
        return options
    return options._replace(autocast=_AUTOCASTS.get(autocast, "off"))


def _operands(x: Tensor, others: Sequence[Any], autocast: torch.dtype | None) -> LayerOperands:
    if autocast is not None:  # Under autocast, 16-bit parameters go with any x but float64.
        others = [
            t.float() if isinstance(t, Tensor) and t.dtype in checks.HALF_DTYPES else t
            for t in others
        ]
    return LayerOperands(x, *others)


def layer(
    x: Tensor,
    parameters: Sequence[Tensor | None],
    bias: Tensor | None,
    options: LayerOptions,
    known: Tensor | None = None,
) -> Tensor:
    """A trainable layer's output. Under autocast an activation keeps x's dtype, as torch's do."""
    autocast = autocast_dtype(x)
    if known is not None and autocast is not None:
        known = known.to(x.dtype)
    options = _options(options, autocast)
    y = dispatch.call(LAYER, _operands(x, (*parameters, bias), autocast), options, known)
    return y if autocast is None or options.dim is not None else y.to(autocast)


def solved_layer(operands: SolvedOperands, options: SolvedOptions) -> Tensor:
    """A frozen layer's output, in the dtype that `layer` would give."""
    autocast = autocast_dtype(operands.x)
    y = dispatch.call(SOLVED_LAYER, operands, _options(options, autocast))
    return y if autocast is None or options.dim is not None else y.to(autocast)


def choose_method(
    x: Tensor, parameters: Sequence[Tensor | None], options: LayerOptions
) -> MethodChoice:
    """What `layer` does with these arguments on the current backend, and why."""
    autocast = autocast_dtype(x)
    operands = _operands(x, (*parameters, None), autocast)
    return LAYER.choose_method(operands, _options(options, autocast))
