"""The numerical contract of docs/numerics.md, for the self-check, the benchmark and the tests."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerances(NamedTuple):
    """The largest relative errors against the formulas in float64."""

    output: float
    gradient: float  # of x, control_x, control_y and the bias
    kernel_gradient: float  # of lengthscale, alpha and noise

    def of(self, name: str) -> float:
        """The limit for the output "y", or for the gradient of the operand with this name."""
        if name in ("lengthscale", "alpha", "noise"):
            return self.kernel_gradient
        return self.output if name == "y" else self.gradient


TOLERANCES = {
    torch.float32: Tolerances(2e-5, 2e-4, 2e-3),
    torch.float64: Tolerances(1e-9, 1e-8, 1e-7),
}


def relative_error(got: Tensor, want: Tensor) -> Tensor:
    """``norm(got - want) / norm(want)``. It is a tensor, since Python's max() drops a NaN."""
    got, want = (tensor.detach().cpu().double() for tensor in (got, want))
    return (got - want).norm() / want.norm()
