"""Makes a layer one node of a torch.fx graph, as torch's own layers are."""

import copy
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core import hooks


def as_leaf(layer: nn.Module, x: Proxy) -> Any:
    """A tracer enters every module from outside torch, so the layer adds its own node."""
    tracer: Any = x.tracer
    if layer is tracer.root:
        # A graph can only call a part of its root. The copy shares the layer's tensors.
        vars(layer)["_leaf"] = copy.copy(layer)
        return tracer.create_proxy("call_module", "_leaf", (x,), {})
    if hooks.has_forward_hooks(layer):
        raise RuntimeError(
            f"torch.fx would run the hooks of {tracer.path_of_module(layer)} twice: register them "
            "after tracing"
        )
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x,), {})
