"""Adds up the partial sums that the programs of a launch wrote, in a fixed order."""

import torch
import triton.language as tl
from torch import Tensor

from .device_math import lanes, program, store_rounded
from .launch import ceil_div, kernel, launch, machine_of


@kernel()
def rounded_sum_kernel(
    partials: tl.tensor,  # (splits, size)
    total: tl.tensor,  # (size,)
    splits: tl.int64,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Computes total[n] = sum over s of partials[s, n], and rounds it once to the total's dtype."""
    n = program(0) * BLOCK + lanes(BLOCK)
    sums = tl.zeros((BLOCK,), partials.dtype.element_ty)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += tl.load(partials + split * size + n, n < size, other=0)
    store_rounded(total + n, sums, n < size)


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sum over the first dimension, in at most one launch and with no atomics.

    The result is never a view, which autograd would not let the caller change in place.
    """
    if len(partials) == 1:
        return partials.squeeze_(0).to(dtype)
    if partials.dtype == dtype:
        return partials.sum(0)
    total = partials.new_empty(partials.shape[1:], dtype=dtype)
    size = total.numel()
    block = machine_of(total.device).tile(256, size, 2**16)
    launch(
        rounded_sum_kernel,
        (ceil_div(size, block),),
        partials,
        total,
        len(partials),
        size,
        BLOCK=block,
    )
    return total
