"""The two all-reduces of unit parallelism. Each is the backward of the other, to any order."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor

from .._core import checks
from ..nn.network.units import Placement


class _Exchange(torch.autograd.Function):
    """With `add`, adds up the ranks' parts. All ranks must then use the total in the same way.

    Without it, passes on a tensor that all ranks hold, and adds up their gradients for it.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, add: bool) -> Tensor:
        ctx.group, ctx.add = group, add
        if not add:
            return tensor.view_as(tensor)
        dtype = checks.compute_dtype(tensor.dtype)
        total = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=group)
        return total if dtype == tensor.dtype else total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(grad, ctx.group, not ctx.add), None, None


class MeshPlacement(Placement):
    """The units are spread over a 1-D mesh."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def operand(self, tensor: Tensor, dim: int | None) -> Tensor:
        local = self.whole(tensor)
        if dim is None and local.requires_grad:
            local = _Exchange.apply(local, self.mesh.get_group(), False)
        return local

    def add_up(self, partial: Tensor) -> Tensor:
        total: Tensor = _Exchange.apply(partial, self.mesh.get_group(), True)
        return total
