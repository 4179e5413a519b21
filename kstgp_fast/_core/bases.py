"""The fixed functions to which an activation may add its curves, as torch operations."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from .formulas import Elementwise

FUNCTIONS: dict[str, Elementwise] = {
    "identity": torch.clone,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
}
# What Spec.base may be, in the order of Base in csrc/args.h.
BASES = ("none", *FUNCTIONS)


def zero_at_infinity(values: Tensor, x: Tensor) -> Tensor:
    """A curve beside a base takes no part where x is infinite, so that masks keep working."""
    return torch.where(x.abs() == math.inf, 0, values)


def slope(base: str, x: Tensor) -> Tensor:
    """The function's derivative, in operations that can be differentiated again."""
    if base == "identity":
        return torch.ones_like(x)
    if base == "relu":
        return (x > 0).to(x.dtype)
    if base == "tanh":
        return 1 - torch.tanh(x).square()
    # The others are x times a gate, which is flat beyond this limit. Powers of x could overflow.
    x = x.clamp(-80, 80)
    if base == "gelu":
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 + 0.5 * torch.erf(x / math.sqrt(2)) + x * density
    if base == "silu":
        logit = logit_times_rate = x
    else:
        linear, cubic = math.sqrt(8 / math.pi) * x, math.sqrt(8 / math.pi) * 0.044715 * x * x * x
        logit, logit_times_rate = linear + cubic, linear + 3 * cubic
    gate = torch.sigmoid(logit)
    return gate * (1 + (1 - gate) * logit_times_rate)
