"""Counts what a layer holds and what a device has left, and refuses what cannot fit."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from .kernels import KERNELS

_ALWAYS_FITS = 1 << 24  # Small models are built without reading any system file.
_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")
# What each version of control groups calls the limit, the usage and the cache that it can reclaim.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"
_VERSION_2 = "memory.max", "memory.current", "(?:(?:in)?active_file|slab_reclaimable)"


def layer_elements(batch: Sequence[int], points: int, tied: bool, kernel: str) -> dict[str, int]:
    """Returns the number of elements in each tensor of a layer, by the tensor's name.

    `batch` is control_y's shape without the points. ``(outputs, inputs)`` is counted with a bias,
    and ``(curves,)`` is an activation, which never has one.
    """
    curves = math.prod(batch)
    groups = curves // batch[0] if tied else curves
    sizes = {"control_x": groups * points, "control_y": curves * points, "spacing": batch[-1]}
    sizes |= dict.fromkeys(KERNELS[kernel].stored, groups)
    return sizes | {"bias": batch[0]} if len(batch) > 1 else sizes


def in_words(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def available_bytes(device: torch.device) -> int | None:
    """Returns the device's free memory, or None where it cannot be known."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(_host_limits(), default=None) if device.type == "cpu" else None


def _host_limits() -> list[int]:
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        if (physical := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) > 0:
            limits.append(physical)
    with suppress(OSError):
        found = re.findall(r"MemAvailable:\s+(\d+) kB", (_PROC / "meminfo").read_text())
        limits += [1024 * int(kilobytes) for kilobytes in found if int(kilobytes)]
    # A container sees the host's memory above, and is killed at its control group's limit.
    with suppress(OSError):
        groups = re.findall(r"^\d+:(memory|):/(.*)$", (_PROC / "self/cgroup").read_text(), re.M)
        for controller, group in groups:
            names = _VERSION_1 if controller else _VERSION_2
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # The group has no limit.
                    limits.append(_left_in_group(_CGROUP / controller / folder, *names))
    return limits


def _left_in_group(folder: Path, limit_file: str, usage_file: str, cache_fields: str) -> int:
    """Returns a control group's limit less its usage. Cached files count as free memory."""
    limit, used = int((folder / limit_file).read_text()), 0
    with suppress(OSError):
        used = int((folder / usage_file).read_text())
        cached = re.findall(rf"^{cache_fields} (\d+)$", (folder / "memory.stat").read_text(), re.M)
        used = max(used - sum(map(int, cached)), 0)
    return max(limit - used, 0)


def refusal(what: str, size: int, left: int, device: torch.device, advice: str = "") -> ValueError:
    return ValueError(
        f"{what} needs {in_words(size)} of memory on {device}, but {in_words(left)} is available"
        + (advice and f". {advice}")
    )


def require(what: str, size: int, device: torch.device, advice: str = "") -> None:
    if size > _ALWAYS_FITS and (left := available_bytes(device)) is not None and size > left:
        raise refusal(what, size, left, device, advice)


def require_to_build(
    what: str, held: int, drawn: int, device: torch.device, advice: str = ""
) -> None:
    """Raises unless the device can keep `held` bytes while the CPU uses `drawn` to fill them."""
    if device.type == "cpu":
        require(what, held + drawn, device, advice)
    elif device.type != "meta":
        require(what, held, device, advice)
        require(what, drawn, torch.device("cpu"), advice)
