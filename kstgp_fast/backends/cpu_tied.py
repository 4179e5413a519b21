"""The tied layer on the CPU, whose features and products are the kernels of csrc/cpu/tied."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import (
    CENTRES,
    LENGTHSCALE,
    Grads,
    Kept,
    Spec,
    WantedGradients,
    curves_shape,
    linear_terms,
)
from .._core.neurons import Neurons, Parameters
from .base import Backend
from .compiled import address, dense
from .extension import native

# From this many points on, it can pay to mix the coefficients instead of each row's terms.
FEWEST_POINTS_FOR_TERMS = 16
_FEWEST_ROWS_TO_LEAVE_OUT = 32
_GIVEN_BASIS = (0, 0, 0, 0, False, 1.0)  # a BasisSource that asks for no solve


class TiedCall:
    """The native calls for one shape of x and control_y, of which neither is empty.

    With `spec.patches` of one group, they take a convolution's images as they are.
    """

    def __init__(
        self, spec: Spec, x_shape: torch.Size, shape: torch.Size, dtype: torch.dtype, target: int
    ) -> None:
        (outputs, _, points), (images, channels, *pixels) = shape, x_shape
        axes, positions, rows = [(1, 1, 1, 1)] * 2, tuple[int, ...](), images
        if (patches := spec.patches) is not None:
            axes = [(pixels[k], patches[k], patches[2 + k], patches[4 + k]) for k in range(2)]
            positions = patches.positions(*pixels)
            rows *= positions[0] * positions[1]
            if pixels[1] == 1:  # A sequence lies in memory as one line, which is read in long runs.
                axes.reverse()
        # Mixing costs points^2, for each row in float32 or for each output in float64.
        self.cardinal = points < FEWEST_POINTS_FOR_TERMS or rows < 8 * outputs or spec.order > 0
        features = native.FeatureSet.all if self.cardinal else native.FeatureSet.terms
        # Leaving a feature out costs a pass over the coefficients, which is quickest for six.
        pays = points > 1 and rows >= _FEWEST_ROWS_TO_LEAVE_OUT * (1 if points == 6 else points / 2)
        if self.cardinal and spec.mean == "linear" and pays:
            features = native.FeatureSet.all_but_one
        native_dtype = native.Dtype.float32 if dtype == torch.float32 else native.Dtype.float64
        sizes = (images, outputs, points, channels)
        self._shape = native.TiedShape(
            native_dtype, spec.kernel.is_rational, features, *sizes, axes[0], axes[1], spec.order
        )
        self._y_shape = (images, outputs, *positions)
        self._basis_shape = curves_shape(shape, "tied")
        self._dtype, self._target = dtype, target
        self._is_linear, self._gain = spec.mean == "linear", spec.gain

    # These two are a WholePass, for rows of the parameters' dtype and cardinal features. They call
    # no helpers, since each Python call costs a small layer a percent of its step.
    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Kept]:
        x, tensors = operands[0], [t if t is None else t.contiguous() for t in operands]
        of_x, of_points, of_values, *of_kernel, of_bias = [
            0 if t is None else t.data_ptr() for t in tensors
        ]
        # torch reads separate sizes more quickly than a tuple.
        basis, y = x.new_empty(*self._basis_shape), x.new_empty(*self._y_shape)
        is_valid = native.cpu_tied(
            self._shape,
            (of_x, basis.data_ptr(), of_values, of_bias, 0),
            (of_points, *of_kernel, self._is_linear, self._gain),
            y.data_ptr(),
            self._target,
            torch.get_num_threads(),
        )
        if not is_valid:
            checks.kernel_values(*Neurons.of(operands[1:6])[2:])
        return y, Kept(basis)

    def backward(
        self, grad: Tensor, operands: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool]
    ) -> Grads | None:
        # The kernel's gradients need the separate steps, which take the line out of them.
        if kept[0] is None or True in wanted[3:6]:
            return None
        tensors: list[Any] = [
            t if t is None else t.contiguous() for t in (*operands[:6], kept[0], grad)
        ]
        grads = [
            torch.empty_like(tensors[0]) if wanted[0] else None,
            torch.empty_like(tensors[1]) if wanted[1] else None,
            torch.empty_like(tensors[2]) if wanted[2] else None,
            grad.new_empty(self._y_shape[1]) if wanted[6] else None,
        ]
        addresses = [0 if t is None else t.data_ptr() for t in tensors + grads]
        of_x, of_points, of_values, *of_kernel, of_basis, of_grad = addresses[:8]
        native.cpu_tied_backward(
            self._shape,
            (of_x, of_basis, of_values, 0, 0),
            (of_points, *of_kernel, self._is_linear, self._gain),
            of_grad,
            (*addresses[8:], 0),
            False,
            self._target,
            torch.get_num_threads(),
        )
        return [*grads[:3], None, None, None, grads[3]]

    def output(
        self,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
    ) -> Tensor:
        """`Backend.tied`, or with factors `Backend.tied_derivative`."""
        tensors = self._operands(x, basis, control_y, bias, factors)
        y, team = basis.new_empty(*self._y_shape), (self._target, torch.get_num_threads())
        native.cpu_tied(self._shape, [*map(address, tensors)], _GIVEN_BASIS, y.data_ptr(), *team)
        return y if y.dtype is x.dtype else y.to(x.dtype)

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        wanted: WantedGradients,
        factors: Tensor | None,
    ) -> Grads:
        """`Backend.tied_derivative_backward`."""
        grad, tensors = dense(grad, self._dtype), self._operands(x, basis, control_y, None, factors)
        of_coefficients = wanted.control_y or (wanted.curves and not self.cardinal)
        grad_x = torch.empty_like(tensors[0]) if wanted.x else None
        grad_basis = torch.empty_like(tensors[1]) if wanted.curves else None
        grad_y = torch.empty_like(tensors[2]) if of_coefficients else None
        native.cpu_tied_backward(
            self._shape,
            [*map(address, tensors)],
            _GIVEN_BASIS,
            grad.data_ptr(),
            (address(grad_x), address(grad_basis), address(grad_y), 0, 0),
            wanted.kernel,
            self._target,
            torch.get_num_threads(),
        )
        if grad_x is not None and x.dtype is not self._dtype:
            grad_x = grad_x.to(x.dtype)
        if self.cardinal or grad_y is None:
            return [grad_x, grad_basis, grad_y]
        grad_terms, grad_y = grad_y.double(), None
        if grad_basis is not None:
            grad_mix = torch.einsum("oim,oij->imj", grad_terms, control_y.double())
            grad_basis[:, :LENGTHSCALE] = grad_mix[:, :LENGTHSCALE]
            grad_basis[:, CENTRES + basis.shape[2] :] = grad_mix[:, LENGTHSCALE:]
        if wanted.control_y:
            grad_y = dense(torch.einsum("oim,imj->oij", grad_terms, _mix(basis)), basis.dtype)
        return [grad_x, grad_basis, grad_y]

    def members(self, x: Tensor, basis: Tensor, control_y: Tensor) -> Tensor:
        """`Backend.members`, where this call is one member's. x and the basis are contiguous."""
        tensors = x, basis, _by_member(control_y, len(x)), None, None
        y, team = x.new_empty(len(x), *self._y_shape), (self._target, torch.get_num_threads())
        native.cpu_tied_members(self._shape, len(x), [*map(address, tensors)], y.data_ptr(), *team)
        return y

    def members_backward(
        self, grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, wanted: WantedGradients
    ) -> Grads:
        tensors = x, basis, _by_member(control_y, len(x))
        asked = wanted.x, wanted.curves, wanted.control_y
        grads = [
            torch.empty_like(t) if want else None for t, want in zip(tensors, asked, strict=True)
        ]
        native.cpu_tied_members_backward(
            self._shape,
            len(x),
            [*map(address, tensors), 0, 0],
            grad.data_ptr(),
            [*map(address, grads), 0, 0],
            wanted.kernel,
            self._target,
            torch.get_num_threads(),
        )
        if grads[2] is not None:
            grads[2] = grads[2].transpose(0, 1).contiguous().view(control_y.shape)
        return grads

    def _operands(
        self, x: Tensor, basis: Tensor, control_y: Tensor, *others: Tensor | None
    ) -> list[Any]:
        """The fields of TiedTensors. Without cardinal features, each output has its own terms."""
        if not self.cardinal:
            control_y = torch.einsum("imj,oij->oim", _mix(basis), control_y.double())
        return [t if t is None else dense(t, self._dtype) for t in (x, basis, control_y, *others)]


@functools.lru_cache(4096)
def tied_call(
    spec: Spec, x_shape: torch.Size, shape: torch.Size, dtype: torch.dtype, target: int
) -> TiedCall | None:
    """None where there is nothing to multiply."""
    is_empty = not (x_shape.numel() and shape.numel())
    return None if is_empty else TiedCall(spec, x_shape, shape, dtype, target)


def _by_member(control_y: Tensor, members: int) -> Tensor:
    return control_y.unflatten(1, (members, -1)).transpose(0, 1).contiguous()


def _mix(basis: Tensor) -> Tensor:
    """The cardinal curves' levels, slopes and weights, as (inputs, terms, curves).

    Weights of up to 1 / noise cancel in products with it. Those therefore run in float64, which
    also keeps autocast and torch's matmul precision away from them.
    """
    return linear_terms(basis).double()


def sample_backward(
    backend: Backend,
    grad: Tensor,
    x: Tensor,
    parameters: Parameters,
    spec: Spec,
    wanted: Sequence[bool],
) -> Grads:
    """`Backend.sample_backward` for a tied layer.

    At one row, all of an input's curves act on the loss as a single curve, whose control
    values are theirs times the row's incoming gradient. That curve's gradient for its control
    values is the input's features.
    """
    (samples, rows, inputs), control_y = x.shape, parameters[1]
    values = control_y.new_empty(samples * rows, inputs * control_y.shape[2])
    torch.mm(grad.flatten(0, 1), control_y.flatten(1), out=values)  # Autocast skips this.

    def for_each_row(tensor: Tensor) -> Tensor:
        return tensor.expand(samples * rows, *tensor.shape[1:]).reshape(1, -1, *tensor.shape[2:])

    positions = for_each_row(parameters[0])
    kernel: list[Any] = [t if t is None else for_each_row(t) for t in parameters[2:]]
    curves: Any = (positions, values.view(positions.shape), *kernel)
    own, ones = spec._replace(layout="summed", method="exact"), x.new_ones(1, 1)
    found = backend.backward(ones, x.reshape(1, -1), curves, Kept(), own, (*wanted[:6], False))
    grads = [t if t is None else t.view(samples, rows, inputs, *t.shape[2:]) for t in found]
    if (features := grads[2]) is not None:
        grads[2] = products = control_y.new_empty(samples, *control_y.shape)
        multiply = torch.mul if rows == 1 else torch.bmm
        multiply(grad.mT, features.flatten(2), out=products.flatten(2))
    for index in (1, 3, 4, 5):
        if rows > 1 and (of_rows := grads[index]) is not None:
            grads[index] = of_rows.sum(1, keepdim=True)
    grads[6] = grad.sum(1) if wanted[6] else None
    return grads
