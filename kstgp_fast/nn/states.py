"""Checks a state dict before a layer copies anything from it."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.kernels import Kernel
from . import kernel_fit


def check_format(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Takes the format's version out of torch's copy of a state, before any value is copied.

    A state without one has format 1. An entry that is no parameter or buffer breaks many tools, so
    only the first release wrote it for that format.
    """
    version = state.pop(f"{prefix}_extra_state", None)
    if version is None or (isinstance(version, Tensor) and version.is_meta):
        return
    if not isinstance(version, Tensor) or version.numel() != 1:
        raise ValueError(f"{prefix}_extra_state must be a format version; got {version!r}")
    # A weighted sum of states scales the version too, so it is rounded.
    if not version.cpu().double().round().item() <= 1:
        raise ValueError(
            f"{prefix}_extra_state says that the state has format {version.item():g}, but this "
            "kstgp_fast reads format 1; a later format needs a later release"
        )


def drop_alpha(state: dict[str, Any], prefix: str, kernel: Kernel) -> None:
    """Takes an alpha of ones out of torch's copy of a state that a Cauchy layer is to load.

    Any other alpha raises here, since with ``strict=False`` torch would silently ignore it.
    """
    for key in (f"{prefix}alpha", f"{prefix}raw_alpha"):
        if key not in state:
            continue
        checks.float_tensor(key, alpha := state.pop(key))
        if key == f"{prefix}raw_alpha":
            # No raw value need give exactly 1, so the nearest ones count as that.
            one = kernel_fit.to_unbounded(torch.ones((), device="cpu"), 1).item()
            is_one = (alpha - one).abs() <= max(torch.finfo(alpha.dtype).eps, 1e-6)
            alpha = torch.where(is_one, 1, kernel_fit.from_unbounded(alpha, 1))
        kernel.require(f"the state's {prefix}alpha", alpha)
