"""`jet` gives a stack's derivatives along its inputs, in one pass forward."""

import torch
from torch import Tensor, nn

from .._core import checks, torch_private
from .._ops import jets
from .._ops.jets import Jet
from .._ops.layer import LayerOptions
from ..backends.tied_product import without_autocast
from .activation import GPActivation
from .base import check_model
from .linear import GPLinear
from .scaler import Scaler
from .stacks import is_plain, stacked_modules


def _through_curves(layer: GPLinear, carried: Jet) -> Jet:
    found = jets.summed(carried, layer.call_parameters(), layer.call_options())
    return found if layer.bias is None else found._replace(value=found.value + layer.bias)


def _through_activation(layer: GPActivation, carried: Jet) -> Jet:
    if layer.num_features > 1 and layer.dim not in (1, -1):
        raise ValueError(f"jet needs a GPActivation's channels in x's columns; got dim={layer.dim}")
    options = LayerOptions(layer.mean, "exact", 1.0, base=layer.base or "none")
    return jets.channels(carried, layer.channel_parameters(), options)


def _through_linear(layer: nn.Linear, carried: Jet) -> Jet:
    x, first, second = carried
    weight, bias = (t if t is None else t.to(x.dtype) for t in (layer.weight, layer.bias))
    value = nn.functional.linear(x, weight, bias)
    if carried.is_mixed and first is not None and second is not None:
        return Jet(value, first @ weight.T, second @ weight.T)
    slopes = weight.T[:, None].expand(-1, len(x), -1)
    return carried.through_each(value, slopes, torch.zeros_like(slopes))


def _through_scaler(scaler: Scaler, carried: Jet) -> Jet:
    return carried.through(*scaler.derivatives(carried.value))


_RULES = {
    GPLinear: _through_curves,
    GPActivation: _through_activation,
    nn.Linear: _through_linear,
    Scaler: _through_scaler,
}


@torch_private.never_compiled
def jet(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Computes a model's value, and its first and second derivatives along each input.

    It gives what nested calls of ``torch.autograd.grad`` do, in far fewer operations. All three
    results can be differentiated, for the parameters and for x.

    Args:
        model: a GPLinear, GPActivation, Scaler or nn.Linear, or a GPNetwork, KSTNetwork or
            nn.Sequential of those.
        x: the rows, ``(rows, inputs)``.

    Returns:
        The value, ``(rows, outputs)``, and the two derivatives, ``(rows, outputs, inputs)``. The
        second has no mixed derivatives, so its sum over the inputs is the Laplacian.

    Example:
        >>> value, first, second = kg.jet(kg.GPNetwork([2, 8, 1]), torch.rand(5, 2))
        >>> second.sum(2).shape
        torch.Size([5, 1])
    """
    check_model(model)
    checks.float_tensor("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have shape (rows, inputs); got {tuple(x.shape)}")
    carried = Jet(x.to(checks.compute_dtype(x.dtype)))
    with without_autocast(x):  # Second derivatives would keep little in 16 bits.
        for name, module in stacked_modules(model):
            kind = next((kind for kind in _RULES if is_plain(module, kind)), None)
            if kind is None:
                raise TypeError(
                    f"jet cannot go through {name}, a {type(module).__name__}. It takes GPLinear, "
                    "GPActivation, Scaler and nn.Linear, without forward hooks or another forward."
                )
            carried = _RULES[kind](module, carried)  # type: ignore[operator]
    value, first, second = carried
    if first is None or second is None:
        first, second = torch.ones_like(value), torch.zeros_like(value)
    if not carried.is_mixed:
        first, second = (torch.diag_embed(t, dim1=0, dim2=2) for t in (first, second))
    return value.to(x.dtype), first.movedim(0, 2).to(x.dtype), second.movedim(0, 2).to(x.dtype)
