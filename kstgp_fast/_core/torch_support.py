"""Finds out which of the private names in torch_private.py this torch lacks."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = {
    "torch._C": """_are_functorch_transforms_active _functorch.get_interpreter_stack _is_tracing
        _len_torch_dispatch_stack _get_dispatch_stack_at _dispatch_tls_is_dispatch_key_included
        _will_engine_execute_node _is_any_autocast_enabled
        _dynamo.eval_frame.set_code_exec_strategy""",
    "torch.autograd.forward_ad": "_current_level _set_fwd_grad_enabled",
    "torch.compiler": "_is_exporting_flag",
}
# These are the values that the calls above take.
_ARGUMENTS = """DispatchKey.PreDispatch _dynamo.eval_frame._FrameExecStrategy
    _dynamo.eval_frame._FrameAction.SKIP"""


def _exists(module: str, name: str) -> bool:
    try:
        pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ImportError):
        return False
    return True


MISSING = [
    f"{module}.{name}"
    for module, names in (*_NAMES.items(), ("torch._C", _ARGUMENTS))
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
