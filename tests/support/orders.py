"""A function's derivatives in x to the fourth order, and their gradients for the control points."""

import torch

from kstgp_fast._core.tolerances import TOLERANCES

from . import oracle

HIGHEST_ORDER = 4


def derivatives(function, tensors, dtype, device="cpu", highest=HIGHEST_ORDER):
    """The results by (order in x, name). A parameter's is the gradient of that derivative."""
    x, control_x, control_y, *settings = (t.detach().to(device, dtype) for t in tensors)
    points = {"control_x": control_x.requires_grad_(), "control_y": control_y.requires_grad_()}
    generator, found = torch.Generator().manual_seed(2), {}

    def projected(tensor):
        return (tensor * torch.randn(tensor.shape, generator=generator).to(tensor)).sum()

    value = projected(function(x.requires_grad_(), control_x, control_y, *settings))
    for order in range(1, highest + 1):
        (found[order, "x"],) = torch.autograd.grad(value, x, create_graph=True)
        value = projected(found[order, "x"])
        grads = torch.autograd.grad(value, list(points.values()), retain_graph=True)
        found.update({(order, name): grad for name, grad in zip(points, grads, strict=True)})
    return found


def assert_orders_hold(got, formula, tensors, *, hard=False):
    """`hard` systems may have four times the error of the formulas in float32 torch."""
    dtype, highest = got[1, "x"].dtype, max(got)[0]
    want = derivatives(formula, tensors, torch.float64, highest=highest)
    plain = derivatives(formula, tensors, dtype, highest=highest) if hard else None
    for key, value in got.items():
        limit = TOLERANCES[dtype].gradient
        if plain is not None:
            limit = max(limit, 4 * oracle.error(plain[key], want[key]))
        found = oracle.error(value, want[key])
        assert found <= limit, f"{key}: error {found:.2e} is over {limit:.2e}"
