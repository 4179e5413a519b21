"""Finds the backends, and picks one for each call."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType

import torch

from .._core import checks
from . import cpu
from .base import Backend
from .forced import forced_backend, using
from .reference import REFERENCE

__all__ = [
    "NAMES",
    "available_backends",
    "backend_for",
    "home_device",
    "use_backend",
    "using",
    "why_missing",
]

# The best comes first. Each is a module here with why_missing(device) and load(), which is
# imported on first use.
_DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda", "cuda": "cuda"}
NAMES = (*_DEVICE_TYPES, "reference")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __name__)


def _load(name: str) -> Backend:
    backend: Backend = REFERENCE if name == "reference" else _module(name).load()
    return backend


@functools.cache
def why_missing(name: str, device: torch.device) -> str | None:
    """Why a backend cannot serve a device, or None if it can."""
    return None if name == "reference" else _module(name).why_missing(device)


def home_device(name: str) -> torch.device:
    """The device that a backend is meant for, or the CPU where it runs only there."""
    meant, host = torch.device(_DEVICE_TYPES.get(name, "cpu")), torch.device("cpu")
    return host if why_missing(name, meant) and not why_missing(name, host) else meant


def available_backends(device: torch.device | str = "cpu") -> list[str]:
    """Lists the backends that can serve a device.

    Args:
        device: where the tensors are.

    Returns:
        The backends' names, best first.

    Example:
        >>> kg.available_backends("cpu")[-1]
        'reference'
    """
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be such as 'cpu' or 'cuda:0'; got {device!r}") from None
    return [name for name in NAMES if why_missing(name, device) is None]


@functools.cache
def _best(device: torch.device) -> Backend:
    # Only those meant for the device count. Triton's interpreter serves a CPU, but not by default.
    meant = [name for name, device_type in _DEVICE_TYPES.items() if device_type == device.type]
    name = next((name for name in meant if why_missing(name, device) is None), "reference")
    if name == "reference" and device.type != "meta":  # Nothing is computed there.
        causes = "; ".join(f"{other}: {why_missing(other, device)}" for other in meant)
        warnings.warn(
            f"kstgp_fast has no fast kernels for {device} ({causes or 'none exist for it'}), so it "
            "uses the reference backend, which is far slower. `kstgp-fast info` has the details.",
            RuntimeWarning,
            stacklevel=2,
        )
    return _load(name)


def backend_for(device: torch.device, operands: Sequence[torch.Tensor | None] = ()) -> Backend:
    """The backend that a call on `device` uses now. A repeated call is known by its operands."""
    chosen = forced_backend(operands)
    if chosen is None:
        return _best(device)
    if cause := why_missing(chosen.name, device):
        raise RuntimeError(f"the {chosen.name} backend cannot serve tensors on {device}: {cause}")
    return chosen


def use_backend(name: str, *, instruction_set: str | None = None) -> AbstractContextManager[None]:
    """Makes this thread's calls use one backend, or raise if it cannot serve them.

    A backward pass follows its forward, and so does a forward that checkpointing recomputes.

    Args:
        name: ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"reference"``.
        instruction_set: forces one of the CPU backend's, such as ``"avx2"``.

    Returns:
        A context manager.

    Example:
        >>> with kg.use_backend("reference"):
        ...     y = kg.GPLinear(5, 3)(torch.rand(8, 5))
    """
    checks.option("the backend", name, NAMES)
    if instruction_set is not None and name != "cpu":
        raise ValueError(f"instruction_set belongs to the cpu backend; got backend {name!r}")
    if cause := why_missing(name, home_device(name)):
        raise RuntimeError(f"the {name} backend is not available: {cause}")
    return using(_load(name) if instruction_set is None else cpu.load(instruction_set))
