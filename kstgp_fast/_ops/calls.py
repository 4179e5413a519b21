"""The calls that the layers and the public functions make. They add autocast to the operators."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import checks, torch_private
from ..backends.base import MethodChoice
from . import dispatch, visible_product
from .features import FEATURES, FeatureOperands, FeatureOptions
from .layer import LAYER, LayerOperands, LayerOptions
from .solved_layer import SOLVED_LAYER, SolvedOperands, SolvedOptions

Options = TypeVar("Options", LayerOptions, SolvedOptions)
_AUTOCASTS: dict[object, str] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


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
    if torch.compiler.is_compiling() and visible_product.serves(x, parameters, options):
        operands = _operands(x, (*parameters, bias), autocast)
        return visible_product.layer(operands, _options(options, autocast))
    if autocast is None:
        return dispatch.call(LAYER, LayerOperands._make((x, *parameters, bias)), options, known)
    known, options = None if known is None else known.to(x.dtype), _options(options, autocast)
    y = dispatch.call(LAYER, _operands(x, (*parameters, bias), autocast), options, known)
    return y if options.dim is not None else y.to(autocast)


def solved_layer(operands: SolvedOperands, options: SolvedOptions) -> Tensor:
    """A frozen layer's output, in the dtype that `layer` would give."""
    autocast = autocast_dtype(operands.x)
    y = dispatch.call(SOLVED_LAYER, operands, _options(options, autocast))
    return y if autocast is None or options.dim is not None else y.to(autocast)


def features(x: Tensor, parameters: Sequence[Any], options: FeatureOptions) -> Tensor:
    """`gp_features`. The parameters are control_x and the kernel's settings."""
    named = dict(zip(FeatureOperands._fields, (x, *parameters), strict=True))
    given = {
        name: tensor for name, tensor in named.items() if tensor is not None or name != "alpha"
    }
    checks.matching([*given], [*given.values()])
    if x.dim() == 0 or named["control_x"].dim() == 0:
        raise ValueError("x and control_x must each have a dimension; got a scalar")
    inputs, points, dtype = x.shape[-1], named["control_x"].shape[-1], checks.compute_dtype(x.dtype)
    named["x"] = given.pop("x").to(dtype).reshape(math.prod(x.shape[:-1]), inputs)
    for name, tensor in given.items():
        shape = (1, inputs, points) if name == "control_x" else (1, inputs)
        checks.broadcasts(name, tensor, shape)
        named[name] = tensor.to(dtype).expand(shape)
    autocast = autocast_dtype(x)
    options = options._replace(autocast=_AUTOCASTS.get(autocast, "off"))
    found = dispatch.call(FEATURES, FeatureOperands(**named), options)
    return found.to(autocast or x.dtype).view(*x.shape, points)


def choose_method(
    x: Tensor, parameters: Sequence[Tensor | None], options: LayerOptions
) -> MethodChoice:
    """What `layer` does with these arguments on the current backend, and why."""
    autocast = autocast_dtype(x)
    operands = _operands(x, (*parameters, None), autocast)
    return LAYER.choose_method(operands, _options(options, autocast))
