"""Stores a network in one file: an uncompressed NumPy .npz with a JSON header and arrays.

Nothing is pickled, and the zip's checksums cover every byte of the values.
"""

import json
import math
import os
import zipfile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core import checks, memory
from ..nn.base import Device, check_whole
from ..nn.form import is_form_key
from ..nn.scaler import Scaler
from . import layouts
from .files import PathLike, replacing
from .layouts import DTYPES

FILE_KIND = "kstgp_fast.KSTNetwork"  # It marks our files, whichever network they hold.
FILE_FORMAT = 4  # Formats 1 and 2 lack the header's "network", and hold a KSTNetwork.
_HEADER, _HEADER_LIMIT = "header.json", 1 << 24


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """The state without its record of the form, which a file has in its config."""
    return {key: value for key, value in network.state_dict().items() if not is_form_key(key)}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _scalers_tensors(network: nn.Module) -> dict[str, Tensor]:
    """These keep their own dtype. All others have the network's."""
    scalers = ((name, m) for name, m in network.named_modules() if isinstance(m, Scaler))
    return {key: t for name, scaler in scalers for key, t in scaler.named_buffers(name)}


def _stored_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype("<f4" if dtype == torch.bfloat16 else f"<f{dtype.itemsize}")  # NumPy lacks it.


def _check_header_size(size: int) -> None:
    if size > _HEADER_LIMIT:
        raise ValueError(f"a file's header may have {_HEADER_LIMIT:,} bytes; got {size:,}")


def save(network: nn.Module, path: PathLike) -> None:
    """Writes a network's architecture and values to one file, without pickles.

    Args:
        network: a GPNetwork, a KSTNetwork, a layer of curves, a Scaler or an nn.Sequential of
            those. Other models have ``state_dict()``.
        path: the file to write. If the save fails, an older file stays whole.

    Example:
        >>> kg.save(kg.KSTNetwork(3), "network.npz")
    """
    description = layouts.describe(network)
    check_whole("save", network)
    tensors, own_dtypes = _tensors(network), _scalers_tensors(network)
    if len(dict(network.named_modules())) < len(
        dict(network.named_modules(remove_duplicate=False))
    ):
        raise ValueError("the network uses a module twice, which a file would make into two")
    if _shapes(_tensors(layouts.outline(description, torch.float64))) != _shapes(tensors):
        raise ValueError("the network's tensors are not those of its config, so it would not load")
    dtypes = {
        str(t.dtype).removeprefix("torch.") for key, t in tensors.items() if key not in own_dtypes
    }
    if len(dtypes) > 1 or not dtypes <= DTYPES.keys():
        raise TypeError(f"the network must have one floating dtype; got {sorted(dtypes)}")
    header = {
        "kind": FILE_KIND,
        "format": FILE_FORMAT,
        "dtype": min(dtypes, default="float32"),
        **description,
    }
    text = json.dumps(header)
    _check_header_size(len(text))
    with replacing(path) as draft, zipfile.ZipFile(draft, "x") as archive:
        # A ZipInfo has a fixed date, so equal networks give equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, tensor in tensors.items():
            values = (
                (tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
                .cpu()
                .contiguous()
                .numpy()
            )
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                stored = values.astype(_stored_dtype(tensor.dtype), copy=False)
                np.lib.format.write_array(member, stored, (1, 0), allow_pickle=False)


def load(path: PathLike, *, device: Device = None, dtype: torch.dtype | None = None) -> Any:
    """Reads a network that `save` wrote.

    Args:
        path: the file to read.
        device: where the network goes. The default is the CPU.
        dtype: the network's dtype. The default is the one that it was saved in.

    Returns:
        A new module of the kind that was saved.

    Example:
        >>> kg.save(kg.KSTNetwork(3), "network.npz")
        >>> kg.load("network.npz", dtype=torch.float64).inner.control_y.dtype
        torch.float64
    """
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    target = checks.usable_device("cpu" if device is None else device)
    with open(os.fspath(path), "rb") as file:
        try:
            return _read(file, target, dtype)
        except (zipfile.BadZipFile, EOFError, NotImplementedError, OSError) as error:
            raise ValueError(
                f"cannot load {path}: it is truncated, damaged or not a saved network ({error})"
            ) from None
        except (ValueError, TypeError, KeyError, RuntimeError, OverflowError) as error:
            raise ValueError(f"cannot load {path}: {error}") from None


def _read(file: IO[bytes], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    with zipfile.ZipFile(file) as archive:
        header = _header(archive)
        # Uncompressed members cannot ask for more memory than the file has bytes.
        size = os.fstat(file.fileno()).st_size
        if sum(member.file_size for member in archive.infolist()) > size:
            raise ValueError("it is compressed, or claims more data than it holds")
        dtype = dtype or DTYPES[header["dtype"]]
        network = layouts.outline(
            {key: header[key] for key in ("network", "config", "input_columns")}, dtype
        )
        shapes = _shapes(_tensors(network))
        if odd := {_HEADER, *(f"{name}.npy" for name in shapes)} ^ set(archive.namelist()):
            raise ValueError(f"its arrays are not those of its config; see {sorted(odd)[:5]}")
        stored = _stored_dtype(DTYPES[header["dtype"]])
        # Arrays are converted one at a time. The file's size bounds what a false header claims.
        counts = [min(shape.numel(), size // stored.itemsize) for shape in shapes.values()]
        as_stored = device.type == "cpu" and dtype.itemsize == stored.itemsize
        read = 0 if as_stored else max(counts) * stored.itemsize
        if device.type != "cpu" and dtype.itemsize != stored.itemsize:
            read += max(counts) * dtype.itemsize
        memory.require_to_build("the network", sum(counts) * dtype.itemsize, read, device)
        state, own_dtypes = {}, _scalers_tensors(network)
        for name, shape in shapes.items():
            own = own_dtypes[name].dtype if name in own_dtypes else None
            values = _array(archive, f"{name}.npy", shape, _stored_dtype(own) if own else stored)
            state[name] = values.to(own or dtype).to(device)  # In this order: MPS has no float64.
    network.load_state_dict(state, assign=True)
    return network


def _header(archive: zipfile.ZipFile) -> dict[str, Any]:
    header = None
    if _HEADER in archive.namelist():
        _check_header_size(archive.getinfo(_HEADER).file_size)
        with archive.open(_HEADER) as member:
            try:
                header = json.loads(member.read(_HEADER_LIMIT))
            except ValueError:
                raise ValueError("its header is not JSON") from None
    if not isinstance(header, dict) or header.get("kind") != FILE_KIND:
        raise ValueError("it is not a file that kstgp_fast.save wrote")
    if (found := checks.integer("its format", header.get("format"))) > FILE_FORMAT:
        raise ValueError(
            f"it has format {found}, but this kstgp_fast reads up to format {FILE_FORMAT}; "
            "upgrade kstgp_fast"
        )
    if missing := {"dtype", "config", "input_columns"} - header.keys():
        raise ValueError(f"its header lacks {sorted(missing)}")
    checks.option("its dtype", header["dtype"], DTYPES)
    header.setdefault("network", "KSTNetwork")
    return header


def _array(archive: zipfile.ZipFile, name: str, shape: torch.Size, dtype: np.dtype) -> Tensor:
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError(f"{name} is not in version 1.0 of numpy's format")
        found = np.lib.format.read_array_header_1_0(member)
        size = archive.getinfo(name).file_size - member.tell()
        if found != (shape, False, dtype) or size != math.prod(shape) * dtype.itemsize:
            raise ValueError(
                f"{name} must be {dtype} of shape {tuple(shape)}; it has {size} bytes that claim "
                f"to be {found[2]} of shape {found[0]}"
            )
        member.seek(0)
        values = np.lib.format.read_array(member, allow_pickle=False)
    return torch.from_numpy(values.astype(dtype.newbyteorder("="), copy=False))
