"""Remembers the backend that `use_backend` forces, for a block's calls and their backward pass.

A backward pass may run after the block has ended, or on one of autograd's own threads. Activation
checkpointing and compiled graphs call the layers from there. Autograd numbers the nodes that each
thread creates, so a block records its range of numbers, and a call inside a backward pass takes the
backend of the block that created the running node.
"""

import collections
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .._core import torch_private
from .base import Backend


@dataclass(eq=False)
class _Block:
    backend: Backend
    thread: threading.Thread
    backward_pass: int  # The pass during which the block was entered, or -1.
    first_node: int
    end_node: float = math.inf


class _ThreadState(threading.local):
    runs_forward_passes = False


_innermost: ContextVar[_Block | None] = ContextVar("kstgp_fast_backend", default=None)
_open: list[_Block] = []
_ended: collections.deque[_Block] = collections.deque(maxlen=1024)
_this_thread = _ThreadState()


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Forces a backend inside the block."""
    block = _Block(
        backend,
        threading.current_thread(),
        torch_private.running_backward_pass(),
        torch_private.next_node_number(),
    )
    # A checkpointed function enters its own blocks again when it is recomputed.
    recorded = not torch_private.in_checkpointed_function()
    token = _innermost.set(block)
    if recorded:
        _open.append(block)
    try:
        yield
    finally:
        _innermost.reset(token)
        if recorded:
            block.end_node = torch_private.next_node_number()
            if block.end_node > block.first_node:
                _ended.append(block)
            _open.remove(block)


def forced_backend() -> Backend | None:
    """The backend that a call must use now, or None if it is free to take the best."""
    block, backward_pass = _innermost.get(), torch_private.running_backward_pass()
    if backward_pass == -1:
        _this_thread.runs_forward_passes = True
    elif block is None or block.backward_pass != backward_pass:
        block = _block_of_running_node()
    return None if block is None else block.backend


def _block_of_running_node() -> _Block | None:
    node = torch_private.running_node_number()
    if node is None:  # The pass is in its final callbacks.
        return _innermost.get()
    # Among blocks that start together, the innermost ends first and opens last.
    blocks = [b for b in (*_ended, *_open[::-1]) if b.first_node <= node < b.end_node]
    thread = threading.current_thread()
    own = [block for block in blocks if block.thread is thread]
    # A node does not name its thread. It is taken for this thread's wherever that is possible.
    if own or (_this_thread.runs_forward_passes and node < torch_private.next_node_number()):
        blocks = own
    return max(blocks, key=lambda block: block.first_node, default=None)
