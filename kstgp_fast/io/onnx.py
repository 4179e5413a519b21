"""Exports a model to ONNX, with standard operators only."""

import importlib.util
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.frozen import FrozenConv, FrozenLinear, freeze
from .files import PathLike, check_replaceable, replacing
from .series import MOST_HARMONICS, SeriesLayer, series_of

# An ONNX file holds at most 2 GB. Above this size torch itself moves the values out of it.
SINGLE_FILE_BYTES = 1536 << 20


def _in_series(name: str, module: nn.Module) -> nn.Module:
    """The module, or the series that takes its place."""
    if not isinstance(module, FrozenLinear | FrozenConv):
        for child, inner in module._modules.items():  # named_children would skip a second use.
            if inner is not None:
                setattr(module, child, _in_series(f"{name}.{child}" if name else child, inner))
        return module
    # The series has float32's precision, and a tied layer is features and a product already.
    if module.tied or not module.kind.is_rational or module.curves.dtype != torch.float32:
        return module
    if (series := series_of(module.curves)) is not None:
        return SeriesLayer(module, series).eval()
    warnings.warn(
        f"{name or 'the layer'} is exported curve by curve, which runs far more slowly: a series "
        f"of {MOST_HARMONICS} harmonics cannot hold curves that are this sharp",
        RuntimeWarning,
        stacklevel=2,
    )
    return module


def exportable(model: nn.Module) -> nn.Module:
    """Freezes a model into the form that runs fastest without this package's kernels.

    It is `freeze`'s copy, except that an untied float32 Cauchy layer becomes features and a matrix
    product. Give it to ``torch.onnx.export`` or ``torch.export.export``.

    Args:
        model: any module.

    Returns:
        The copy.

    Example:
        >>> layer, x = kg.GPLinear(5, 3, tied=False), torch.rand(8, 5)
        >>> torch.testing.assert_close(kg.exportable(layer)(x), layer(x))
    """
    return _in_series("", freeze(model))


def _save(program: Any, path: PathLike) -> None:
    values = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(value.nbytes for value in values) <= SINGLE_FILE_BYTES:
        with replacing(path) as draft:
            program.save(draft, external_data=False)
        return
    # The graph names its data file, so both are written under their final names elsewhere.
    with replacing(path) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as folder:
        written = Path(folder, Path(path).name)
        program.save(written, external_data=True)
        written.replace(draft)
        with replacing(f"{path}.data") as data_draft:
            Path(f"{written}.data").replace(data_draft)


def export_onnx(
    model: nn.Module, example: Tensor, path: PathLike, *, dynamic_batch: bool = True
) -> None:
    """Writes the frozen form of `model` as an ONNX file, with input ``x`` and output ``y``.

    Values of over 1.5 GB go to a second file, whose name ends in ``.data``. For a model with other
    inputs or outputs, call ``torch.onnx.export(kg.exportable(model), ...)``.

    Args:
        model: a module that maps one tensor to one tensor.
        example: an input of the model.
        path: the file to write. If the export fails, an older file stays whole.
        dynamic_batch: whether the input's first dimension may have any size in the file.

    Example:
        >>> kg.export_onnx(kg.GPLinear(3, 2), torch.rand(4, 3), "layer.onnx")  # doctest: +SKIP
    """
    if not isinstance(example, Tensor):
        raise TypeError(f"example must be a tensor; got {type(example).__name__}")
    if dynamic_batch and (example.dim() < 2 or len(example) == 0):
        raise ValueError(f"example must be a batch of inputs; got shape {tuple(example.shape)}")
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"export_onnx needs {package}: pip install 'kstgp_fast[onnx]'")
    check_replaceable(path)
    frozen = freeze(model)
    with torch.no_grad():
        frozen(example)  # A wrong example gets the layer's own error, not the exporter's.
    if dynamic_batch and len(example) == 1:
        example = torch.cat([example, example])  # The exporter would fix a size of 1.
    program = torch.onnx.export(
        _in_series("", frozen),
        (example,),
        input_names=["x"],
        output_names=["y"],
        dynamic_shapes=({0: torch.export.Dim("batch")},) if dynamic_batch else None,
        dynamo=True,
        verbose=False,
    )
    _save(program, path)
