"""The operator of `gp_features`: each input's cardinal curves, or their derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks, formulas
from .._core.curves import AUTOCASTS, MAX_ORDER, MEANS, Grads, Kept, Spec, WantedGradients
from .._core.kernels import kernel_of
from .._core.neurons import Neurons
from ..backends import tied_product
from ..backends.base import Backend, WholePass
from ..backends.reference import REFERENCE
from .composed import ComposedSteps
from .dispatch import ForwardPass
from .gradients import BackwardPass
from .operator import Batch, Operator, Plan, Tensors
from .registration import register


class FeatureOperands(NamedTuple):
    """All are float32 or float64. The parameters have a tied layer's shapes."""

    x: Tensor  # (rows, inputs)
    control_x: Tensor
    lengthscale: Tensor
    alpha: Tensor | None  # None stands for the Cauchy kernel.
    noise: Tensor

    def neurons(self) -> Neurons:
        """The solve of a basis reads only the shape of control_y."""
        _, control_x, lengthscale, alpha, noise = self
        return Neurons.of((control_x, control_x.detach(), lengthscale, alpha, noise))


class FeatureOptions(NamedTuple):
    mean: str
    order: int
    autocast: str = "off"  # The result has this dtype.
    for_product: bool = False


def _curve_count(points: int, spec: Spec) -> int:
    return tied_product.feature_count(points, spec.mean) if spec.for_product else points


def _used(basis: Tensor, spec: Spec) -> Tensor:
    is_whole = _curve_count(basis.shape[2], spec) == basis.shape[2]
    return basis if is_whole else tied_product.without_middle(basis)


def _fused(backend: Backend, operands: FeatureOperands, spec: Spec) -> WholePass | None:
    points = operands.control_x.shape[2]
    return backend.feature_pass(operands.x, points, _curve_count(points, spec), spec)


class Features(Operator):
    """``result[r, i, j]`` is the curve of input i whose control values are 1 at j, at x[r, i].

    With `for_product` it is ``result[r, j, i]``, as a GPU's kernels write it, and with the linear
    mean it leaves the middle curve out.
    """

    name = "curve_features"
    Operands, Options = FeatureOperands, FeatureOptions
    kernel_operands = (2, 3, 4)
    parameter_operands = (1, 2, 3, 4)

    def check(self, operands: FeatureOperands, options: FeatureOptions) -> Plan:
        checks.option("mean", options.mean, MEANS)
        checks.option("autocast", options.autocast, AUTOCASTS)
        checks.integer("order", options.order, 0, MAX_ORDER)
        x, control_x = operands[:2]
        checks.matching(FeatureOperands._fields, (x, control_x))
        if x.dim() != 2 or control_x.dim() != 3 or x.dtype in checks.HALF_DTYPES:
            raise ValueError("x must be a matrix of at least 32 bits, and control_x of rank 3")
        (rows, inputs), points = x.shape, control_x.shape[2]
        checks.point_limit("control_x", points)
        shapes = [(1, inputs, points), *[(1, inputs)] * 3]
        for name, tensor, shape in zip(operands._fields[1:], operands[1:], shapes, strict=True):
            if tensor is not None:
                checks.exact_tensor(name, tensor, shape, x.dtype, x.device)
        kernel = kernel_of(operands.alpha)
        spec = Spec("tied", options.mean, "exact", 1.0, kernel=kernel, order=options.order)
        spec = spec._replace(autocast=options.autocast, for_product=options.for_product)
        shape = (_curve_count(points, spec), inputs) if spec.for_product else (inputs, points)
        dtype = None if spec.autocast == "off" else getattr(torch, spec.autocast)
        return Plan(spec, (rows, *shape), result_dtype=dtype)

    def forward(
        self, backend: Backend, operands: FeatureOperands, plan: Plan
    ) -> tuple[Tensor, Kept]:
        spec, dtype = plan.spec, plan.result_dtype or operands.x.dtype
        if whole := _fused(backend, operands, spec):
            found, kept = whole.forward(operands)
        else:
            kept = Kept(basis := backend.solve(operands.neurons(), spec))
            found = backend.features(operands.x, _used(basis, spec), spec).permute(2, 1, 0)
        ordered = found if spec.for_product else found.mT
        # torch transposes a matrix far more quickly than it permutes three dimensions.
        return ordered.flatten(1).contiguous().to(dtype).view(ordered.shape), kept

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: FeatureOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        x, neurons, spec, basis = operands.x, operands.neurons(), plan.spec, kept.curves
        grad, whole = grad if spec.for_product else grad.mT, _fused(backend, operands, spec)
        if whole and (grads := whole.backward(grad, operands, kept, wanted)):
            return grads
        grad, of_kernel = grad.permute(2, 1, 0).to(x.dtype), wanted[2] or wanted[3]
        # The kernels have these gradients at order 0 only. Autograd's terms for them cancel.
        if of_kernel and (spec.order or backend is REFERENCE):
            wide, backend, basis = formulas.solve_dtype(x), REFERENCE, None
            grad, x, neurons = grad.to(wide), x.to(wide), Neurons(*[t.to(wide) for t in neurons])
        basis = backend.solve(neurons, spec) if basis is None else basis
        asked = WantedGradients(wanted[0], any(wanted[1:]), of_kernel, False)
        grad_x, grad_basis = backend.features_backward(
            grad, x, used := _used(basis, spec), spec, asked
        )
        if grad_basis is not None and used is not basis:
            grad_basis = tied_product.with_middle(grad_basis, torch.zeros_like(basis[..., :1]))
        of_neurons = (wanted[1], False, *wanted[2:])
        of_points, _, *others = backend.solve_layer_backward(grad_basis, neurons, spec, of_neurons)
        return [t if t is None else t.to(operands.x.dtype) for t in (grad_x, of_points, *others)]

    def steps(self, backend: Backend) -> Backend:
        return ComposedSteps(backend)

    def vmap(self, call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        x, *parameters = operands
        if x is None or any(batch.flags[1:]):
            return None
        return call.on((x.flatten(0, 1), *parameters)).unflatten(0, x.shape[:2])

    def vmap_backward(
        self, backward: BackwardPass, tensors: Tensors, batch: Batch
    ) -> Sequence[Tensor] | None:
        return None if any(batch.flags[2:]) else backward.vmap_in_steps(tensors, batch)


FEATURES = register(Features())
