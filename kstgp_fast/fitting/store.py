"""Writes the fit's layers back into a model's."""

from collections.abc import Sequence

from torch import Tensor

from .._core.curves import stored_settings
from ..edit import editing
from ..nn.linear import GPLinear
from .layers import Layer


def _store_layer(layer: GPLinear, fitted: Layer, level: Tensor, scale: float) -> None:
    """Gives the layer the function ``level + scale * fitted``."""

    def put(name: str, value: Tensor) -> None:
        # The cast comes before the move, since MPS has no float64.
        editing.replace_tensor(layer, name, value.to(getattr(layer, name).dtype))

    control_x, *kernel = fitted.basis
    values, points = scale * fitted.values, control_x.shape[1]
    if layer.bias is None:
        values = values + level[:, None, None] / layer.in_features
    else:
        put("bias", level)
    if (kernel[1] != 1).any():
        layer.change_kernel("fitted", learned=False)  # Buffers have no bounds.
    put("control_x", control_x.expand(*layer.control_x.shape[:-1], points))
    put("control_y", values / layer.gain)
    put("spacing", control_x[:, 1] - control_x[:, 0])
    for name in stored_settings(layer.kernel):  # set_kernel writes in place, so it gets copies.
        stored = f"raw_{name}" if layer.learn_kernel else name
        put(stored, getattr(layer, stored))
    layer.set_kernel(*(setting.to(layer.control_y.dtype) for setting in kernel))
    layer.num_points = points


def store(model: Sequence[GPLinear], fitted: Sequence[Layer], level: Tensor, scale: float) -> None:
    """Gives the model the function ``level + scale * fitted``, which is in y's own units."""
    for layer, hidden in zip(model[:-1], fitted[:-1], strict=True):
        _store_layer(layer, hidden, hidden.values.new_zeros(layer.out_features), 1.0)
    _store_layer(model[-1], fitted[-1], level, scale)
