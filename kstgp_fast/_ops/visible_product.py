"""A tied layer on a GPU under torch.compile: the features' operator, and torch's own product.

The compiler can then tune that product, and fuse what follows into it. A CPU keeps its fused pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._core import checks, torch_private
from .._core.curves import Patches
from ..backends import tied_product
from ..backends.gpu import product
from . import dispatch
from .features import FEATURES, FeatureOperands, FeatureOptions
from .layer import LAYER, LayerOperands, LayerOptions

DEVICE_TYPES = ("cuda",)


def serves(x: Tensor, parameters: Sequence[Tensor | None], options: LayerOptions) -> bool:
    """Whether `layer` may take the call. Any other stays one operator, as in an exported graph."""
    if not (isinstance(x, Tensor) and x.device.type in DEVICE_TYPES) or options.dim is not None:
        return False
    if torch_private.is_exporting() or torch_private.in_transform([x]):
        return False
    if options.members or (options.patches and Patches(*options.patches).groups > 1):
        return False
    control_x, control_y, *kernel = parameters
    if control_y is None or control_y.dim() != 3 or len(control_y) < 2 or not x.numel():
        return False
    # The kernel's gradients need the layer's own backward, which takes the line out of them.
    inputs = control_y.shape[1]
    is_fixed = all(t is None or (t.shape == (1, inputs) and not t.requires_grad) for t in kernel)
    return is_fixed and control_x is not None and control_x.shape == (1, *control_y.shape[1:])


def layer(operands: LayerOperands, options: LayerOptions) -> Tensor:
    plan, x = LAYER.check(operands, options), operands.x
    dtype = checks.compute_dtype(x.dtype)
    control_x, control_y, *kernel, bias = (t if t is None else t.to(dtype) for t in operands[1:])
    assert control_y is not None
    (outputs, inputs, points), weights = control_y.shape, options.gain * control_y
    if tied_product.feature_count(points, options.mean) < points:
        middle = weights[..., points // 2]
        weights = tied_product.without_middle(weights) - middle[..., None]
        bias = middle.sum(1) if bias is None else middle.sum(1) + bias
    weights, patches = weights.mT.flatten(1), plan.spec.patches
    of_features = FeatureOptions(options.mean, 0, options.autocast, True)

    def output(samples: Tensor) -> Tensor:
        rows = samples.to(dtype)
        if patches is not None:
            rows = torch.nn.functional.unfold(rows, patches[:2], patches[4:6], 0, patches[2:4]).mT
        tensors = FeatureOperands(rows.reshape(-1, inputs), control_x, *kernel)  # type: ignore[arg-type]
        features = dispatch.call(FEATURES, tensors, of_features)
        return torch.nn.functional.linear(features.flatten(1), weights, bias)

    samples, grid = (x.reshape(-1, inputs), ()) if patches is None else (x, plan.result_shape[2:])
    sample_bytes = weights.shape[1] * (dtype.itemsize if options.autocast == "off" else 2)
    for size in grid:
        sample_bytes *= size
    # As in an eager step, the backward pass makes each chunk's features again.
    chunks = samples.split(max(product.CHUNK_BYTES // sample_bytes, 1))
    y = torch.cat([checkpoint(output, chunk, use_reentrant=False) for chunk in chunks])
    if patches is not None:
        y = y.view(-1, *grid, outputs).movedim(-1, 1).contiguous()
    y = y.view(plan.result_shape)
    return y.to(x.dtype) if options.autocast == "off" else y
