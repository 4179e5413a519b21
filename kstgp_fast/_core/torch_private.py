"""Every private torch call of the project, so that an upgrade has one file to check.

torch_support.py lists the names. Where one is missing, the stand-ins below send every call down the
traced route or to the formulas, and the functions that have none are then never reached.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .torch_support import MISSING, Function, if_torch_changed

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
# torch.func applies a Function of this class to one transform, and leaves the others to it.
SingleLevelFunction: Any = object if MISSING else torch.autograd.function._SingleLevelFunction

if not MISSING:
    from torch._functorch import pyfunctorch
    from torch._functorch.utils import enable_single_level_autograd_function

    _Key = torch._C.DispatchKey
    _functorch = torch._C._functorch
    _Kind = _functorch.TransformType
    _are_transforms_active = torch._C._are_functorch_transforms_active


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


@if_torch_changed(lambda tensors: any(torch.func.debug_unwrap(t) is not t for t in tensors))
def in_func_transform(tensors: Sequence[Tensor]) -> bool:
    return torch._C._are_functorch_transforms_active()


def _any_is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    if not torch.compiler.is_compiling() and in_func_transform(given):
        return True
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in given)


@if_torch_changed(_any_is_transformed)
def in_transform(tensors: Sequence[Tensor | None]) -> bool:
    """Whether torch.func or forward-mode differentiation may be at work on these tensors."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@if_torch_changed(False)
def functions_are_sound() -> bool:
    """Whether a Function without a jvp keeps every term: only vmap and reverse mode are at work."""
    levels = _functorch.get_interpreter_stack() or ()
    kinds = (_Kind.Grad, _Kind.Vmap)
    return forward_ad._current_level < 0 and all(level.key() in kinds for level in levels)


@if_torch_changed(False)
def can_unwrap(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the transforms at work can be taken off these tensors, down to their memory."""
    if _is_tracing():
        return False
    for t in tensors:
        if t is not None and (
            type(t) not in _ORDINARY_TYPES or t.is_meta or _functorch.is_legacy_batchedtensor(t)
        ):
            return False
    for level in _functorch.get_interpreter_stack() or ():
        kind = level.key()
        if kind == _Kind.Functionalize or (kind == _Kind.Vmap and not _batch_size(level)):
            return False
    return True


def _batch_size(level: Any) -> int:
    return _functorch.CVmapInterpreterPtr(level).batchSize()


@if_torch_changed(False)
def vmap_is_innermost() -> bool:
    """Whether the innermost transform is a vmap that can be taken off: untraced, and not empty."""
    if _is_tracing() or (interpreter := _functorch.peek_interpreter_stack()) is None:
        return False
    return bool(interpreter.key() == _Kind.Vmap and _batch_size(interpreter))


class WithoutVmap:
    """Takes the innermost transform, which must be a vmap, off for the length of a block."""

    def __enter__(self) -> "WithoutVmap":
        self._level = _functorch.peek_interpreter_stack().level()
        self._popped = _functorch.pop_dynamic_layer_stack()
        return self

    def __exit__(self, *_: object) -> None:
        _functorch.push_dynamic_layer_stack(self._popped)

    def unwrap(self, tensors: Sequence[Any]) -> tuple[list[Any], list[bool]]:
        """The tensors as the next transform sees them, and which have the batch, now in front."""
        inner, flags = [*tensors], [False] * len(tensors)
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor) and _functorch.is_functorch_wrapped_tensor(tensor):
                own, dim = _functorch._unwrap_batched(without_ended_transforms(tensor), self._level)
                inner[index], flags[index] = own.movedim(dim, 0) if dim else own, dim is not None
        return inner, flags

    def wrap(self, tensor: Tensor) -> Tensor:
        """The inverse of `unwrap`, for use after the block."""
        return _functorch._add_batch_dim(tensor, 0, self._level)


class Derivative:
    """The innermost transform of torch.func, where that is reverse or forward mode."""

    def __init__(self, interpreter: Any) -> None:
        self._interpreter, self._level = interpreter, interpreter.level()

    @staticmethod
    def innermost() -> "Derivative | None":
        interpreter = _functorch.peek_interpreter_stack()
        return None if interpreter is None else Derivative(interpreter)

    def unwrap(self, tensors: Sequence[Any]) -> list[Any]:
        """The tensors as the next transform sees them."""
        return [t if t is None else _functorch._unwrap_for_grad(t, self._level) for t in tensors]

    def wrap(self, tensor: Tensor) -> Tensor:
        return _functorch._wrap_for_grad(tensor, self._level)

    def set_aside(self) -> AbstractContextManager[Any]:
        """Inside the block the next transform is the innermost, with its own grad mode."""
        lowered: AbstractContextManager[Any] = pyfunctorch.coerce_cinterpreter(
            self._interpreter
        ).lower()
        return lowered


@never_compiled
def has_tangent(tensor: Tensor | None) -> bool:
    """Whether forward mode follows the tensor, in any transform of torch.func or below them all."""
    if tensor is None or forward_ad._current_level < 0:
        return False
    tensor, interpreter = without_ended_transforms(tensor), _functorch.peek_interpreter_stack()
    if interpreter is None:
        return forward_ad.unpack_dual(tensor).tangent is not None
    if (kind := interpreter.key()) == _Kind.Vmap:
        with WithoutVmap() as vmap:
            return has_tangent(vmap.unwrap([tensor])[0][0])
    transform = Derivative(interpreter)
    (inner,) = transform.unwrap([tensor])
    is_dual = kind == _Kind.Jvp and inner is not tensor
    if is_dual and forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    with transform.set_aside():
        return has_tangent(inner)


def any_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(map(has_tangent, tensors))


def is_differentiated(tensor: Tensor | None) -> bool:
    """Whether either mode follows the tensor, at any level."""
    if tensor is None:
        return False
    inner = tensor
    while not inner.requires_grad and _functorch.is_functorch_wrapped_tensor(inner):
        inner = _functorch.get_unwrapped(inner)
    return inner.requires_grad or has_tangent(tensor)


def apply_in_transform(function: Any, *arguments: Any) -> Any:
    """Applies a SingleLevelFunction for the innermost transform. Its forward sees to the others."""
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def forward_mode_restored() -> AbstractContextManager[Any]:
    """torch turns forward mode off inside a Function, which loses the outer transforms' terms."""
    return forward_ad._set_fwd_grad_enabled(True)


@if_torch_changed(1)
def vmap_size() -> int:
    """How many samples the enclosing calls of vmap work on together."""
    size = 1
    if not torch.compiler.is_compiling():
        for level in _functorch.get_interpreter_stack() or ():
            if level.key() == _Kind.Vmap:
                size *= _batch_size(level)
    return size


@if_torch_changed(torch.compiler.is_exporting)
def is_exporting() -> bool:
    """Under torch 2.11's compile, the public function of this name is always true."""
    return torch.compiler._is_exporting_flag


@if_torch_changed(False)
def is_batched_gradient(grad: Tensor) -> bool:
    """Whether it comes from ``torch.autograd.grad(..., is_grads_batched=True)``."""
    return not torch.compiler.is_compiling() and _functorch.is_legacy_batchedtensor(grad)


def _is_tracing() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_Key.PreDispatch)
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
    if (_are_transforms_active() or forward_ad._current_level >= 0) and not in_transforms:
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


def materialised(tensor: Tensor | None) -> Tensor | None:
    """An untraced tensor whose memory holds its values."""
    is_lazy = tensor is not None and (tensor.is_neg() or tensor._is_zerotensor())
    return tensor.clone() if is_lazy and tensor is not None else tensor


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """A Function's `apply` for readable tensors, without its costly preparations for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@if_torch_changed(lambda tensor: tensor)
def without_ended_transforms(tensor: Any) -> Any:
    """What torch.func.vjp saved keeps its wrapper, which a later transform takes for its own."""
    while tensor is not None and (inner := _functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def gradients_in_use(
    ctx: Any, operands: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[bool]:
    """Narrows needs_input_grad, which ignores what this call of autograd.grad asked for."""

    def in_use(node: Any, operand: Any) -> bool:
        # torch.func asks for all of its leaves, and each refusal below takes 50 microseconds.
        if operand.is_leaf and _functorch.is_functorch_wrapped_tensor(operand):
            return True
        try:
            return torch._C._will_engine_execute_node(node)
        except RuntimeError:  # It refuses a leaf whose gradient was asked for.
            return True

    edges = iter(ctx.next_functions)  # Only tensors have one.
    nodes = [None if operand is None else next(edges)[0] for operand in operands]
    return [want and in_use(*pair) for want, *pair in zip(wanted, nodes, operands, strict=True)]


@if_torch_changed(-1)
def running_backward_pass() -> int:
    """The number of the backward pass that this thread is working for, or -1."""
    return torch._C._current_graph_task_id()


def running_node_number() -> int | None:
    """The sequence number of the autograd node that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@if_torch_changed(0)
def next_node_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


@if_torch_changed(False)
def in_checkpointed_function() -> bool:
    """Whether ``checkpoint(..., use_reentrant=False)`` is running its function."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[1], "__module__", "") == "torch.utils.checkpoint"


any_autocast: Callable[[], bool] = (
    if_torch_changed(True)(bool) if MISSING else torch._C._is_any_autocast_enabled
)


@if_torch_changed(torch.enable_grad)
@contextmanager
def autograd_restored() -> Iterator[None]:
    """Turns autograd on, also inside an operator, which torch runs with it switched off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(_Key.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@if_torch_changed(())
def active_flop_formulas() -> Sequence[dict[Any, Any]]:
    """The table of formulas of each FlopCounterMode that is at work."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    counters: list[Any] = [getattr(mode, "counter", None) for mode in modes]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def set_pre_hooks(module: torch.nn.Module, hooks: dict[int, Any]) -> None:
    module._forward_pre_hooks = OrderedDict(hooks)


def share_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The hooks around a call become the target's too, and their handles still remove them."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_", "_is_full_backward_hook")
    if has_hooks(source):
        vars(target).update({name: v for name, v in vars(source).items() if name.startswith(kinds)})


@contextmanager
def compiling_each_shape() -> Iterator[None]:
    """Makes torch.compile specialise on every shape that it meets, and keep all of that code."""
    from torch._dynamo import config

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1024)
    with config.patch({"automatic_dynamic_shapes": False, **limits}):
        yield
