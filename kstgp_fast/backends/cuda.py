"""Launches the kernels of csrc/cuda on the tensors' device and current stream, and never waits."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import Neurons, Spec
from . import extension
from .compiled import CompiledBackend
from .extension import native

failure: str | None = None

if TYPE_CHECKING:
    from .. import _cuda as kernels
else:
    kernels, failure = extension.load("_cuda", "the CUDA extension", "nvcc")

# These are the values of Storage in csrc/cuda/driver.h.
_STORAGE = {torch.float32: 0, torch.float64: 0, torch.float16: 1, torch.bfloat16: 2}


class CudaBackend(CompiledBackend):
    name = "cuda"

    # One call may take so many bytes for partial sums, or for matrices too large for registers.
    workspace_limit = 128 << 20
    # Two chunks of features can be alive at once, which take another 128 MB in float64.
    feature_chunk = 1 << 23
    feature_chunk_rows = (32, 4096)

    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self._kernels = module
        self._dtypes.update(dict.fromkeys(checks.HALF_DTYPES, native.Dtype.float32))
        self._warned_of_table = False

    def describe(self) -> str:
        return f"CUDA kernels for {self._kernels.architectures}"

    def readable(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.contiguous()

    def evaluate(self, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        if spec.method == "table" and not self._warned_of_table:
            warnings.warn(
                'the cuda backend has no table method, so method="table" runs its exact kernel. '
                'kstgp_fast.use_backend("triton") has one for GPUs.',
                RuntimeWarning,
                stacklevel=2,
            )
            self._warned_of_table = True
        return super().evaluate(x, curves, spec)

    def launch_solve(self, args: "native.SolveArgs", neurons: Neurons, backward: bool) -> None:
        self.run(neurons.control_y.device, self._kernels.solve, args, backward)

    def launch_evaluate(self, args: "native.EvaluateArgs", x: Tensor, backward: bool) -> None:
        self.run(x.device, self._kernels.evaluate, args, _STORAGE[x.dtype], backward)

    def special_function_loop(self, steps: int, device: torch.device) -> float:
        """Enqueues nothing but log2 and exp2 instructions, and returns their number."""
        return float(self.run(device, self._kernels.special_function_loop, steps))

    def run(self, device: torch.device, entry: Callable[..., Any], *args: object) -> Any:
        """Calls one of the extension's entry points with a device's context."""
        # torch reuses freed memory in stream order, so the workspace need not outlive the launch.
        workspace = []

        def allocate(size: int) -> int:
            workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
            return workspace[-1].data_ptr()

        with torch.cuda.device(device):
            index, stream = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
            context = (index, stream, _multiprocessors(index), self.workspace_limit, allocate)
            return entry(*args, context)


@functools.cache
def _multiprocessors(index: int) -> int:
    return int(torch.cuda.get_device_properties(index).multi_processor_count)


def why_missing(device: torch.device) -> str | None:
    """Returns why the backend cannot serve a device, or None if it can."""
    if device.type != "cuda":
        return "it runs on CUDA tensors only"
    if torch.version.hip:
        return "it needs an NVIDIA GPU, and this torch is built for ROCm"
    if cause := extension.failure or failure:
        return cause
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if device.index is not None and device.index >= torch.cuda.device_count():
        return f"torch finds no {device}"
    with torch.cuda.device(device):
        cause = kernels.why_unusable(torch.cuda.current_device())
    if cause:
        return (
            f"its kernels, built for {kernels.architectures}, do not load ({cause}); rebuild with "
            "this GPU in TORCH_CUDA_ARCH_LIST and an nvcc no newer than the driver"
        )
    return None


@functools.cache
def load() -> CudaBackend:
    return CudaBackend(kernels)
