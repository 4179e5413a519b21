"""Launches the kernels of csrc/cuda on the tensors' device and current stream, and never waits."""

import functools
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import LEVEL, Grads, Kept, Spec, curves_shape
from .._core.neurons import Neurons, Parameters
from . import extension
from .base import empty_gradients, is_plain_cauchy, with_unread_alpha
from .compiled import CompiledBackend, address
from .cuda_features import STORAGE, CudaLaunches
from .extension import native
from .gpu.backend import GpuBackend
from .gpu.launches import FeatureShape, Launches

failure: str | None = None

if TYPE_CHECKING:
    from .. import _cuda as kernels
else:
    kernels, failure = extension.load("_cuda", "the CUDA extension", "nvcc")


class CudaBackend(GpuBackend, CompiledBackend):
    name = "cuda"

    # One call may take so many bytes for partial sums, or for matrices too large for registers.
    workspace_limit = 128 << 20

    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self._kernels = module
        self._dtypes.update(dict.fromkeys(checks.HALF_DTYPES, native.Dtype.float32))
        self._warned_of_table = False

    def describe(self) -> str:
        return f"CUDA kernels for {self._kernels.architectures}"

    def readable(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.contiguous()

    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        self._warn_of_table(spec)
        return super().evaluate(x, curves, spec, factors)

    def _warn_of_table(self, spec: Spec) -> None:
        if spec.method == "table" and not self._warned_of_table:
            warnings.warn(
                'the cuda backend has no table method, so method="table" runs its exact kernel. '
                'kstgp_fast.use_backend("triton") has one for GPUs.',
                RuntimeWarning,
                stacklevel=3,
            )
            self._warned_of_table = True

    # The extension runs a Cauchy layer's whole pass in one call, and for few rows in one kernel.
    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        neurons = with_unread_alpha(parameters)
        if not is_plain_cauchy(neurons, spec):
            return super().forward(x, neurons, bias, spec)
        self._warn_of_table(spec)
        x, bias = x.contiguous(), None if bias is None else bias.contiguous()
        curves = neurons.control_y.new_empty(curves_shape(neurons.control_y.shape, spec.layout))
        y = x.new_empty((x.shape[0], curves.shape[2]))
        solve = self._solve_args(neurons, spec, curves, address(bias), (0,) * 5)
        args = self._evaluate_args(spec, x, curves, y)
        self.run(x.device, self._kernels.summed_layer, solve, args, STORAGE[x.dtype], False)
        return y, Kept(curves)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        neurons = with_unread_alpha(parameters)
        if not (is_plain_cauchy(neurons, spec) and any(wanted[1:6])):
            return super().backward(grad, x, neurons, kept, spec, wanted)
        curves = self.solve(neurons, spec) if kept.curves is None else kept.curves.contiguous()
        x, grad, grad_curves = x.contiguous(), grad.contiguous(), torch.empty_like(curves)
        grad_x = torch.empty_like(x) if wanted[0] else None
        grads = empty_gradients(curves, wanted[1:6])
        solve = self._solve_args(neurons, spec, grad_curves, 0, [*map(address, grads)])
        args = self._evaluate_args(spec, x, curves, grad, grad_x, grad_curves, wanted[3])
        self.run(x.device, self._kernels.summed_layer, solve, args, STORAGE[x.dtype], True)
        return [grad_x, *grads, grad_curves[0, LEVEL].clone() if wanted[6] else None]

    def feature_launches(self, shape: FeatureShape, device: torch.device) -> Launches:
        with torch.cuda.device(device):
            index = torch.cuda.current_device()
        return CudaLaunches(shape, self._kernels, functools.partial(_enqueue, index))

    def processors(self, device: torch.device) -> int:
        with torch.cuda.device(device):
            return _multiprocessors(torch.cuda.current_device())

    def launch_solve(self, args: "native.SolveArgs", neurons: Neurons, backward: bool) -> None:
        self.run(neurons.control_y.device, self._kernels.solve, args, backward)

    def launch_evaluate(self, args: "native.EvaluateArgs", x: Tensor, backward: bool) -> None:
        self.run(x.device, self._kernels.evaluate, args, STORAGE[x.dtype], backward)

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


def _enqueue(index: int, entry: Callable[..., None], *args: object) -> None:
    """Calls an entry point that needs no workspace. A small layer would feel a device guard."""
    queue = index, torch.cuda.current_stream(index).cuda_stream
    if torch.cuda.current_device() == index:
        return entry(*args, queue)
    with torch.cuda.device(index):
        return entry(*args, queue)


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
