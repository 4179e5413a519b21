"""A Cauchy layer stores no alpha, so a write into the ones that it hands out would be lost."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Unstored(Tensor):
    """A tensor that reports what is written into it, or into a view of it."""

    _whole: Tensor
    _store: Callable[[Tensor], None]

    @staticmethod
    def of(values: Tensor, store: Callable[[Tensor], None], whole: Tensor | None = None) -> Tensor:
        """`store` gets all the values after each write."""
        watched = values.as_subclass(Unstored)
        watched._whole, watched._store = values if whole is None else whole, store
        return watched

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        name, keywords = getattr(function, "__name__", ""), kwargs or {}
        target = keywords.get("out", args[0] if args else keywords.get("tensor"))
        if not isinstance(target, Unstored):
            return result
        works_in_place = name.endswith("_") and not name.endswith("__")
        if name == "__set__":  # This is `alpha.data = values`, which replaces the memory.
            target._store(target.as_subclass(Tensor))
        elif works_in_place or name == "__setitem__" or "out" in keywords:
            target._store(target._whole)
        if type(result) is Tensor and result.layout == torch.strided:
            is_view = result.untyped_storage() is target._whole.untyped_storage()
            return Unstored.of(result, target._store, target._whole) if is_view else result
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())
