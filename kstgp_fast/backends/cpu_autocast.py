"""A tied layer under autocast, on a processor that multiplies 16-bit numbers.

Only torch has those products, so the features pass through memory, a chunk of rows at a time.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._core.curves import Grads, Spec, WantedGradients
from .base import Backend
from .tied_product import TiedProduct

_INSTRUCTIONS = {"bfloat16": ("amx_bf16", "avx512_bf16"), "float16": ("amx_fp16",)}
# In a smaller layer the features' way through memory would cost more than the products save.
_FEWEST_ROWS, _FEWEST_OUTPUTS = 64, 256
_CHUNK_FEATURES = 1 << 21


@functools.cache
def has_products(autocast: str) -> bool:
    """Whether the processor multiplies in this dtype. Elsewhere torch emulates that, slowly."""
    # Older torch does not tell.
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in _INSTRUCTIONS.get(autocast, ()))


def serves(rows: int, control_y: Tensor, spec: Spec) -> bool:
    is_large = rows >= _FEWEST_ROWS and control_y.shape[0] >= _FEWEST_OUTPUTS
    return is_large and control_y.numel() > 0 and has_products(spec.autocast)


def _prepared(
    x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec
) -> tuple[TiedProduct, torch.dtype, int]:
    """The factors with their coefficients rounded once, the dtype, and the rows of a chunk."""
    dtype, product = (
        getattr(torch, spec.autocast),
        TiedProduct.for_rows(len(x), basis, control_y, spec),
    )
    rows = max(_CHUNK_FEATURES // control_y[0].numel(), 4 * _FEWEST_ROWS)
    return product._replace(coefficients=product.coefficients.to(dtype)), dtype, rows


def tied(
    backend: Backend, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
) -> Tensor:
    product, dtype, size = _prepared(x, basis, control_y, spec)
    chunks = [product.output(backend.features, rows, bias, spec, dtype) for rows in x.split(size)]
    return torch.cat(chunks)


def tied_backward(
    backend: Backend,
    grad: Tensor,
    x: Tensor,
    basis: Tensor,
    control_y: Tensor,
    spec: Spec,
    wanted: WantedGradients,
) -> Grads:
    product, dtype, size = _prepared(x, basis, control_y, spec)
    steps, of_x = (backend.features, backend.features_backward), []
    sums: Grads = [None, None]
    for own_grad, rows in zip(grad.split(size), x.split(size), strict=True):
        grad_x, *parts = product.gradients(*steps, own_grad, rows, spec, wanted, dtype)
        of_x += [] if grad_x is None else [grad_x]
        sums = [
            b if a is None or b is None else a.add_(b) for a, b in zip(sums, parts, strict=True)
        ]
    return [torch.cat(of_x) if of_x else None, *sums]
