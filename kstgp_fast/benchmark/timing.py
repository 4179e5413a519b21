"""Time, peak memory and the machine's multiply-add peak."""

import contextvars
import ctypes
import functools
import gc
import re
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from ..backends import backend_for
from ..backends.cpu import CpuBackend

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[], object]
_BURST_SECONDS = 0.02
_SLOW_SECONDS = 1.0


def seconds(call: Call, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def interleaved(calls: Mapping[Key, Call], device: torch.device, rounds: int) -> dict[Key, float]:
    """Each call's median seconds. They take turns, so a noisy machine treats them alike.

    A turn is a short burst, whose first call only warms the caches. A call that takes over a
    second is timed without one, and only in the first and the last round.
    """
    first = {key: seconds(call, device) for key, call in calls.items()}
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for round_ in range(rounds):
        for key, call in calls.items():
            if first[key] > _SLOW_SECONDS:
                if round_ in (0, rounds - 1):
                    samples[key].append(seconds(call, device))
                continue
            count = max(1, int(_BURST_SECONDS / seconds(call, device)))
            samples[key].append(statistics.median(seconds(call, device) for _ in range(count)))
    return {key: statistics.median(times) for key, times in samples.items()}


def resident_bytes(field: str) -> int:
    """VmRSS is the process's memory now, and VmHWM its peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call, device: torch.device) -> int | None:
    """How far the call raises memory. On a CPU it needs Linux and glibc."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except (OSError, AttributeError, TypeError):
        return None
    before, threads = resident_bytes("VmRSS"), torch.get_num_threads()
    # A new thread has no scratch memory yet, so the kernels' own is counted.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,)) as pool:
        pool.submit(contextvars.copy_context().run, call).result()
        return resident_bytes("VmHWM") - before


def product_rate(device: torch.device) -> float:
    """The float32 multiply-adds a second of torch's own product of large matrices."""
    matrix = torch.rand((8192 if device.type == "cuda" else 768,) * 2, device=device)
    return len(matrix) ** 3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(10))


def multiply_add_peak(device: torch.device) -> float:
    """Float32 multiply-adds a second: of a loop of nothing else, or else of a large product."""
    backend = backend_for(device)
    if not isinstance(backend, CpuBackend):
        return product_rate(device)
    loop = functools.partial(backend.multiply_add_loop, 10**6)
    return loop() / min(seconds(loop, device) for _ in range(10))
