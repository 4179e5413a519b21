"""Compares a backend in float32 with the reference in float64, on one small seeded problem."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.curves import Spec
from .._core.kernels import CAUCHY, FITTED
from .._core.neurons import Neurons
from .._core.tolerances import TOLERANCES, relative_error
from .base import Backend
from .reference import REFERENCE

NAMES = ("x", *Neurons._fields, "bias")
GAIN = 0.5


class Check(NamedTuple):
    """One call. A layer's usual one has a bias and a fixed kernel, and any method."""

    layout: str = "summed"
    method: str = "auto"
    cauchy: bool = False
    learns_kernel: bool = False
    rows: int = 100
    autocast: str = "off"

    @property
    def wanted(self) -> list[bool]:
        """Which of NAMES have their gradient checked."""
        has_bias = self.layout != "channels" and not self.learns_kernel
        return [True] * 3 + [self.learns_kernel] * 3 + [has_bias]


# It takes the check, the tensors of NAMES and the incoming gradient. It gives the output, followed
# by a gradient or None for each tensor. An activation's x has its channels last.
Runner = Callable[[Check, list[Tensor | None], Tensor], list[Tensor | None]]


def on_backend(backend: Backend) -> Runner:
    def run(check: Check, tensors: list[Tensor | None], grad: Tensor) -> list[Tensor | None]:
        x, *parameters, bias = tensors
        assert x is not None
        kernel = CAUCHY if check.cauchy else FITTED
        spec = Spec(check.layout, "linear", check.method, GAIN, None, kernel, full_shapes=True)
        spec = spec._replace(autocast=check.autocast)
        if check.layout == "channels":
            x, grad = x[..., None], grad[..., None]
            parameters = [t if t is None else t[:, None] for t in parameters]
        y, kept = backend.forward(x, tuple(parameters), bias, spec)  # type: ignore[arg-type]
        return [y, *backend.backward(grad, x, tuple(parameters), kept, spec, check.wanted)]  # type: ignore[arg-type]

    return run


def share_of_tolerance(check: Check, device: torch.device, run: Runner) -> float:
    """The worst error over its limit. Above 1, or as NaN, the check has failed."""
    # A GPU's table has its widest tiles only for a large call. The slow reference takes the rows
    # only once.
    is_large = check.method == "table" and device.type == "cuda"
    inputs, outputs, repeats = (64, 256, 100) if is_large else (19, 19, 1)
    tensors, grad = _problem(check, inputs, outputs)
    precise = [t if t is None else t.double() for t in tensors]
    want = on_backend(REFERENCE)(check._replace(autocast="off"), precise, grad.double())

    x, *others = (t if t is None else t.to(device) for t in tensors)
    assert x is not None
    got = run(check, [x.repeat(repeats, 1), *others], grad.to(device).repeat(repeats, 1))
    is_rough = check.autocast != "off" or (device.type == "cuda" and _allows_tf32())
    least, shares = torch.finfo(torch.bfloat16).eps if is_rough else 0, []
    for name, found, right in zip(("y", *NAMES), got, want, strict=True):
        if right is not None:
            assert found is not None
            right = right.flatten().repeat(repeats) if name in ("y", "x") else repeats * right
            error = relative_error(found.flatten(), right.flatten())
            shares.append(error / max(TOLERANCES[torch.float32].of(name), least))
    return float(torch.stack(shares).max())


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _problem(check: Check, inputs: int, outputs: int) -> tuple[list[Tensor | None], Tensor]:
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return low + (high - low) * values

    batch = (inputs,) if check.layout == "channels" else (outputs, inputs)
    own = (1, inputs) if check.layout == "tied" else batch
    x, bias = uniform(-1, 1, check.rows, inputs), uniform(-1, 1, outputs)
    control_x = uniform(-0.1, 0.1, *own, 6) + torch.linspace(-1, 1, 6, dtype=x.dtype, device="cpu")
    control_y, lengthscale = uniform(-1, 1, *batch, 6), uniform(0.4, 0.8, *own)
    alpha, noise = uniform(0.5, 2, *own), uniform(0.02, 0.1, *own)
    if check.cauchy:  # The series leaves this curve to the exact formula.
        lengthscale.view(-1)[-1] = 0.05
    kernel = lengthscale, None if check.cauchy else alpha, noise
    tensors = [x, control_x, control_y, *kernel, bias if check.wanted[-1] else None]
    return tensors, uniform(-1, 1, check.rows, outputs)
