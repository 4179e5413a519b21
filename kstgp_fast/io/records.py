"""Describes a Hugging Face model's layers of curves in its config, whenever the model is saved.

``from_pretrained`` rebuilds a model from its class and config, which know nothing of a swap or an
edit. Those can be made on any part of a model, and a part cannot reach the config. So the record is
written by ``save_pretrained`` itself, which this module extends once a layer of curves exists.
"""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.activation import WithCurves
from ..nn.base import check_model
from ..nn.form import FormedModule, is_form_key
from ..nn.frozen import FrozenModule
from .layouts import KINDS, arguments_of

KEY, FORMAT = "kstgp_fast", 1
# transformers takes this entry of a config for the name of the weights' file. It refuses this name
# and prints it, also in a program that never imports this package.
REFUSAL = {
    "transformers_weights": "this model has layers of curves, so load it with "
    "kstgp_fast.from_pretrained(model_class, path)"
}


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that can have a record, under each of their names."""
    if isinstance(module, WithCurves) or type(module) in KINDS.values():
        if not any(isinstance(inner, FrozenModule) for inner in module.modules()):
            yield name, module
        return
    for child, inner in module._modules.items():  # named_children would skip a second use.
        if inner is not None:
            yield from _layers(inner, f"{name}.{child}" if name else child)


def _record(module: nn.Module, first_name: str) -> dict[str, Any]:
    layer = module.curves if isinstance(module, WithCurves) else module
    return {
        "kind": type(layer).__name__,
        "arguments": arguments_of(layer),
        "beside_original": layer is not module,
        "original_in_place": isinstance(module, WithCurves) and module.inplace,
        "first_name": first_name,  # Records that agree in it are uses of one module.
    }


def _copy_state(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    state.update({key: value.clone() for key, value in state.items() if key.startswith(prefix)})


def _save_each_use_apart(layers: Iterable[nn.Module]) -> None:
    """save_pretrained refuses a tensor that has two names, unless the model's class ties them."""
    for layer, uses in Counter(layers).items():
        if uses > 1 and _copy_state not in layer._state_dict_hooks.values():
            layer.register_state_dict_post_hook(_copy_state)


def _forms(model: nn.Module) -> set[str]:
    return {name for name, _ in model.named_buffers() if is_form_key(name)}


def _as_its_class_builds_it(model: Any) -> nn.Module:
    try:
        with torch.device("meta"), torch.random.fork_rng([]):
            return type(model)(model.config)
    except Exception:  # It needs more than its config, so nothing shows that it builds a layer.
        return nn.Module()


def _write_record(model: Any) -> list[str]:
    vars(model.config).pop(KEY, None)  # Another model may share the config.
    if not any(isinstance(module, FormedModule) for module in model.modules()):
        return []
    layers, plain = dict(_layers(model)), _as_its_class_builds_it(model)
    first_names = {layer: name for name, layer in reversed(layers.items())}
    records = {name: _record(layer, first_names[layer]) for name, layer in layers.items()}
    for name, layer in _layers(plain):
        if records.get(name) == _record(layer, name):
            records[name]["built_by_class"] = True
    needs_loader = not _forms(model) <= _forms(plain)
    setattr(model.config, KEY, {"format": FORMAT, "layers": records, "needs_loader": needs_loader})
    _save_each_use_apart(layers.values())
    return list(layers)


def record_layers(model: nn.Module) -> list[str]:
    """Describes a Hugging Face model's layers of curves in its config, for `from_pretrained`.

    ``save_pretrained`` does this itself. Call it if you save the config and the weights apart.

    Args:
        model: a model of transformers.

    Returns:
        The names of the layers.

    Example:
        >>> kg.record_layers(model)  # doctest: +SKIP
        >>> model.config.save_pretrained("with-curves")  # doctest: +SKIP
    """
    check_model(model)
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise TypeError(f"model must be a model of transformers; got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, FrozenModule):
            raise TypeError(
                f"cannot record {name}, which is frozen: save the model before freezing it"
            )
    extend_transformers()
    return _write_record(model)


def extend_transformers() -> None:
    """Makes transformers record the layers when it saves. It waits until that is imported."""
    if "transformers.modeling_utils" in sys.modules:
        _extend(sys.modules["transformers"])


@functools.cache
def _extend(transformers: Any) -> None:
    save = transformers.PreTrainedModel.save_pretrained
    entries_to_save = transformers.PretrainedConfig.to_diff_dict

    @functools.wraps(save)
    def save_with_record(model: Any, *args: Any, **keywords: Any) -> Any:
        _write_record(model)
        return save(model, *args, **keywords)

    @functools.wraps(entries_to_save)
    def entries_with_refusal(config: Any) -> Any:
        needs_loader = (vars(config).get(KEY) or {}).get("needs_loader")
        return entries_to_save(config) | (REFUSAL if needs_loader else {})

    transformers.PreTrainedModel.save_pretrained = save_with_record
    transformers.PretrainedConfig.to_diff_dict = entries_with_refusal
