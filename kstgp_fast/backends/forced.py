"""Remembers the backend that `use_backend` forces.

An ordinary backward pass has its forward's backend on its context. But checkpointing and compiled
graphs call the layers anew from a backward pass, perhaps after the block has ended and on one of
autograd's own threads. Such a call takes the backend of the forward call with the same operands.
"""

import collections
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.func import debug_unwrap
from torch.utils.module_tracker import ModuleTracker

from .base import Backend

_tracker = ModuleTracker()  # It tells whether a backward pass is running.
# The backend, and whether its block was entered during a backward pass.
_innermost: ContextVar[tuple[Backend | None, bool]] = ContextVar("backend", default=(None, False))
# The latest forward calls, each as its x, its curves and its forced backend. A tensor is held by a
# weak reference, and a parameter by its identity, since torch cannot swap one that has any.
_calls = collections.deque[tuple[Any, Any, Backend | None]]((), 1024)
_was_ever_forced = False


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Forces a backend inside the block."""
    global _was_ever_forced
    _was_ever_forced = True
    token = _innermost.set((backend, _tracker.is_bw))
    try:
        yield
    finally:
        _innermost.reset(token)


def forced_backend(operands: Sequence[Any]) -> Backend | None:
    """The backend that a call must use now, or None if it is free to take the best."""
    backend, is_from_backward = _innermost.get()
    if is_from_backward or not operands:  # A repeated function enters its own blocks again.
        return backend
    x, curves = operands[0], operands[1]
    if not _tracker.is_bw:
        of_x = weakref.ref(x) if type(x) is Tensor else id(x)
        _calls.append(
            (of_x, weakref.ref(curves) if type(curves) is Tensor else id(curves), backend)
        )
        return backend
    if not _was_ever_forced:
        return None
    # An operand that was itself computed again matches no call, and then the latest one counts.
    calls = [*_calls]
    calls = [call for call in calls if _is_held(call[1], curves)] or calls
    calls = [call for call in calls if _is_held(call[0], x)] or calls
    return calls[-1][2] if calls else None


def _is_held(held: Any, tensor: Tensor) -> bool:
    """Whether these are one tensor. Reentrant checkpointing passes a detached alias."""
    if isinstance(held, int):
        return held == id(tensor)
    first = held()
    return first is not None and debug_unwrap(first).data_ptr() == debug_unwrap(tensor).data_ptr()
