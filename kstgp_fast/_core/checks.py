"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .curves import KERNEL_NAMES, MAX_POINTS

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


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The 16-bit types only store; arithmetic is float32 or float64."""
    return torch.float32 if dtype in HALF_DTYPES else dtype


def operands(
    names: Sequence[str], tensors: Sequence[Tensor], *, autocast: bool = False
) -> list[Tensor]:
    """Checks that the tensors go with the first, and returns the others in its compute dtype.

    They have its dtype, or float32 beside a 16-bit one. Under autocast any but float64 mix.
    """
    first = tensors[0]
    float_tensor(names[0], first)
    wanted, device = compute_dtype(first.dtype), first.device
    converted = []
    for name, tensor in zip(names[1:], tensors[1:], strict=False):
        float_tensor(name, tensor)
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {names[0]} is on {device}")
        dtype = tensor.dtype
        if dtype != wanted:
            if dtype != first.dtype and not (autocast and compute_dtype(dtype) == wanted):
                raise TypeError(f"{name} is {dtype}, but {names[0]} is {first.dtype}")
            tensor = tensor.to(wanted)
        converted.append(tensor)
    return converted


def point_limit(name: str, points: int) -> None:
    if not 1 <= points <= MAX_POINTS:
        raise ValueError(f"{name} must have 1 to {MAX_POINTS} control points; got {points}")


def broadcast_to_rank(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Checks that the tensor broadcasts to `shape`, and gives it as many dimensions."""
    own = tensor.shape
    if own == shape:
        return tensor
    missing = len(shape) - len(own)
    if missing < 0 or any(a != 1 and a != b for a, b in zip(own, shape[missing:], strict=True)):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}; got shape {tuple(own)}")
    return tensor[(None,) * missing] if missing else tensor


def kernel_values(lengthscale: Tensor, alpha: Tensor, noise: Tensor) -> None:
    """Reads the values, so it is for CPU tensors: on a GPU it would stall the stream."""
    for name, tensor in zip(KERNEL_NAMES, (lengthscale, alpha, noise), strict=True):
        values = tensor.detach()
        valid = values.isfinite() & (values >= 0 if name == "noise" else values > 0)
        if not valid.all():
            expected = "zero or more" if name == "noise" else "positive"
            raise ValueError(f"{name} must be finite and {expected}; got {values[~valid][0]:g}")
