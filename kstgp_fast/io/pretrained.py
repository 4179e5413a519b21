"""Takes layers of curves through Hugging Face's save_pretrained and from_pretrained.

Those rebuild a model from its class and config, which know nothing of a swap. So the config gets a
record of the layers, and loading puts them in before the weights arrive.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from ..edit.missing import initialize_missing
from ..edit.swap import exchange, leave_fused_paths
from ..nn.activation import GPActivation, WithCurves
from ..nn.base import check_model
from ..nn.conv import GPConv1d, GPConv2d, GPConv3d
from ..nn.linear import GPLinear
from ..nn.network import GPNetwork, KSTNetwork, Network
from .files import PathLike
from .freeze import FrozenModule

_KEY, _FORMAT = "kstgp_fast", 1
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (GPLinear, GPActivation, GPConv1d, GPConv2d, GPConv3d, GPNetwork, KSTNetwork)
}


def _arguments(layer: Any) -> dict[str, Any]:
    """What builds a layer like this one as it is now. The checkpoint replaces how it started."""
    if isinstance(layer, Network):
        return layer.config()
    names = inspect.signature(type(layer)).parameters.keys() - {"init", "device", "dtype"}
    found = {name: getattr(layer, name) for name in sorted(names)}
    return found | {"bias": layer.bias is not None} if "bias" in names else found


def _layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have a record, under each of their names."""
    if isinstance(module, FrozenModule):
        raise TypeError(f"cannot record {name}, which is frozen: save the model before freezing it")
    if isinstance(module, WithCurves) or type(module) in _KINDS.values():
        yield name, module
        return
    for child, inner in module._modules.items():  # named_children would skip a second use.
        if inner is not None:
            yield from _layers(inner, f"{name}.{child}" if name else child)


def _record(module: nn.Module, first_name: str) -> dict[str, Any]:
    layer = module.curves if isinstance(module, WithCurves) else module
    return {
        "kind": type(layer).__name__,
        "arguments": _arguments(layer),
        "beside_original": layer is not module,
        "first_name": first_name,  # Records that agree in it are uses of one module.
    }


def _copy_state(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    state.update({key: value.clone() for key, value in state.items() if key.startswith(prefix)})


def _save_each_use_apart(layers: Iterable[nn.Module]) -> None:
    """save_pretrained refuses a tensor that has two names, unless the model's class ties them."""
    for layer, uses in Counter(layers).items():
        if uses > 1 and _copy_state not in layer._state_dict_hooks.values():
            layer.register_state_dict_post_hook(_copy_state)


def record_layers(model: nn.Module) -> list[str]:
    """Describes a Hugging Face model's layers of curves in its config, for `from_pretrained`.

    ``save_pretrained`` and the Trainer's checkpoints then carry that record. Call it again after an
    edit that changes a layer's shape, such as `refine`.

    Args:
        model: a model of transformers.

    Returns:
        The names of the layers.

    Example:
        >>> kg.swap(model, "*.mlp.act", base="auto")  # doctest: +SKIP
        >>> kg.record_layers(model)  # doctest: +SKIP
        >>> model.save_pretrained("with-curves")  # doctest: +SKIP
    """
    check_model(model)
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise TypeError(f"model must be a model of transformers; got {type(model).__name__}")
    layers = dict(_layers(model))
    first_names = {layer: name for name, layer in reversed(layers.items())}
    records = {name: _record(layer, first_names[layer]) for name, layer in layers.items()}
    setattr(model.config, _KEY, {"format": _FORMAT, "layers": records})
    _save_each_use_apart(layers.values())
    return list(layers)


def _recorded(model: Any) -> dict[str, dict[str, Any]]:
    """The records under this model's names. It may have another head than the saved one."""
    record = getattr(model.config, _KEY, None) or {"format": _FORMAT, "layers": {}}
    if record.get("format") != _FORMAT:
        raise ValueError(
            f"the config's record of layers has format {record.get('format')!r}, but this "
            f"kstgp_fast reads format {_FORMAT}; a later format needs a later release"
        )
    names, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."
    found = {}
    for saved, layer in record["layers"].items():
        places = [n for n in (saved, saved.removeprefix(prefix), prefix + saved) if n in names]
        if places:
            found[places[0]] = layer
    return found


def _built(record: dict[str, Any], original: nn.Module) -> nn.Module:
    checks.option("the kind of a recorded layer", record["kind"], _KINDS)
    kind, arguments = _KINDS[record["kind"]], record["arguments"]
    layer = kind.from_config(arguments) if issubclass(kind, Network) else kind(**arguments)
    return WithCurves(original, layer) if record["beside_original"] else layer


def _with_layers(kind: Any) -> Any:
    """A subclass that builds the recorded layers too. transformers tells models apart by name."""
    originals: dict[str, nn.Module] = {}

    @functools.wraps(kind.__init__)
    def build(model: Any, *args: Any, **keywords: Any) -> None:
        kind.__init__(model, *args, **keywords)
        records = _recorded(model)
        built = {r["first_name"]: _built(r, model.get_submodule(n)) for n, r in records.items()}
        layers = {name: built[record["first_name"]] for name, record in records.items()}
        originals.update(exchange(model, layers))
        leave_fused_paths(model)

    def initialize_weights(model: Any) -> None:
        # A model's own initialisation may reach for the weight of a module that was swapped.
        layers = exchange(model, originals)
        kind.initialize_weights(model)
        exchange(model, layers)

    members = {"__init__": build, "initialize_weights": initialize_weights}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def from_pretrained(kind: Any, path: PathLike, **options: Any) -> Any:
    """Does what ``kind.from_pretrained`` does, for a model with layers of curves.

    The layers that `record_layers` described are put back. A layer that the class builds itself,
    and that the checkpoint lacks, is initialised. Saved curves are never dropped: that raises.

    Args:
        kind: a model class of transformers, or an Auto class.
        path: a folder that ``save_pretrained`` wrote, or a model's name on the Hub.
        options: the keywords of ``kind.from_pretrained``.

    Returns:
        The model.

    Example:
        >>> model = kg.from_pretrained(AutoModelForCausalLM, "with-curves")  # doctest: +SKIP
    """
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise TypeError(f"kind must be a model class of transformers; got {kind!r}")
    if not issubclass(kind, nn.Module):
        kind = _chosen_class(kind, path, options)
    wants_report = options.pop("output_loading_info", False)
    model, report = _with_layers(kind).from_pretrained(path, output_loading_info=True, **options)
    model.__class__ = kind
    curve_keys = (".control_y", ".curves")  # The second is a frozen layer's.
    if dropped := sorted(key for key in report["unexpected_keys"] if key.endswith(curve_keys)):
        raise ValueError(
            f"{path} has curves for which the model has no layer, such as {dropped[0]}. Call "
            "kstgp_fast.record_layers(model) before saving it, do not freeze it, and load it with "
            "the same head."
        )
    layers = [*map(model.get_submodule, _recorded(model))]
    _save_each_use_apart(layers)
    recorded = {inner for layer in layers for inner in layer.modules()}
    lost = [name for name in initialize_missing(model) if model.get_submodule(name) in recorded]
    if lost and not options.get("ignore_mismatched_sizes"):
        raise ValueError(f"{path} records the layer {lost[0]}, but has no values for it")
    return (model, report) if wants_report else model


def _chosen_class(auto_class: Any, path: PathLike, options: dict[str, Any]) -> Any:
    """The class that an Auto class takes for this checkpoint."""
    from transformers import AutoConfig

    trust = {key: value for key, value in options.items() if key == "trust_remote_code"}
    config = options.get("config") or AutoConfig.from_pretrained(path, **options)
    with torch.device("meta"):
        return type(auto_class.from_config(config, **trust))
