"""Initialises the layers of a model for which its checkpoint had no values."""

from typing import Any

from torch import nn

from ..nn.base import CurveModule, check_model


def initialize_missing(model: nn.Module) -> list[str]:
    """Starts afresh each layer of curves that was built on the meta device and never loaded.

    Hugging Face's ``from_pretrained`` leaves such layers where a checkpoint lacks them, as it lacks
    a new head. Layers that were loaded stay as they are.

    Args:
        model: any module.

    Returns:
        The names of the layers that were initialised.

    Example:
        >>> head = kg.GPLinear(4, 2, device="meta").to_empty(device="cpu")
        >>> kg.initialize_missing(nn.Sequential(kg.GPLinear(3, 4), head))
        ['1']
    """
    check_model(model)
    missing = {
        name: tensors
        for name, layer in model.named_modules()
        if isinstance(layer, CurveModule) and layer._was_on_meta
        if (tensors := layer.missing_tensors())
    }
    for name, tensors in missing.items():
        if "control_y" not in tensors and tensors != ["bias"]:
            raise ValueError(
                f"{name or 'the layer'} was loaded without its {', '.join(tensors)}, and starting "
                "afresh would lose its curves. Build it with the options that it was saved with."
            )
    for name, tensors in missing.items():
        found: Any = model.get_submodule(name)
        if tensors == ["bias"]:
            nn.init.zeros_(found.bias)
        else:
            found.reset_parameters()
    return list(missing)
