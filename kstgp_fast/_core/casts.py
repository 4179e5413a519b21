"""Wraps the casts of ``nn.Module.to``, for tensors that would lose too much in fewer bits."""

from collections.abc import Callable

from torch import Tensor

from . import checks


def keeping_32_bits(cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For numbers that cancel one another, as solved weights do."""

    def wide(tensor: Tensor) -> Tensor:
        moved = cast(tensor)
        return tensor.float().to(moved.device) if moved.dtype in checks.HALF_DTYPES else moved

    return wide


def keeping_dtype(cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def unrounded(tensor: Tensor) -> Tensor:
        moved = cast(tensor)
        return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

    return unrounded
