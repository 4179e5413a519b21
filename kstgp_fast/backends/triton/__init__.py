"""These Triton kernels serve NVIDIA and AMD GPUs. docs/triton.md says how they are laid out."""

import functools
import os
import shutil
import sysconfig

import numpy as np
import torch

from ..base import Backend

_OLDEST_CAPABILITY = (8, 0)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_missing(device: torch.device) -> str | None:
    """Returns why the backend cannot serve a device, or None if it can."""
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return "torch sees no GPU"
    elif device.type != "cpu" or not _interpreter_requested():
        return "it runs on GPU tensors only, or on CPU tensors under TRITON_INTERPRET=1"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); the extra kstgp_fast[gpu] installs it"
    if _release(triton.__version__) < (3, 6):
        return f"it needs Triton 3.6 or later; found {triton.__version__}"
    if _interpreter_requested():
        if _release(triton.__version__) < (3, 7) and _release(np.__version__) >= (2, 4):
            return "Triton 3.6's interpreter needs a numpy older than 2.4"
        compiles = isinstance(triton.language.sum, triton.JITFunction)
        return "Triton was imported before TRITON_INTERPRET=1 was set" if compiles else None
    if not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return "Triton needs a GPU of compute capability 8.0 or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launchers; install gcc or set CC"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Triton needs Python's headers for its launchers; install python3-dev"
    return None


@functools.cache
def load() -> Backend:
    from .backend import TritonBackend

    return TritonBackend()
