"""Loads a Hugging Face model, and puts its recorded layers in before the weights arrive."""

import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._core import checks
from ..edit.missing import initialize_missing
from ..edit.swap import exchange, leave_fused_paths
from ..nn.activation import WithCurves
from ..nn.base import CurveModule
from ..nn.form import FORM_KEYS
from .files import PathLike
from .layouts import KINDS, built
from .records import FORMAT, KEY, REFUSAL

# These keywords say where a config is. The others are about the model.
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code", "code_revision"),
)


def _recorded(model: Any) -> dict[str, dict[str, Any]]:
    """The records under this model's names. It may have another head than the saved one."""
    record = getattr(model.config, KEY, None) or {"format": FORMAT, "layers": {}}
    if record.get("format") != FORMAT:
        raise ValueError(
            f"the config's record of layers has format {record.get('format')!r}, but this "
            f"kstgp_fast reads format {FORMAT}; a later format needs a later release"
        )
    names, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."
    found = {}
    for saved, layer in record["layers"].items():
        places = [n for n in (saved, saved.removeprefix(prefix), prefix + saved) if n in names]
        if places:
            found[places[0]] = layer
    return found


def _sizes(layer: nn.Module) -> list[torch.Size]:
    return [value.shape for name, value in layer.named_parameters() if name.endswith("control_y")]


def _built(record: dict[str, Any], original: nn.Module) -> nn.Module:
    checks.option("the kind of a recorded layer", record["kind"], KINDS)
    layer: Any = built(KINDS[record["kind"]], record["arguments"])
    if record.get("built_by_class") and _sizes(layer) != _sizes(original):
        return original  # The caller has changed the config, as for a head with more labels.
    if not record["beside_original"]:
        return layer
    return WithCurves(original, layer, record.get("original_in_place", False), base_is_named=True)


def _outline(path: PathLike, options: dict[str, Any]) -> dict[str, Tensor]:
    """The saved tensors on the meta device, which reads only their names and shapes."""
    from transformers.modeling_utils import load_state_dict
    from transformers.utils import cached_file

    def found(name: str) -> Any:
        return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **options)

    for name in ("model.safetensors", "pytorch_model.bin"):
        index = found(f"{name}.index.json")
        names = (
            set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else [name]
        )
        if files := [*filter(None, map(found, names))]:
            return {
                k: t
                for file in files
                for k, t in load_state_dict(file, map_location="meta").items()
            }
    return {}


def _follow_forms(model: Any, outline: dict[str, Tensor]) -> None:
    """Before version 0.2 a config need not record the layers that the class builds itself."""
    base = f"{model.base_model_prefix}."
    for name, module in model.named_modules():
        prefixes = (f"{name}.", f"{name}.".removeprefix(base), f"{base}{name}.")
        saved = [prefix for prefix in prefixes if f"{prefix}control_y" in outline]
        if isinstance(module, CurveModule) and saved and module.follow(outline, saved[0]):
            module._form_without_record = {**module._form_without_record, "kernel": module.kernel}


def _with_layers(kind: Any, outline: Callable[[], dict[str, Tensor]]) -> Any:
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
        unrecorded = not getattr(model.config, KEY, None)
        if unrecorded and any(isinstance(module, CurveModule) for module in model.modules()):
            _follow_forms(model, outline())

    def initialize_weights(model: Any) -> None:
        # A model's own initialisation may reach for the weight of a module that was swapped.
        layers = exchange(model, originals)
        kind.initialize_weights(model)
        exchange(model, layers)

    members: dict[str, Any] = {"__init__": build, "initialize_weights": initialize_weights}
    # Earlier releases saved no record of a layer's form, and transformers would report that.
    ignored = [*(kind._keys_to_ignore_on_load_missing or ()), FORM_KEYS.pattern]
    members["_keys_to_ignore_on_load_missing"] = ignored
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def from_pretrained(kind: Any, path: PathLike, **options: Any) -> Any:
    """Does what ``kind.from_pretrained`` does, for a model with layers of curves.

    The layers that the config records are put back. A layer that the class builds itself,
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
    from transformers import AutoConfig, PretrainedConfig

    config, hub = (
        options.get("config") or path,
        {k: options[k] for k in _HUB_OPTIONS if k in options},
    )
    if isinstance(config, PretrainedConfig):
        options["config"] = config = copy.deepcopy(config)
        if REFUSAL.items() <= vars(config).items():
            config.update(dict.fromkeys(REFUSAL))
    elif REFUSAL.items() <= PretrainedConfig.get_config_dict(config, **hub)[0].items():
        options |= dict.fromkeys(REFUSAL)
    if not issubclass(kind, nn.Module):
        if not isinstance(config, PretrainedConfig):
            config = AutoConfig.from_pretrained(config, **hub)
        trust = {key: options[key] for key in hub.keys() & {"trust_remote_code", "code_revision"}}
        with torch.device("meta"):
            kind = type(cast(Any, kind).from_config(copy.deepcopy(config), **trust))
    wants_report = options.pop("output_loading_info", False)
    of_files = {key: value for key, value in hub.items() if "code" not in key}
    rebuilding = _with_layers(kind, functools.partial(_outline, path, of_files))
    model, report = rebuilding.from_pretrained(path, output_loading_info=True, **options)
    model.__class__ = kind
    curve_keys = (".control_y", ".curves")  # The second is a frozen layer's.
    if dropped := sorted(key for key in report["unexpected_keys"] if key.endswith(curve_keys)):
        raise ValueError(
            f"{path} has curves for which the model has no layer, such as {dropped[0]}. Save it "
            "with save_pretrained before freezing it, and load it with the same head."
        )
    layers = [*map(model.get_submodule, _recorded(model))]
    recorded = {inner for layer in layers for inner in layer.modules()}
    lost = [name for name in initialize_missing(model) if model.get_submodule(name) in recorded]
    if lost and not options.get("ignore_mismatched_sizes"):
        raise ValueError(f"{path} records the layer {lost[0]}, but has no values for it")
    return (model, report) if wants_report else model
