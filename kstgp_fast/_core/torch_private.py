"""The private names of torch that calls rely on, so that an upgrade has one file to check.

torch_support.py lists the names. Where one is missing, the stand-ins below send every call down the
traced route or to the formulas, and the functions that have none are then never reached.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .torch_support import MISSING, Function, if_torch_changed

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)

if not MISSING:
    _transforms = torch._C._functorch.get_interpreter_stack
    _PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile from starting a graph in the function, or in any that it calls.

    Where it gives a frame up, as under a transform, it tries the frames below, which pass raw
    addresses around. The public way to say so would import Dynamo, and cost each call time.
    """
    if not MISSING:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    return function


def _any_is_wrapped(tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(t, Tensor) and torch.func.debug_unwrap(t) is not t for t in tensors)


@if_torch_changed(_any_is_wrapped)
def in_func_transform(tensors: Sequence[Tensor | None]) -> bool:
    return torch._C._are_functorch_transforms_active()


def _any_is_dual(tensors: Sequence[Tensor | None]) -> bool:
    given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in given)


@if_torch_changed(_any_is_dual)
def in_forward_mode(tensors: Sequence[Tensor | None]) -> bool:
    """Whether forward-mode differentiation may be at work, by itself or for torch.func."""
    return forward_ad._current_level >= 0


def in_transform(tensors: Sequence[Tensor | None]) -> bool:
    return in_func_transform(tensors) or in_forward_mode(tensors)


def forward_mode_restored() -> AbstractContextManager[Any]:
    """torch turns forward mode off inside a Function, which loses the outer transforms' terms."""
    return forward_ad._set_fwd_grad_enabled(True)


@if_torch_changed(False)
def functions_may_run() -> bool:
    """Whether every transform at work takes an autograd Function. `functionalize` does not."""
    return all(level.key().name != "Functionalize" for level in _transforms() or ())


@if_torch_changed(torch.compiler.is_exporting)
def is_exporting() -> bool:
    """Under torch 2.11's compile, the public function of this name is always true."""
    return torch.compiler._is_exporting_flag


def _is_tracing() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


@if_torch_changed(False)
def is_untraced(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors with memory, and nothing records what is done to them."""
    return not _is_tracing() and all(
        t is None or (type(t) in _ORDINARY_TYPES and not t.is_meta) for t in tensors
    )


def is_readable(tensors: Sequence[Tensor | None]) -> bool:
    """Whether they are untraced, and their memory holds their values."""
    return readable_signature(tensors, True) is not None


@if_torch_changed(None)
def readable_signature(
    tensors: Sequence[Tensor | None], in_transforms: bool = False
) -> tuple[object, ...] | None:
    """The tensors' shapes, dtypes and devices, or None unless native code may simply read them.

    It may not while a tracer or a transform is at work. The memory of a lazily negated view has the
    wrong sign. Some gradients of zero have no memory, and neither has the wrapper that a tensor
    keeps after it outlives a transform. All is asked in one loop, since a small layer feels that.
    """
    if _is_tracing():
        return None
    if not in_transforms and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    ):
        return None
    found: list[object] = []
    try:
        for t in tensors:
            if t is None:
                found.append(None)
            elif type(t) not in _ORDINARY_TYPES or t.is_neg():
                return None
            elif t.data_ptr() or not (t.is_meta or t.numel()):
                found += t.shape, t.dtype, t.device
            else:
                return None
    except RuntimeError:  # A wrapper or a sparse tensor has no address, and a nested one no shape.
        return None
    return tuple(found)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A Function's `apply` for readable tensors, without its costly preparations for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def gradients_in_use(
    ctx: Any, operands: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[bool]:
    """Narrows needs_input_grad, which ignores what this call of autograd.grad asked for."""

    def in_use(node: Any, operand: Any) -> bool:
        # torch.func asks for all of its leaves, and each refusal below takes 50 microseconds.
        if operand.is_leaf and torch.func.debug_unwrap(operand) is not operand:
            return True
        try:
            return torch._C._will_engine_execute_node(node)
        except RuntimeError:  # It refuses a leaf whose gradient was asked for.
            return True

    edges = iter(ctx.next_functions)  # Only tensors have one.
    nodes = [None if operand is None else next(edges)[0] for operand in operands]
    return [want and in_use(*pair) for want, *pair in zip(wanted, nodes, operands, strict=True)]


any_autocast: Callable[[], bool] = (
    if_torch_changed(True)(bool) if MISSING else torch._C._is_any_autocast_enabled
)


@if_torch_changed(())
def active_flop_formulas() -> Sequence[dict[Any, Any]]:
    """The table of formulas of each FlopCounterMode that is at work."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    counters: list[Any] = [getattr(mode, "counter", None) for mode in modes]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


@contextmanager
def compiling_each_shape() -> Iterator[None]:
    """Makes torch.compile specialise on every shape that it meets, and keep all of that code."""
    from torch._dynamo import config

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1024)
    with config.patch({"automatic_dynamic_shapes": False, **limits}):
        yield
