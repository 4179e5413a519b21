"""Converts a GPLinear's architecture to JSON's types, and back."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

import torch

from ..._core import checks
from ..initial import CurveInit
from ..linear import GPLinear

_FLAGS = ("bias", "tied", "learn_kernel")
_KEYS = ("in_features", "out_features", "num_points", "domain", "mean", "method", "gain", "init")


def layer_config(name: str, layer: object) -> dict[str, Any]:
    """Returns the arguments that would build a layer like this one as it is now."""
    if not isinstance(layer, GPLinear):
        raise TypeError(f"{name} must be a GPLinear to have a config; got {type(layer).__name__}")
    out_features, in_features, num_points = layer.control_y.shape
    return {
        "in_features": in_features,
        "out_features": out_features,
        "num_points": num_points,
        "bias": layer.bias is not None,
        "domain": [float(end) for end in layer.domain],
        "mean": layer.mean,
        "kernel": layer.kernel,
        "tied": bool(layer.tied),
        "learn_kernel": bool(layer.learn_kernel),
        "method": layer.method,
        "gain": float(layer.gain),
        "init": {
            "scale": float(layer.init.scale),
            "slope_sd": float(layer.init.slope_sd),
            "points": layer.init.points,
        },
    }


def planned_layer(arguments: Mapping[str, Any], dtype: torch.dtype | None = None) -> GPLinear:
    """Builds the layer on the meta device, which checks its arguments and allocates nothing."""
    return GPLinear(**arguments, device="meta", dtype=dtype)


def check_keys(
    name: str, config: object, keys: Collection[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(config, Mapping):
        raise TypeError(f"{name} must be a dict; got {type(config).__name__}")
    if missing := [key for key in keys if key not in config]:
        raise ValueError(f"{name} lacks the keys {missing}")
    if unknown := [key for key in config if key not in keys and key not in optional]:
        raise ValueError(f"{name} has the unknown keys {unknown}")


def layer_arguments(name: str, config: Any) -> dict[str, Any]:
    """Checks a `layer_config`, and turns it back into GPLinear's arguments."""
    check_keys(name, config, (*_KEYS, *_FLAGS), optional=("kernel",))
    check_keys(f"{name}['init']", config["init"], [field.name for field in fields(CurveInit)])
    try:
        for flag in _FLAGS:
            if not isinstance(config[flag], bool):
                raise TypeError(f"{flag} must be true or false; got {config[flag]!r}")
        checks.real("gain", config["gain"])
        # A stored config without a kernel is of a fitted layer.
        arguments = {"kernel": "fitted", **config, "init": CurveInit(**config["init"])}
        planned_layer(arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    return arguments
