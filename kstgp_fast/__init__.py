"""Fused PyTorch kernels for Kolmogorov-Arnold networks whose curves are Gaussian processes."""

import importlib
from types import ModuleType

from . import functional
from .backends import available_backends, use_backend
from .nn.activation import GPActivation
from .nn.initial import CurveInit
from .nn.linear import GPLinear
from .nn.network import KSTNetwork
from .nn.optim import parameter_groups

__version__ = "0.1.0"

__all__ = [
    "CurveInit",
    "GPActivation",
    "GPLinear",
    "KSTNetwork",
    "available_backends",
    "functional",
    "parameter_groups",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    # These import heavy or optional packages, so they load on first use.
    if name in ("distributed", "explain", "sklearn"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
