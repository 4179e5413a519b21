"""Lets "auto" take a series only after it has passed the self-check on that very GPU.

A series is hand-written tensor-core code, whose faults depend on the GPU and on Triton's version.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from ..._core.curves import Spec
from .. import self_check
from ..base import Backend
from .launch import precision_of

_causes: dict[object, str | None] = {}
_warned: set[str] = set()


def why_untrusted(backend: Backend, device: torch.device, spec: Spec) -> str | None:
    """Returns why the call's series may not run, and warns of each cause once; or returns None."""
    key = device, spec.kernel, precision_of(spec)  # Each precision compiles other loops.
    if key in _causes:
        cause = _causes[key]
    elif device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        cause = "it cannot be checked while a CUDA graph is captured; run one step before that"
    else:
        # A new thread has none of the caller's autocast, tracers or checkpointing hooks.
        with ThreadPoolExecutor(1) as pool:
            cause = _causes[key] = pool.submit(_failure, backend, device, spec).result()
    if cause and cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"kstgp_fast runs the exact kernel on {device} in place of the faster series, since "
            f"{cause}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return cause


def _failure(backend: Backend, device: torch.device, spec: Spec) -> str | None:
    check = self_check.Check(method="table", cauchy=spec.kernel.is_rational, autocast=spec.autocast)
    try:
        with torch.no_grad():
            share = self_check.share_of_tolerance(check, device, self_check.on_backend(backend))
    except Exception as error:  # Triton's compiler has many kinds.
        return f"its self-check raised {type(error).__name__}: {error}"
    return None if share <= 1 else f"it failed its self-check, with {share:.3g} times the tolerance"
