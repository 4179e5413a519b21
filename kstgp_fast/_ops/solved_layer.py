"""The operator of frozen layers, whose curves were solved beforehand."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._core import checks
from .._core.curves import (
    AUTOCASTS,
    MEANS,
    METHODS,
    Grads,
    Kept,
    Solved,
    Spec,
    WantedGradients,
    curves_shape,
)
from .._core.kernels import KERNELS
from ..backends.base import Backend, bias_gradient
from . import batching, flops, shapes
from .composed import ComposedSteps
from .dispatch import ForwardPass
from .operator import Batch, Operator, Plan, Tensors
from .registration import register


class SolvedOperands(NamedTuple):
    """x, and the fields of curves.Solved."""

    x: Tensor
    curves: Tensor
    coefficients: Tensor | None
    bias: Tensor | None


class SolvedOptions(NamedTuple):
    """These are as in LayerOptions. The mean and the gain are in the curves."""

    method: str
    dim: int | None = None
    patches: tuple[int, ...] | None = None
    kernel: str = "fitted"  # With "cauchy", the caller promises that the curves' alphas are all 1.
    autocast: str = "off"
    base: str = "none"
    # "linear" promises that a tied layer's cardinal curves add up to a constant.
    mean: str = "zero"
    members: int = 0


class SolvedLayer(Operator):
    """The sum of each output's curves at x."""

    name = "solved_layer"
    Operands, Options = SolvedOperands, SolvedOptions
    exports_standard_operators = True
    kernel_operands = (1,)

    def check(self, operands: SolvedOperands, options: SolvedOptions) -> Plan:
        x, curves, coefficients, bias = operands
        checks.option("method", options.method, METHODS)
        checks.option("kernel", options.kernel, KERNELS)
        checks.option("mean", options.mean, MEANS)
        checks.option("autocast", options.autocast, AUTOCASTS)
        checks.float_tensor("x", x)
        checks.float_tensor("curves", curves)
        dtype, device = curves.dtype, curves.device
        if (dtype, device) != (checks.compute_dtype(x.dtype), x.device):
            raise TypeError(f"x is {x.dtype} on {x.device}, but the curves are {dtype} on {device}")
        inputs, outputs, points = checks.solved_curves(curves)
        dim = None if options.dim is None else shapes.checked_dim(x.dim(), options.dim)
        layout = "summed" if dim is None else "channels"
        if coefficients is not None and dim is None:
            layout, outputs = "tied", coefficients.shape[0] if coefficients.dim() else 0
            shape = (outputs, inputs, points)
            checks.exact_tensor("coefficients", coefficients, shape, dtype, device)
            checks.exact_tensor("curves", curves, curves_shape(shape, layout), dtype, device)
            if bias is not None:
                checks.exact_tensor("bias", bias, (outputs,), dtype, device)
        elif coefficients is not None or bias is not None:
            raise ValueError("only a tied layer has coefficients, and a bias outside its curves")
        patches = shapes.checked_patches(options.patches, dim)
        spec = Spec(layout, options.mean, options.method, 1.0, patches, KERNELS[options.kernel])
        spec = spec._replace(autocast=options.autocast, base=shapes.checked_base(options.base, dim))
        if members := options.members:
            is_plain = dim is None and patches is None and bias is None
            of_result = shapes.members_result_shape(x, inputs, outputs, members, is_plain)
            return Plan(spec._replace(members=members), of_result)
        return Plan(spec, shapes.result_shape(x, inputs, outputs, dim, patches), channel_dim=dim)

    def forward(
        self, backend: Backend, operands: SolvedOperands, plan: Plan
    ) -> tuple[Tensor, Kept]:
        x = operands.x
        y = backend.apply(shapes.arranged(x, x, plan), Solved(*operands[1:]), plan.spec)
        return shapes.restored(y, x, plan), Kept()

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: SolvedOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        x, solved = operands.x, Solved(*operands[1:])
        grad, rows = shapes.arranged(grad, x, plan), shapes.arranged(x, x, plan)
        asked = WantedGradients(wanted[0], wanted[1], wanted[1], wanted[2])
        # A change of the curves themselves need not keep their sum constant.
        spec = plan.spec._replace(mean="zero") if wanted[1] else plan.spec
        grad_x, *others = backend.apply_backward(grad, rows, solved, spec, asked)
        grad_bias = bias_gradient(grad, solved.curves.dtype) if wanted[3] else None
        return [None if grad_x is None else shapes.restored(grad_x, x, plan), *others, grad_bias]

    def flops(self, operands: SolvedOperands, plan: Plan) -> int:
        inputs, outputs, points = checks.solved_curves(operands.curves)
        if operands.coefficients is not None:
            outputs = operands.coefficients.shape[0]
        return flops.forward_flops(plan, outputs, inputs, points)

    def steps(self, backend: Backend) -> Backend:
        return ComposedSteps(backend)

    def vmap(self, call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        return batching.over_x(call, operands, batch)


SOLVED_LAYER = register(SolvedLayer())
