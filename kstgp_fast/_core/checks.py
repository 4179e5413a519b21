"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import torch_private
from .curves import MAX_POINTS, field_count, point_count
from .kernels import SETTINGS
from .neurons import Neurons
from .unstored import Unstored

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def option(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def integer(name: str, value: object, least: int | None = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = int(value)
    if (least is not None and number < least) or (most is not None and number > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}; got {number}")
    return number


def real(name: str, value: object, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not (math.isfinite(value) and float(value) >= least):
        bound = "" if least == -math.inf else f" and at least {least:g}"
        raise ValueError(f"{name} must be finite{bound}; got {value}")
    return float(value)


def float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16; got {dtype!r}")


def usable_device(device: torch.device | str | int | None) -> torch.device:
    """Where a new tensor would go."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} cannot be used here: {cause}") from None


def float_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    float_dtype(name, value.dtype)
    if value.layout != torch.strided or value.is_nested:
        found = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor; got {found}")


def finite_float64(name: str, values: Any) -> Tensor:
    """Copies a tensor or an array of data to the CPU."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype == object and all(isinstance(cell, numbers.Real) for cell in array.flat):
            array = array.astype(np.float64)  # A DataFrame gives objects for mixed dtypes.
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} must be a tensor or an array of numbers; got {array.dtype}")
        values = torch.from_numpy(array.astype(np.float64))
    if values.is_complex():
        raise TypeError(f"{name} must be real; got {values.dtype}")
    found: Tensor = values.detach().cpu().double().clone()
    if not found.isfinite().all():
        place = (~found.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"{name} must be finite; {name}{place} is {found[tuple(place)].item()}")
    return found


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The 16-bit types only store; arithmetic is float32 or float64."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


def alpha_tensor(alpha: object) -> Tensor | None:
    """A function's alpha as operators take it. The number 1 is the Cauchy kernel, and so None."""
    if isinstance(alpha, Tensor):  # A subclass would keep the call from the quickest route.
        return alpha.clone() if isinstance(alpha, Unstored) else alpha
    is_number = isinstance(alpha, numbers.Real) and not isinstance(alpha, bool)
    if is_number and alpha == 1:
        return None
    found = f"{type(alpha).__name__} {alpha}" if is_number else type(alpha).__name__
    raise TypeError(
        f"alpha must be a tensor; got {found}. The only number that it takes is 1, which selects "
        "the Cauchy kernel."
    )


def matching(names: Sequence[str], tensors: Sequence[Any]) -> None:
    """All tensors must be on the first one's device, and have its dtype or its compute dtype."""
    first = tensors[0]
    for name, tensor in zip(names, tensors, strict=False):
        float_tensor(name, tensor)
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {names[0]} is on {first.device}")
        if tensor.dtype not in (first.dtype, compute_dtype(first.dtype)):
            raise TypeError(f"{name} is {tensor.dtype}, but {names[0]} is {first.dtype}")


def exact_tensor(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    float_tensor(name, tensor)
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (tuple(shape), dtype, device):
        raise ValueError(
            f"{name} must be {dtype} of shape {tuple(shape)} on {device}; "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def point_limit(name: str, points: int) -> None:
    if not 1 <= points <= MAX_POINTS:
        raise ValueError(f"{name} must have 1 to {MAX_POINTS} control points; got {points}")


def solved_curves(curves: Tensor) -> tuple[int, int, int]:
    """Returns their inputs, outputs and points."""
    float_tensor("curves", curves)
    if curves.dtype in HALF_DTYPES:
        raise TypeError(f"curves must be float32 or float64; got {curves.dtype}")
    if curves.dim() != 3 or curves.shape[1] != field_count(point_count(curves)):
        raise ValueError(f"curves must be (inputs, 4 + 2 n, outputs); got {tuple(curves.shape)}")
    point_limit("curves", point_count(curves))
    return curves.shape[0], curves.shape[2], point_count(curves)


def broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    own = tensor.shape
    missing = len(shape) - len(own)
    if missing < 0 or any(a != 1 and a != b for a, b in zip(own, shape[missing:], strict=True)):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}; got shape {tuple(own)}")


def neuron_shapes(neurons: Neurons, dimensions: Sequence[str]) -> None:
    """control_y must have these dimensions, and the other parameters must broadcast to it."""
    shape = neurons.control_y.shape
    if len(shape) != len(dimensions):
        raise ValueError(f"control_y must have shape ({', '.join(dimensions)}); got {tuple(shape)}")
    point_limit("control_y", shape[-1])
    broadcasts("control_x", neurons.control_x, shape)
    for name, tensor in zip(SETTINGS, neurons[2:], strict=True):
        broadcasts(name, tensor, shape[:-1])


def kernel_values(lengthscale: Tensor, alpha: Tensor, noise: Tensor) -> None:
    """Reads the values, so it is for CPU tensors: on a GPU it would stall the stream."""
    for name, tensor in zip(SETTINGS, (lengthscale, alpha, noise), strict=True):
        values = tensor.detach()
        # The kernels flush denormal numbers, so to them those are zero.
        least = 0 if name == "noise" else torch.finfo(torch.result_type(values, 1.0)).tiny
        valid = values.isfinite() & (values >= least)
        if not valid.all():
            expected = "zero or more" if name == "noise" else f"positive, from {least:.2g}"
            raise ValueError(f"{name} must be finite and {expected}; got {values[~valid][0]:g}")


def readable_kernel_values(*kernel: Tensor) -> None:
    """Checks lengthscale, alpha and noise wherever reading them costs nothing."""
    if kernel[0].device.type == "cpu" and torch_private.is_untraced(*kernel):
        kernel_values(*map(torch.func.debug_unwrap, kernel))
