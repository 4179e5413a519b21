"""Exports a model to ONNX, with standard operators only."""

import importlib.util

import torch
from torch import Tensor, nn

from .files import PathLike, replacing
from .freeze import freeze


def export_onnx(
    model: nn.Module, example: Tensor, path: PathLike, *, dynamic_batch: bool = True
) -> None:
    """Writes the frozen form of `model` as one ONNX file, with input ``x`` and output ``y``.

    For a model with other inputs or outputs, call ``torch.onnx.export(kg.freeze(model), ...)``.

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
    frozen = freeze(model)
    with torch.no_grad():
        frozen(example)  # A wrong example gets the layer's own error, not the exporter's.
    if dynamic_batch and len(example) == 1:
        example = torch.cat([example, example])  # The exporter would fix a size of 1.
    with replacing(path) as draft:
        torch.onnx.export(
            frozen,
            (example,),
            draft,
            input_names=["x"],
            output_names=["y"],
            dynamic_shapes=({0: torch.export.Dim("batch")},) if dynamic_batch else None,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
