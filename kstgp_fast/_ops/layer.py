"""The operator of every trainable layer: summed, tied, per channel, or over patches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import AUTOCASTS, MEANS, METHODS, Grads, Kept, Spec, curves_shape, plan_bytes
from .._core.kernels import kernel_of
from .._core.neurons import Neurons, Parameters
from ..backends import backend_for
from ..backends.base import Backend, MethodChoice, WholePass
from . import batching, flops, per_sample, shapes
from .composed import ComposedSteps
from .dispatch import ForwardPass
from .gradients import BackwardPass
from .operator import Batch, Operator, Plan, Tensors
from .registration import register


class LayerOperands(NamedTuple):
    """As functional.py's functions take them. With `dim`, the parameters have no inputs."""

    x: Tensor
    control_x: Tensor
    control_y: Tensor
    lengthscale: Tensor
    alpha: Tensor | None  # None stands for the Cauchy kernel.
    noise: Tensor
    bias: Tensor | None


class LayerOptions(NamedTuple):
    mean: str
    method: str
    gain: float
    dim: int | None = None  # With it, each channel along this dimension of x has one curve.
    patches: tuple[int, ...] | None = None  # With these Patches, the layer is a convolution.
    autocast: str = "off"  # These two are as in Spec.
    base: str = "none"
    members: int = 0  # With these, x is (members, ..., inputs), and the layer has all their inputs.


def arranged_parameters(operands: LayerOperands, plan: Plan) -> tuple[Parameters, Tensor | None]:
    """The five parameters and the bias, in the ranks and the dtype that backends take."""
    if plan.is_arranged:
        return operands[1:6], operands[6]
    dtype, rank = checks.compute_dtype(operands.x.dtype), operands.control_y.dim()

    def arranged(tensor: Tensor, full_rank: int) -> Tensor:
        shape = [1] * (full_rank - tensor.dim()) + [*tensor.shape]
        if plan.channel_dim is not None:
            shape.insert(1, 1)
        return tensor.to(dtype).reshape(shape)

    _, control_x, control_y, lengthscale, alpha, noise, bias = operands
    parameters = (
        arranged(control_x, rank),
        arranged(control_y, rank),
        arranged(lengthscale, rank - 1),
        None if alpha is None else arranged(alpha, rank - 1),
        arranged(noise, rank - 1),
    )
    return parameters, None if bias is None else bias.to(dtype)


def _sizes(operands: LayerOperands, plan: Plan) -> tuple[int, int, int]:
    """The numbers of outputs, inputs and points."""
    shape = operands.control_y.shape
    return shape[0], shape[1] if plan.channel_dim is None else 1, shape[-1]


class Layer(Operator):
    """``gain * (the sum of each output's curves at x) + bias``."""

    name = "curve_layer"
    Operands, Options = LayerOperands, LayerOptions
    keeps_when_compiled = True
    kernel_operands = (3, 4, 5)
    parameter_operands = (1, 2, 3, 4, 5, 6)

    def check(self, operands: LayerOperands, options: LayerOptions) -> Plan:
        checks.option("mean", options.mean, MEANS)
        checks.option("method", options.method, METHODS)
        checks.option("autocast", options.autocast, AUTOCASTS)
        x, control_x, control_y, lengthscale, alpha, noise, bias = operands
        # For the checks, the lengthscale stands in for an alpha that is not there.
        neurons = Neurons(
            control_x, control_y, lengthscale, lengthscale if alpha is None else alpha, noise
        )
        given = (x, *neurons) if bias is None else (x, *neurons, bias)
        checks.matching(LayerOperands._fields, given)
        per_channel = options.dim is not None
        checks.neuron_shapes(
            neurons, ("channels", "points") if per_channel else ("outputs", "inputs", "points")
        )
        outputs, points = neurons.control_y.shape[0], neurons.control_y.shape[-1]
        inputs = 1 if per_channel else neurons.control_y.shape[1]
        dim = None if options.dim is None else shapes.checked_dim(x.dim(), options.dim)
        patches = shapes.checked_patches(options.patches, dim)
        if options.members:
            is_plain = dim is None and patches is None and bias is None
            result_shape = shapes.members_result_shape(
                x, inputs, outputs, options.members, is_plain
            )
        else:
            result_shape = shapes.result_shape(x, inputs, outputs, dim, patches)
        if bias is not None and (bias.shape != (outputs,) or inputs == 0):
            raise ValueError(
                f"bias must have shape ({outputs},), and the layer an input; got "
                f"{tuple(bias.shape)} and {inputs} inputs"
            )

        layout = "channels" if per_channel else "summed"
        if not per_channel and outputs > 1 and neurons.share_all_but_values():
            layout = "tied"
        dtype = checks.compute_dtype(x.dtype)
        is_arranged = [t.dim() for t in neurons] == [3, 3, 2, 2, 2] and all(
            t.dtype == dtype for t in given[1:]
        )
        own = (1, inputs, points) if layout == "tied" else tuple(control_y.shape)
        full_shapes = control_x.shape == own and all(t.shape == own[:-1] for t in neurons[2:])
        kernel = kernel_of(alpha)
        spec = Spec(
            layout, options.mean, options.method, options.gain, patches, kernel, full_shapes
        )
        spec = spec._replace(autocast=options.autocast, base=shapes.checked_base(options.base, dim))
        return Plan(spec._replace(members=options.members), result_shape, dim, is_arranged)

    def forward(self, backend: Backend, operands: LayerOperands, plan: Plan) -> tuple[Tensor, Kept]:
        x = operands.x
        y, kept = backend.forward(
            shapes.arranged(x, x, plan), *arranged_parameters(operands, plan), plan.spec
        )
        return shapes.restored(y, x, plan), kept

    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: LayerOperands,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        x, parameters = operands.x, arranged_parameters(operands, plan)[0]
        grad, rows = shapes.arranged(grad, x, plan), shapes.arranged(x, x, plan)
        grads = backend.backward(grad, rows, parameters, kept, plan.spec, wanted)
        if grads[0] is not None:
            grads[0] = shapes.restored(grads[0], x, plan)
        if not plan.is_arranged:
            for index, (found, operand) in enumerate(zip(grads[1:], operands[1:], strict=True), 1):
                if found is not None and operand is not None:
                    grads[index] = found.reshape(operand.shape).to(operand.dtype)
        return grads

    def whole_pass(self, backend: Backend, operands: LayerOperands, plan: Plan) -> WholePass | None:
        if plan.is_arranged and (operands.x.dim() == 2 or plan.spec.patches is not None):
            return backend.whole_pass(operands.x, operands.control_y, plan.spec)
        return None

    def kept_types(
        self, operands: LayerOperands, plan: Plan
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        x, spec, (outputs, inputs, points) = operands.x, plan.spec, _sizes(operands, plan)
        has_plans = spec.layout == "summed" and spec.patches is None and spec.method != "exact"
        has_plans = has_plans and not spec.members
        room = plan_bytes(math.prod(x.shape[:-1]), inputs, points) if has_plans else 0
        stored = curves_shape((outputs, inputs, points), spec.layout)
        return [(stored, checks.compute_dtype(x.dtype)), ((room,), torch.uint8)]

    def flops(self, operands: LayerOperands, plan: Plan) -> int:
        return flops.forward_flops(plan, *_sizes(operands, plan))

    def steps(self, backend: Backend) -> Backend:
        return ComposedSteps(backend)

    def vmap(self, call: ForwardPass, operands: Tensors, batch: Batch) -> Tensor | None:
        if not any(batch.flags[1:]):
            return batching.over_x(call, operands, batch)
        return batching.over_parameters(call, operands, batch)

    def vmap_backward(
        self, backward: BackwardPass, tensors: Tensors, batch: Batch
    ) -> Sequence[Tensor] | None:
        if any(batch.flags[2:]):
            return batching.gradients_over_parameters(backward, tensors, batch)
        return per_sample.gradients(backward, tensors, batch)

    def choose_method(self, operands: LayerOperands, options: LayerOptions) -> MethodChoice:
        """What `forward` does with a summed or tied layer on the current backend, and why."""
        plan = self.check(operands, options)
        if plan.spec.layout == "tied":
            return MethodChoice("tied", "the outputs share their control_x and kernel")
        with torch.no_grad():
            x = shapes.arranged(operands.x, operands.x, plan).resolve_neg()
            neurons = Neurons._make(
                t.resolve_neg() for t in Neurons.of(arranged_parameters(operands, plan)[0])
            )
            return backend_for(x.device).choose_method(x, neurons, plan.spec)


LAYER = register(Layer())
