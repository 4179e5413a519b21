"""Declares and starts kernels, sizes their tiles and splits their sums, for all methods."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..._core.curves import Spec

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

WARPS = 4
THREADS = 32 * WARPS
UNROLLED_POINTS = 8  # More points than this run in a loop.

# The workspace holds at most two buffers of partial sums and one batch of work that is done in
# several launches, such as some inputs' series. That is under 256 MB in all.
PARTIAL_SUM_BYTES = 60_000_000
BATCH_BYTES = 128_000_000

# A launch has several waves of programs, so that the last one's idle processors cost little.
_PROGRAMS_PER_PROCESSOR = 12
# A program of matrix products takes the registers of several others, and counts as so many.
DOT_WEIGHT = 8
# A product sums at most so many rows in one go. Its roundings all lean one way where rows repeat,
# and always on tensor cores, which round towards zero. That can shrink a sum this long by 4e-5.
LONGEST_SUM = 8192
_FINER = {"bfloat16": "float16", "float16": "full"}


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """Declares a kernel that compiles again only for the alignment of the named arguments.

    Integer arguments are annotated as tl.int64, so their size changes nothing either.
    """

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        plain = [p.name for p in parameters if p.annotation is not tl.constexpr]
        return triton.jit(function, do_not_specialize=[n for n in plain if n not in aligned])

    return declare


def launch(function: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
    """Runs a kernel on the device of its first argument, in that device's current stream."""
    if 0 in grid:
        return
    options.setdefault("num_warps", WARPS)
    with _running_on(args[0]):
        function[grid](*args, **options)


def _running_on(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(tensor)


_DTYPES, _NONES = itertools.repeat("dtype"), itertools.repeat(None)  # A loop would take longer.


class Launcher:
    """Starts a kernel that compiles for no alignment, with these compile-time arguments.

    Triton looks for the compiled variant in every call, which takes longer than a small kernel
    runs. Here it depends on nothing but the tensors' dtypes and the flags, so it is remembered. The
    tensors must always lie on one device, and other arguments that Triton specialises on must not
    change.
    """

    def __init__(self, function: Any, **constants: Any) -> None:
        self._function = function
        names = inspect.signature(function.fn).parameters
        self._constants = tuple(constants[name] for name in [*names][-len(constants) :])
        self._starts: dict[object, tuple[Any, int]] = {}

    def __call__(
        self, programs: int, tensors: Sequence[Any], numbers: Sequence[Any], *flags: bool
    ) -> None:
        """The kernel takes the tensors, the numbers, the flags and the constants, in that order."""
        if not programs:
            return
        key = *map(getattr, tensors, _DTYPES, _NONES), flags, programs
        start, index = self._starts.get(key, (None, -1))
        if start is not None and index == torch.cuda.current_device():
            start(*tensors, *numbers, *flags, *self._constants)
            return
        first = next(t for t in tensors if t is not None)
        with _running_on(first):
            arguments = *tensors, *numbers, *flags, *self._constants
            # Left to guess, ptxas spills so that more programs fit on a processor.
            options = {} if torch.version.hip else {"maxnreg": 255}
            compiled = self._function[programs,](*arguments, num_warps=WARPS, **options)
            if compiled is not None and not INTERPRETED:
                self._starts[key] = compiled[programs, 1, 1], first.get_device()


class Geometry(NamedTuple):
    """A launch's grid and compile-time arguments. They are shared, so nobody may change them."""

    grid: tuple[int, ...]
    constants: dict[str, Any]


# A step of a small layer takes less time on the GPU than Python takes to size its tiles.
once_per_shape = functools.lru_cache(maxsize=4096)


class Machine(NamedTuple):
    """Describes a GPU, or the interpreter, as far as tiles and grids depend on it."""

    processors: int
    # The interpreter's time goes by operations and not by elements, so it takes few, large tiles.
    large_tiles: bool
    # Before Hopper a product's right operand lies in registers, where a wide one would spill.
    # So it does on sm_120, and on sm_100 wide tiles exceed the tensor memory.
    wide_products: bool = True
    capability: int = 0  # NVIDIA's major compute capability times ten plus the minor one, or 0

    @property
    def has_tensor_memory(self) -> bool:
        """Tells whether all of a program's products must share 512 columns of such memory."""
        return 100 <= self.capability < 120

    @property
    def product_columns(self) -> int:
        return 128 if self.wide_products else 64

    def tile(self, size: int, extent: int, largest: int) -> int:
        """Returns `size`, or with large tiles whatever covers `extent`, up to `largest`."""
        return min(power_of_two(extent), largest) if self.large_tiles else size

    def splits(self, programs: int, steps: int, fewest_steps: int, split_bytes: int) -> int:
        """Returns how many partial sums a loop of `steps` needs to keep the GPU busy."""
        wanted = ceil_div(self.processors * _PROGRAMS_PER_PROCESSOR, max(programs, 1))
        most = min(steps // fewest_steps, PARTIAL_SUM_BYTES // max(split_bytes, 1))
        return max(ceil_div(steps, max(ceil_div(steps, max(min(wanted, most), 1)), 1)), 1)


INTERPRETER = Machine(processors=0, large_tiles=True)


@functools.cache
def _gpu(device: torch.device) -> Machine:
    gpu = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * gpu.major + gpu.minor
    return Machine(gpu.multi_processor_count, False, capability // 10 == 9, capability)


def machine_of(device: torch.device) -> Machine:
    return INTERPRETER if INTERPRETED else _gpu(device)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def precision_of(spec: Spec, kernel_gradients: bool = False) -> str:
    """Returns how precise a call's products must be: "full", "tf32", "float16" or "bfloat16".

    The kernel's gradients are differences of large terms, so under autocast they take more digits.
    """
    if spec.autocast != "off":
        return _FINER[spec.autocast] if kernel_gradients else spec.autocast
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "full"


def float32_precision() -> str:
    """Three tf32 products hold float32's tolerances. AMD's matrix cores take it as it is."""
    return "ieee" if torch.version.hip else "tf32x3"


def dot_precision(dtype: torch.dtype, spec: Spec) -> str:
    precision = "ieee" if dtype == torch.float64 else float32_precision()
    single = precision_of(spec) in ("tf32", "bfloat16")  # tf32 has no more digits than float16.
    return "tf32" if precision == "tf32x3" and single else precision
