"""Describes one of this package's modules in JSON's types, and builds it again."""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from .._core import checks
from ..nn.activation import GPActivation
from ..nn.conv import GPConv1d, GPConv2d, GPConv3d
from ..nn.linear import GPLinear
from ..nn.network import GPNetwork, KSTNetwork, Network
from ..nn.network.config import check_keys
from ..nn.scaler import Scaler

KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (GPLinear, GPActivation, GPConv1d, GPConv2d, GPConv3d, GPNetwork, KSTNetwork)
}
SAVED_KINDS: dict[str, Any] = {**KINDS, "Scaler": Scaler, "Sequential": nn.Sequential}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.FLOAT_DTYPES}


def arguments_of(layer: Any) -> dict[str, Any]:
    """What builds a layer like this one as it is now. A stored state replaces how it started."""
    if isinstance(layer, Network):
        return layer.config()
    kind = next(kind for kind in KINDS.values() if isinstance(layer, kind))
    names = inspect.signature(kind).parameters.keys() - {"init", "device", "dtype"}
    found = {name: getattr(layer, name) for name in sorted(names)}
    return found | {"bias": layer.bias is not None} if "bias" in names else found


def built(kind: Any, arguments: Any, **placement: Any) -> nn.Module:
    make = kind.from_config if issubclass(kind, Network) else lambda own, **at: kind(**own, **at)
    layer: nn.Module = make(arguments, **placement)
    return layer


def _first_layer(module: nn.Module) -> Any:
    return module.layers[0] if isinstance(module, Network) else module


def describe(module: Any, name: str = "") -> dict[str, Any]:
    """The module's `network`, `config` and `input_columns`, as a file's header has them."""
    kind = next((kind for kind in SAVED_KINDS.values() if isinstance(module, kind)), None)
    if kind is None or type(module).forward is not kind.forward:
        raise TypeError(
            "save takes a KSTNetwork, a GPNetwork, a layer of curves, a Scaler or an nn.Sequential "
            f"of those; got {type(module).__name__}{name and f' in {name}'}. Other models have "
            "state_dict()"
        )
    config: dict[str, Any]
    if kind is nn.Sequential:
        prefix = name and f"{name}."
        config = {key: describe(child, prefix + key) for key, child in module._modules.items()}
    elif kind is Scaler:  # It keeps its own dtype, since a column may need float64.
        config = {
            "num_features": module.num_features,
            "dtype": str(module.limit.dtype).removeprefix("torch."),
        }
    else:
        config = arguments_of(module)
    columns = getattr(_first_layer(module), "input_columns", None)
    return {"network": kind.__name__, "config": config, "input_columns": columns}


def outline(description: Any, dtype: torch.dtype) -> nn.Module:
    """Builds what `describe` describes on the meta device. A damaged description raises."""
    check_keys("a module's description", description, ("network", "config", "input_columns"))
    checks.option("its network", description["network"], SAVED_KINDS)
    kind, config = SAVED_KINDS[description["network"]], description["config"]
    if not isinstance(config, dict):
        raise TypeError(f"config must be a dict; got {type(config).__name__}")
    if kind is nn.Sequential:
        return nn.Sequential(OrderedDict((key, outline(own, dtype)) for key, own in config.items()))
    if kind is Scaler:
        check_keys("a Scaler's config", config, ("num_features", "dtype"))
        checks.option("a Scaler's dtype", config["dtype"], ("float32", "float64"))
        return Scaler.unfitted(config["num_features"], DTYPES[config["dtype"]])
    module = built(kind, config, device="meta", dtype=dtype)
    if (columns := description["input_columns"]) is not None:
        count = getattr(first := _first_layer(module), "in_features", 0)
        if not isinstance(columns, list | tuple) or len(columns) != count:
            raise ValueError(f"its input_columns must be a list of {count} integers")
        first.input_columns = tuple(checks.integer("an input column", c, least=0) for c in columns)
    return module
