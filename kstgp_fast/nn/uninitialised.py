"""Keeps a layer that was built on the meta device from running on leftover memory.

`to_empty` and Hugging Face's ``from_pretrained`` give a meta tensor memory by ``torch.empty_like``,
and nothing tells the layer which tensors were loaded afterwards. So a layer's meta tensors are
placeholders whose `empty_like` is full of NaN, and its first call looks for those.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private


class _Placeholder(Tensor):
    """Whatever is computed from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        if function is torch.empty_like and result.is_floating_point():
            result.detach().fill_(math.nan)
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _as_placeholder(copy.deepcopy(self._ordinary(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def _ordinary(self) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(self.detach(), self.requires_grad) if is_parameter else self.detach()


class _PlaceholderParameter(_Placeholder, nn.Parameter):
    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        # accelerate gives a loaded value the class of the parameter that it replaces.
        return _as_placeholder(nn.Parameter(data.detach(), requires_grad))


def _as_placeholder(tensor: Tensor) -> Tensor:
    """Changes the class in place, so that whoever else holds the tensor still shares it."""
    kinds: dict[type, Any] = {Tensor: _Placeholder, nn.Parameter: _PlaceholderParameter}
    if tensor.is_meta and type(tensor) in kinds:
        tensor.__class__ = kinds[type(tensor)]
    return tensor


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))


def mark(layer: nn.Module) -> bool:
    """Turns the layer's meta tensors into placeholders, and tells whether it has any."""
    tensors = [*map(_as_placeholder, _tensors(layer).values())]
    return any(tensor.is_meta for tensor in tensors)


def missing_tensors(layer: nn.Module) -> list[str] | None:
    """Names the tensors that got memory but no values. With None, that cannot be told now."""
    tensors = _tensors(layer)
    if not torch_private.is_readable([*tensors.values()]):
        return None
    return [name for name, tensor in tensors.items() if tensor.numel() and tensor.isnan().all()]
