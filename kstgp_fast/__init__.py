"""Fused PyTorch kernels for Kolmogorov-Arnold networks whose curves are Gaussian processes."""

import importlib
from types import ModuleType

import torch

from . import functional
from .backends import available_backends, use_backend
from .edit.fitting.fit import fit
from .edit.missing import initialize_missing
from .edit.prune import prune
from .edit.refine import coverage, move_points, refine
from .edit.swap import swap
from .io import compatibility, records
from .io.onnx import export_onnx, exportable
from .io.pretrained import from_pretrained
from .io.records import record_layers
from .io.storage import load, save
from .nn import form
from .nn.activation import GPActivation
from .nn.conv import GPConv1d, GPConv2d, GPConv3d
from .nn.ensemble import Ensemble
from .nn.frozen import freeze
from .nn.initial import CurveInit
from .nn.jet import jet
from .nn.linear import GPLinear
from .nn.network import GPNetwork, KSTNetwork
from .nn.optim import parameter_groups
from .nn.posterior import posterior
from .nn.privacy import prepare_for_opacus
from .nn.scaler import Scaler

__version__ = "0.2.0"

compatibility.install()
form.ON_NEW_FORM.append(records.extend_transformers)

# MKL detects the CPU in its first vector-math call. If several threads make that call together,
# one can pick instructions that the CPU lacks (pytorch/pytorch#188792). This one uses one.
torch.ones(1, dtype=torch.float32, device="cpu").exp()

__all__ = [
    "CurveInit",
    "Ensemble",
    "GPActivation",
    "GPConv1d",
    "GPConv2d",
    "GPConv3d",
    "GPLinear",
    "GPNetwork",
    "KSTNetwork",
    "Scaler",
    "available_backends",
    "coverage",
    "export_onnx",
    "exportable",
    "fit",
    "freeze",
    "from_pretrained",
    "functional",
    "initialize_missing",
    "jet",
    "load",
    "move_points",
    "parameter_groups",
    "posterior",
    "prepare_for_opacus",
    "prune",
    "record_layers",
    "refine",
    "save",
    "swap",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    # These import heavy or optional packages, so they load on first use.
    if name in ("distributed", "explain", "sklearn"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
