"""Finds out which of the private names in torch_private.py this torch lacks."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = {
    "torch._C": """_are_functorch_transforms_active _len_torch_dispatch_stack _is_tracing
        _get_dispatch_stack_at _dispatch_tls_is_dispatch_key_included _will_engine_execute_node
        _current_graph_task_id _current_autograd_node _autograd._get_sequence_nr
        _autograd._top_saved_tensors_default_hooks _is_any_autocast_enabled
        _SetExcludeDispatchKeyGuard DispatchKey.PreDispatch DispatchKey.AutogradFunctionality
        DispatchKey.ADInplaceOrView _dynamo.eval_frame.set_code_exec_strategy
        _dynamo.eval_frame._FrameExecStrategy _dynamo.eval_frame._FrameAction.SKIP""",
    "torch._C._functorch": """TransformType get_interpreter_stack peek_interpreter_stack
        CVmapInterpreterPtr is_legacy_batchedtensor is_functorch_wrapped_tensor get_unwrapped
        unwrap_if_dead _unwrap_for_grad _unwrap_batched _wrap_for_grad _add_batch_dim
        pop_dynamic_layer_stack push_dynamic_layer_stack""",
    "torch._functorch.pyfunctorch": "coerce_cinterpreter",
    "torch._functorch.utils": "enable_single_level_autograd_function",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.autograd.forward_ad": "_current_level _set_fwd_grad_enabled",
    "torch.compiler": "_is_exporting_flag",
    "torch": "Tensor._is_zerotensor",
}


def _exists(module: str, name: str) -> bool:
    try:
        pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ImportError):
        return False
    return True


MISSING = [
    f"{module}.{name}"
    for module, names in _NAMES.items()
    for name in names.split()
    if not _exists(module, name)
]


@functools.cache
def _warn() -> None:
    warnings.warn(
        f"torch {torch.__version__} lacks {', '.join(MISSING)}, which kstgp_fast relies on. Layers "
        "now call their kernels through torch's dispatcher, which is slower for small ones, and "
        "higher derivatives run in plain torch. A later kstgp_fast may know this torch.",
        RuntimeWarning,
        stacklevel=3,
    )


def if_torch_changed(stand_in: Any) -> Callable[[Function], Function]:
    """Replaces a function by a safe answer, or by a function of public calls.

    One missing name replaces them all, since a torch that has moved one may have changed others.
    """

    def replacement(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            _warn()
        return stand_in(*arguments) if callable(stand_in) else stand_in

    def decorate(function: Function) -> Function:
        return cast(Function, replacement) if MISSING else function

    return decorate
