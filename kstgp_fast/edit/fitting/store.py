"""Writes the fit's layers back into a model's."""

from collections.abc import Sequence

from torch import Tensor

from ..._core.kernels import CAUCHY, FITTED
from ..._core.neurons import Neurons
from ...nn.linear import GPLinear
from .layers import Layer


def _store_layer(layer: GPLinear, fitted: Layer, level: Tensor, scale: float) -> None:
    """Gives the layer the function ``level + scale * fitted``."""
    control_x, _, *kernel = fitted.curves
    values, points = scale * fitted.values, control_x.shape[-1]
    if layer.bias is None:
        values = values + level[:, None, None] / layer.in_features
    else:
        layer.replace_tensor("bias", level)
    if not CAUCHY.allows(kernel[1]):
        layer.change_kernel(FITTED, learned=False)  # Buffers have no bounds.
    positions = control_x.expand(*layer.control_x.shape[:-1], points)
    settings = (setting.to(layer.control_y.dtype) for setting in kernel)
    spacing = control_x[0, :, 1] - control_x[0, :, 0]
    layer.set_curves(Neurons(positions, values / layer.gain, *settings), spacing)


def store(model: Sequence[GPLinear], fitted: Sequence[Layer], level: Tensor, scale: float) -> None:
    """Gives the model the function ``level + scale * fitted``, which is in y's own units."""
    for layer, hidden in zip(model[:-1], fitted[:-1], strict=True):
        _store_layer(layer, hidden, hidden.values.new_zeros(layer.out_features), 1.0)
    _store_layer(model[-1], fitted[-1], level, scale)
