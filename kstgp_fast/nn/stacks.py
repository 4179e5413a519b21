"""Reads a model as the modules that it applies in turn."""

from collections.abc import Iterator

from torch import nn

from .._core import hooks
from .network import GPNetwork, KSTNetwork


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module does what this kind's forward does, and nothing else."""
    is_same = type(module).forward is kind.forward and "forward" not in vars(module)
    return is_same and isinstance(module, kind) and not hooks.has_forward_hooks(module)


def stacked_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields each module with its name. Networks and nn.Sequential are taken apart."""
    if is_plain(model, GPNetwork):
        children = {f"layers.{key}": layer for key, layer in model.layers._modules.items()}  # type: ignore[union-attr]
    elif is_plain(model, nn.Sequential) or is_plain(model, KSTNetwork):
        children = model._modules  # named_children would skip a second use.
    else:
        yield name or "the model", model
        return
    for key, child in children.items():
        if child is not None:
            yield from stacked_modules(child, f"{name}.{key}" if name else key)
