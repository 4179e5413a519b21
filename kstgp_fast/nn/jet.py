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


def _with_bias(carried: Jet, bias: Tensor | None) -> Jet:
    if bias is None:
        return carried
    shifts = nn.functional.pad(bias[None, :, None], (0, 0, 0, 0, 0, len(carried.terms) - 1))
    return carried._replace(terms=carried.terms + shifts.to(carried.terms.dtype))


def _through_curves(layer: GPLinear, carried: Jet) -> Jet:
    return _with_bias(
        jets.summed(carried, layer.call_parameters(), layer.call_options()), layer.bias
    )


def _through_activation(layer: GPActivation, carried: Jet) -> Jet:
    if layer.num_features > 1 and layer.dim not in (1, -1):
        raise ValueError(f"jet needs a GPActivation's channels in x's columns; got dim={layer.dim}")
    options = LayerOptions(layer.mean, "exact", 1.0, base=layer.base or "none")
    return jets.channels(carried, layer.channel_parameters(), options)


def _through_linear(layer: nn.Linear, carried: Jet) -> Jet:
    weight, (x, first, second) = layer.weight.to(carried.terms.dtype), carried.parts()
    if len(x) != layer.in_features:
        raise ValueError(f"x must have {layer.in_features} features for {layer}; got {len(x)}")
    if carried.is_mixed:
        return _with_bias(Jet(weight @ carried.terms, True), layer.bias)
    derivatives = (weight.T[..., None] * term[0, :, None] for term in (first, second))
    return _with_bias(Jet(torch.cat([(weight @ x)[None], *derivatives]), True), layer.bias)


def _through_scaler(scaler: Scaler, carried: Jet) -> Jet:
    return carried.through(*(term.T for term in scaler.derivatives(carried.terms[0].T)))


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
    columns = x.T.to(checks.compute_dtype(x.dtype)).contiguous()
    carried = Jet(
        torch.stack([columns, torch.ones_like(columns), torch.zeros_like(columns)]), False
    )
    with without_autocast(x):  # Second derivatives would keep little in 16 bits.
        for name, module in stacked_modules(model):
            kind = next((kind for kind in _RULES if is_plain(module, kind)), None)
            if kind is None:
                raise TypeError(
                    f"jet cannot go through {name}, a {type(module).__name__}. It takes GPLinear, "
                    "GPActivation, Scaler and nn.Linear, without forward hooks or another forward."
                )
            carried = _RULES[kind](module, carried)  # type: ignore[operator]
    value, first, second = carried.parts()
    if not carried.is_mixed:
        first, second = (torch.diag_embed(t[0].T, dim1=0, dim2=1) for t in (first, second))
    return (
        value.T.to(x.dtype),
        first.transpose(0, 2).to(x.dtype),
        second.transpose(0, 2).to(x.dtype),
    )
