"""Lets Opacus train the layers with differential privacy.

Opacus refuses any layer that has buffers, since batch norm's learn from the data with no noise, and
it has no way to declare one constant. No forward or backward pass changes ours. So a layer shows
that check no buffers, and gives Opacus its own rule for per-sample gradients: Opacus's general rule
would leave the buffers on the meta device. All other callers see the buffers as usual.
"""

from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor, nn


def is_opacus_check(caller: FrameType) -> bool:
    return str(caller.f_globals.get("__name__")).startswith("opacus.grad_sample.")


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


def register_with_opacus(kind: type[nn.Module]) -> None:
    from opacus.grad_sample import register_grad_sampler

    register_grad_sampler(kind)(_per_sample_gradients)
