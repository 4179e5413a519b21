"""Keeps torch.distributed.checkpoint's checkpoints in a folder. Each is whole or absent."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.stateful import Stateful
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._core import checks
from ..io.files import PathLike
from ..nn.activation import WithCurves
from ..nn.base import check_model
from ..nn.form import FormedModule, is_form_key
from ..nn.network import KSTNetwork

_MANIFEST, _FORMAT = "manifest.json", 1
_UNFINISHED = "unfinished"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# These change a network's function without changing the shape of any tensor.
_MUST_MATCH = ("in_features", "out_features", "num_points", "bias", "mean", "tied", "gain")


def latest_step(folder: PathLike) -> int | None:
    """Finds the newest checkpoint in a folder.

    Args:
        folder: the folder of checkpoints, which need not exist.

    Returns:
        The checkpoint's step, or None if there is no checkpoint.

    Example:
        >>> kg.distributed.latest_step("no-such-run") is None
        True
    """
    return max(_steps(folder), default=None)


def saved_config(folder: PathLike, module: str = "") -> dict[str, Any]:
    """Reads a network's architecture from the newest checkpoint.

    Use it to resume a network that grew during its run.

    Args:
        folder: the folder of checkpoints.
        module: the KSTNetwork's name in the saved model. The default is the model itself.

    Returns:
        The config, which ``KSTNetwork.from_config`` takes.

    Example:
        >>> kg.distributed.save_checkpoint("grown-run", 1, kg.KSTNetwork(3, repetitions=4))
        >>> kg.KSTNetwork.from_config(kg.distributed.saved_config("grown-run")).repetitions
        4
    """
    if (step := latest_step(folder)) is None:
        raise ValueError(f"{folder} has no checkpoint")
    networks = _manifest(_path(folder, step))["networks"]
    checks.option("module", module, networks)
    config: dict[str, Any] = networks[module]
    return config


def save_checkpoint(
    folder: PathLike,
    step: int,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
    keep: int | None = 2,
) -> None:
    """Writes a checkpoint. Every rank calls this and writes its own shards.

    Args:
        folder: a folder that all ranks see.
        step: the checkpoint's number, which must be above that of the newest one.
        model: any module, sharded or not.
        optimizer: the model's optimizer, if its state should be saved too.
        extra: other objects with ``state_dict`` and ``load_state_dict``, such as a scheduler.
        keep: how many checkpoints remain afterwards. None keeps all.

    Example:
        >>> kg.distributed.save_checkpoint("saved-run", 10, kg.KSTNetwork(3))
        >>> kg.distributed.latest_step("saved-run")
        10
    """
    step = checks.integer("step", step, least=0)
    keep = None if keep is None else checks.integer("keep", keep)
    _check_objects(model, optimizer, extra)
    if (latest := latest_step(folder)) is not None and latest >= step:
        raise ValueError(f"step must be above {latest}, the newest in {folder}; got {step}")
    unfinished = Path(folder, _UNFINISHED)
    manifest = {
        "format": _FORMAT,
        "networks": _configs(model),
        "optimizer_state": optimizer is not None and bool(optimizer.state),
    }

    def finish() -> None:
        manifest["files"] = {file.name: file.stat().st_size for file in unfinished.iterdir()}
        with open(unfinished / _MANIFEST, "w") as file:
            json.dump(manifest, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(_path(folder, step))
        for old in _steps(folder)[:-keep] if keep else ():
            shutil.rmtree(_path(folder, old))

    _on_first_rank(lambda: shutil.rmtree(unfinished, ignore_errors=True))
    state = _state(model, optimizer, extra, bool(manifest["optimizer_state"]))
    with _ordinary_errors(OSError, f"cannot write a checkpoint in {folder}"):
        dcp.save(state, checkpoint_id=unfinished)
    _on_first_rank(finish)


def load_checkpoint(
    folder: PathLike,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
) -> int | None:
    """Loads the newest checkpoint in place. Every rank calls this.

    The number of ranks and the kind of parallelism may differ from the saving run's. torch's format
    contains pickles, so load only checkpoints that you trust.

    Args:
        folder: the folder of checkpoints.
        model, optimizer, extra: the objects to load into, as `save_checkpoint` takes them.

    Returns:
        The checkpoint's step, or None if there is no checkpoint.

    Example:
        >>> kg.distributed.save_checkpoint("resumed-run", 10, kg.KSTNetwork(3))
        >>> kg.distributed.load_checkpoint("resumed-run", kg.KSTNetwork(3))
        10
    """
    _check_objects(model, optimizer, extra)
    if (step := latest_step(folder)) is None:
        return None
    path = _path(folder, step)
    manifest = _manifest(path)
    for name, size in manifest["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise ValueError(f"{path / name} is missing or cut short; it had {size} bytes")
    saved_keys = _follow_forms(path, model)
    _check_architecture(path, manifest["networks"], _configs(model))

    if optimizer is not None:
        optimizer.zero_grad()  # With gradients present, torch would not create state to load into.
    state = _state(model, optimizer, extra, manifest["optimizer_state"])
    # Earlier releases saved no record of a layer's form.
    unsaved = [key for key in state["model"] if is_form_key(key) and key not in saved_keys]
    records = {key: state["model"].pop(key) for key in unsaved}
    with _ordinary_errors(ValueError, f"{path} does not fit this model and optimizer"):
        dcp.load(state, checkpoint_id=path)
    states.set_model_state_dict(model, state["model"] | records)
    if optimizer is not None:
        states.set_optimizer_state_dict(model, optimizer, state["optimizer"])
    for name, stateful in (extra or {}).items():
        stateful.load_state_dict(state["extra"][name])
    return step


def _path(folder: PathLike, step: int) -> Path:
    return Path(folder, f"step-{step:09d}")


def _steps(folder: PathLike) -> list[int]:
    names = os.listdir(folder) if os.path.exists(folder) else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{9,}", name))


def _manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / _MANIFEST).read_text())
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has no readable {_MANIFEST}: {error}") from None
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version}, but this version reads format {_FORMAT}")
    if missing := {"networks", "optimizer_state", "files"} - manifest.keys():
        raise ValueError(f"{path / _MANIFEST} lacks {sorted(missing)}")
    return manifest


def _check_objects(model: nn.Module, optimizer: object, extra: Mapping[str, object] | None) -> None:
    check_model(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model is on the meta device: call shard_units or to_empty first")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer; got {type(optimizer).__name__}")
    for name, value in (extra or {}).items():
        if not isinstance(value, Stateful):
            raise TypeError(
                f"extra[{name!r}] must have state_dict and load_state_dict; "
                f"got {type(value).__name__}"
            )


def _saved_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module with the prefix of its keys in a checkpoint, which leaves out wrappers."""
    yield prefix, module
    for name, inner in module._modules.items():  # named_children would skip a second use.
        is_wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
        if inner is not None:
            yield from _saved_modules(inner, prefix if is_wrapped else f"{prefix}{name}.")


def _configs(model: nn.Module) -> dict[str, dict[str, Any]]:
    modules = _saved_modules(model)
    return {prefix[:-1]: m.config() for prefix, m in modules if isinstance(m, KSTNetwork)}


def _follow_forms(path: Path, model: nn.Module) -> set[str]:
    """Gives each layer the form that it was saved in, and returns the saved model's keys.

    torch loads only the keys that a model has, in place, so this has to come first.
    """
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    outline = {
        key.removeprefix("model."): torch.empty(e.size, dtype=e.properties.dtype, device="meta")
        for key, e in entries.items()
        if key.startswith("model.") and isinstance(e, dcp.TensorStorageMetadata)
    }
    for prefix, module in _saved_modules(model):
        if isinstance(module, WithCurves):
            module.follow(outline, prefix)
        if isinstance(module, FormedModule):
            module.follow(outline, prefix)
    return set(outline)


def _check_architecture(path: Path, saved: dict[str, Any], live: dict[str, Any]) -> None:
    for name in saved.keys() & live.keys():
        for layer in ("inner", "outer"):
            for key in _MUST_MATCH:
                if (was := saved[name][layer][key]) != (now := live[name][layer][key]):
                    raise ValueError(
                        f"{path} has {layer}.{key} = {was!r}, but the model has {now!r}. Build it "
                        f"with KSTNetwork.from_config(saved_config(folder, {name!r}))."
                    )


def _state(
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Mapping[str, Stateful] | None,
    optimizer_state: bool,
) -> dict[str, Any]:
    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    state["extra"] = {name: stateful.state_dict() for name, stateful in (extra or {}).items()}
    if optimizer is not None:
        unused = not optimizer.state
        state["optimizer"] = states.get_optimizer_state_dict(model, optimizer)
        if unused:
            optimizer.state.clear()  # torch made it by taking a step, which Adam would count.
        if not optimizer_state:
            state["optimizer"]["state"] = {}
    return state


def _on_first_rank(action: Callable[[], None]) -> None:
    """Runs the action on the first rank. The other ranks wait for it, and fail if it does."""
    failure: list[OSError | None] = [None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            action()
        except OSError as error:
            failure[0] = error
    if dist.is_initialized():
        dist.barrier()
        dist.broadcast_object_list(failure, src=0)
    if failure[0] is not None:
        raise failure[0]


@contextmanager
def _ordinary_errors(kind: type[Exception], message: str) -> Iterator[None]:
    """Turns torch's CheckpointException, which is no Exception, into one error of `kind`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise kind(f"{message}: {cause}") from error
