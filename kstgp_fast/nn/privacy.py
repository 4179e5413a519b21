"""Lets Opacus train the layers with differential privacy.

Opacus refuses any layer that has buffers, since batch norm's learn from the data with no noise, and
it has no way to declare one constant. No forward or backward pass changes ours, so they can be
frozen parameters instead.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .base import CurveModule, check_model

Model = TypeVar("Model", bound=nn.Module)


class _WithoutHooks(nn.Module):
    """Opacus's hooks on the layer must not take this second pass for another batch."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layer.forward(x)
        return y


def _per_sample_gradients(
    layer: nn.Module, inputs: Sequence[Tensor], grad: Tensor
) -> dict[nn.Parameter, Tensor]:
    model = _WithoutHooks(layer)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not len(grad):  # Poisson sampling can draw an empty batch.
        return {p: p.new_zeros(0, *p.shape) for p in trained.values()}

    def product(values: dict[str, Tensor], x: Tensor, grad: Tensor) -> Tensor:
        y: Tensor = torch.func.functional_call(model, values, x[None])
        return (y * grad).sum()

    values = {name: p.detach() for name, p in trained.items()}
    found = torch.vmap(torch.func.grad(product), (None, 0, 0))(values, inputs[0], grad)
    return {p: found[name] for name, p in trained.items()}


def prepare_for_opacus(model: Model) -> Model:
    """Readies a model's layers of curves for Opacus's ``make_private``, in place.

    Their buffers become parameters that require no gradient, under the same names. Opacus also gets
    their rule for per-sample gradients, since its general one would differentiate the kernel too.

    Args:
        model: any module.

    Returns:
        The model.

    Example:
        >>> list(kg.prepare_for_opacus(kg.GPLinear(3, 2)).buffers())  # doctest: +SKIP
        []
    """
    from opacus.grad_sample import register_grad_sampler

    check_model(model)
    for layer in model.modules():
        if isinstance(layer, CurveModule):
            layer.freeze_buffers()
            register_grad_sampler(type(layer))(_per_sample_gradients)
    return model
