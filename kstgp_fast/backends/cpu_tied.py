"""The tied layer on the CPU, whose features and products are the kernels of csrc/cpu/tied."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import (
    CENTRES,
    LENGTHSCALE,
    Grads,
    Kept,
    Neurons,
    Parameters,
    Spec,
    WantedGradients,
    curves_shape,
    linear_terms,
)
from . import cpu_autocast
from .base import empty_gradients
from .compiled import CompiledBackend, address, dense
from .extension import native
from .reference import REFERENCE

# From this many points on, it can pay to mix the coefficients instead of each row's terms.
FEWEST_POINTS_FOR_TERMS = 16
_FEWEST_ROWS_TO_LEAVE_OUT = 32

_Source = tuple[int, int, int, int, bool, float]  # the fields of BasisSource
_GIVEN_BASIS: _Source = (0, 0, 0, 0, False, 1.0)


class _Call(NamedTuple):
    """What a native call needs besides addresses."""

    shape: "native.TiedShape"
    y_shape: tuple[int, ...]
    basis_shape: tuple[int, ...]
    cardinal: bool


@functools.lru_cache(4096)
def _call(spec: Spec, x_shape: torch.Size, shape: torch.Size, dtype: torch.dtype) -> _Call | None:
    """The native call for coefficients of this shape, or None if there is nothing to multiply."""
    if not (x_shape.numel() and shape.numel()):
        return None
    (outputs, _, points), (images, channels, *pixels) = shape, x_shape
    axes, positions, rows = [(1, 1, 1, 1)] * 2, tuple[int, ...](), images
    if (patches := spec.patches) is not None:
        axes = [(pixels[k], patches[k], patches[2 + k], patches[4 + k]) for k in range(2)]
        positions = patches.positions(*pixels)
        rows *= positions[0] * positions[1]
        if pixels[1] == 1:  # A sequence lies in memory as one line, which is read in long runs.
            axes.reverse()
    # Mixing costs points^2, for each row in float32 or for each output in float64.
    cardinal = points < FEWEST_POINTS_FOR_TERMS or rows < 8 * outputs or spec.order > 0
    native_dtype = native.Dtype.float32 if dtype == torch.float32 else native.Dtype.float64
    sizes = (images, outputs, points, channels)
    features = native.FeatureSet.all if cardinal else native.FeatureSet.terms
    # Leaving a feature out costs a pass over the coefficients, which is quickest for six points.
    pays = points > 1 and rows >= _FEWEST_ROWS_TO_LEAVE_OUT * (1 if points == 6 else points / 2)
    if cardinal and spec.mean == "linear" and pays:
        features = native.FeatureSet.all_but_one
    tied = native.TiedShape(
        native_dtype, spec.kernel.is_rational, features, *sizes, axes[0], axes[1], spec.order
    )
    return _Call(tied, (images, outputs, *positions), curves_shape(shape, "tied"), cardinal)


def _mix(basis: Tensor) -> Tensor:
    """The cardinal curves' levels, slopes and weights, as (inputs, terms, curves).

    Weights of up to 1 / noise cancel in products with it. Those therefore run in float64, which
    also keeps autocast and torch's matmul precision away from them.
    """
    return linear_terms(basis).double()


def _coefficients(call: _Call, basis: Tensor, control_y: Tensor) -> Tensor:
    """What multiplies the features: control_y, or each output's own level, slope and weights."""
    if not call.cardinal:
        control_y = torch.einsum("imj,oij->oim", _mix(basis), control_y.double())
    return dense(control_y, basis.dtype)


class TiedCpuBackend(CompiledBackend):
    """The CPU backend's tied steps. A trainable layer's pass includes the solve of its basis.

    With `spec.patches` of one group, the steps take a convolution's images as they are.
    """

    _target: int
    fuses_tied_derivatives = True

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        if spec.layout != "tied":
            return super().solve_backward(grad_curves, neurons, spec, wanted)
        # The kernel adds up the gradients of an input's cardinal curves.
        grads, grad_curves = empty_gradients(grad_curves[..., :1], wanted), grad_curves.contiguous()
        args = self._solve_args(neurons, spec, grad_curves, 0, [*map(address, grads)])
        self.launch_solve(args, neurons, True)
        return grads

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        shape, own = (basis.shape[0], basis.shape[2], x.shape[0]), spec._replace(layout="features")
        return self._forward(own, x.contiguous(), basis, shape, factors)

    def features_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        own = spec._replace(layout="features")
        return self.evaluate_backward(grad, x, basis, own, wanted, factors)

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        if spec.patches is None and cpu_autocast.serves(x.shape[0], control_y, spec):
            return cpu_autocast.tied(self, x, basis, control_y, bias, spec)
        call = _call(spec, x.shape, control_y.shape, basis.dtype)
        if call is None:
            return REFERENCE.tied(x, basis, control_y, bias, spec)
        coefficients = _coefficients(call, basis, control_y)
        return self._multiply(call, x, basis.contiguous(), coefficients, bias, _GIVEN_BASIS)[0]

    def tied_derivative(
        self, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, factors: Tensor
    ) -> Tensor:
        call = _call(spec, x.shape, control_y.shape, basis.dtype)
        if call is None:
            return x.new_zeros(x.shape[0], control_y.shape[0])
        tensors = basis.contiguous(), control_y.contiguous()
        return self._multiply(call, x, *tensors, None, _GIVEN_BASIS, factors.contiguous())[0]

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        if spec.patches is None and cpu_autocast.serves(x.shape[0], control_y, spec):
            return cpu_autocast.tied_backward(self, grad, x, basis, control_y, spec, wanted)
        return self.tied_derivative_backward(grad, x, basis, control_y, spec, wanted)

    def tied_derivative_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        factors = None if factors is None else factors.contiguous()
        call = _call(spec, x.shape, control_y.shape, basis.dtype)
        if call is None:
            pairs = zip((x, basis, control_y), (*wanted[:2], wanted.control_y), strict=True)
            return [tensor.new_zeros(tensor.shape) if want else None for tensor, want in pairs]
        basis, coefficients = basis.contiguous(), _coefficients(call, basis, control_y)
        of_coefficients = wanted.control_y or (wanted.curves and not call.cardinal)
        grad_basis = torch.empty_like(basis) if wanted.curves else None
        grad_y = torch.empty_like(coefficients) if of_coefficients else None
        grads = (wanted.x, grad_basis, grad_y, None)
        grad_x = self._multiply_backward(
            call, grad, x, basis, coefficients, _GIVEN_BASIS, grads, wanted.kernel, factors
        )
        if call.cardinal or grad_y is None:
            return [grad_x, grad_basis, grad_y]
        grad_terms, grad_y = grad_y.double(), None
        if grad_basis is not None:
            grad_mix = torch.einsum("oim,oij->imj", grad_terms, control_y.double())
            grad_basis[:, :LENGTHSCALE] = grad_mix[:, :LENGTHSCALE]
            grad_basis[:, CENTRES + basis.shape[2] :] = grad_mix[:, LENGTHSCALE:]
        if wanted.control_y:
            grad_y = dense(torch.einsum("oim,imj->oij", grad_terms, _mix(basis)), basis.dtype)
        return [grad_x, grad_basis, grad_y]

    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        control_y = parameters[1]
        if (call := self._whole_call(x, control_y, spec)) is None:
            return super().forward(x, parameters, bias, spec)
        dense_parameters, source = _source(parameters, spec)
        basis = control_y.new_empty(*call.basis_shape)  # torch reads a tuple more slowly.
        y, is_valid = self._multiply(call, x, basis, dense_parameters[1], bias, source)
        if not is_valid:
            checks.kernel_values(*Neurons.of(parameters)[2:])
        return y, Kept(basis)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        call = self._whole_call(x, parameters[1], spec)
        # The kernel's gradients need the base class, which takes the line out of them.
        if call is None or kept.curves is None or any(wanted[3:6]):
            return super().backward(grad, x, parameters, kept, spec, wanted)
        (control_x, control_y, *_dense_kernel), source = _source(parameters, spec)
        grad_control_x = torch.empty_like(control_x) if wanted[1] else None
        grad_control_y = torch.empty_like(control_y) if wanted[2] else None
        grad_bias = control_y.new_empty(call.y_shape[1]) if wanted[6] else None
        grads = (wanted[0], grad_control_x, grad_control_y, grad_bias)
        basis = kept.curves.contiguous()
        grad_x = self._multiply_backward(call, grad, x, basis, control_y, source, grads, False)
        return [grad_x, grad_control_x, grad_control_y, None, None, None, grad_bias]

    def tied_sample_backward(
        self, grad: Tensor, x: Tensor, parameters: Parameters, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        """`sample_backward` for a tied layer.

        At one row, all of an input's curves act on the loss as a single curve, whose control
        values are theirs times the row's incoming gradient. That curve's gradient for its control
        values is the input's features.
        """
        (samples, rows, inputs), control_y = x.shape, parameters[1]
        values = control_y.new_empty(samples * rows, inputs * control_y.shape[2])
        torch.mm(grad.flatten(0, 1), control_y.flatten(1), out=values)  # Autocast skips this.

        def for_each_row(tensor: Tensor) -> Tensor:
            return tensor.expand(samples * rows, *tensor.shape[1:]).reshape(
                1, -1, *tensor.shape[2:]
            )

        positions = for_each_row(parameters[0])
        kernel: list[Any] = [t if t is None else for_each_row(t) for t in parameters[2:]]
        curves: Any = (positions, values.view(positions.shape), *kernel)
        own, ones = spec._replace(layout="summed", method="exact"), x.new_ones(1, 1)
        found = self.backward(ones, x.reshape(1, -1), curves, Kept(), own, (*wanted[:6], False))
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

    def _whole_call(self, x: Tensor, control_y: Tensor, spec: Spec) -> _Call | None:
        """The native call that makes a trainable layer's whole pass, if one does."""
        if spec.layout != "tied" or not spec.full_shapes or spec.patches is not None:
            return None
        if spec.autocast != "off" and cpu_autocast.serves(x.shape[0], control_y, spec):
            return None
        call = _call(spec, x.shape, control_y.shape, control_y.dtype)
        return call if call is not None and call.cardinal else None

    def _multiply(
        self,
        call: _Call,
        x: Tensor,
        basis: Tensor,
        coefficients: Tensor,
        bias: Tensor | None,
        source: _Source,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, bool]:
        """The output, and whether the source's kernels were valid."""
        dense_x, y = dense(x, basis.dtype), basis.new_empty(*call.y_shape)
        bias = None if bias is None else bias.contiguous()
        tensors = (
            dense_x.data_ptr(),
            basis.data_ptr(),
            coefficients.data_ptr(),
            address(bias),
            address(factors),
        )
        is_valid = native.cpu_tied(
            call.shape, tensors, source, y.data_ptr(), self._target, torch.get_num_threads()
        )
        return y if y.dtype is x.dtype else y.to(x.dtype), is_valid

    def _multiply_backward(
        self,
        call: _Call,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        coefficients: Tensor,
        source: _Source,
        grads: tuple[bool, Tensor | None, Tensor | None, Tensor | None],
        kernel_grads: bool,
        factors: Tensor | None = None,
    ) -> Tensor | None:
        """Returns x's gradient if `grads` starts with True, and fills the other three."""
        grad, dense_x = dense(grad, basis.dtype), dense(x, basis.dtype)
        grad_x = torch.empty_like(dense_x) if grads[0] else None
        native.cpu_tied_backward(
            call.shape,
            (dense_x.data_ptr(), basis.data_ptr(), coefficients.data_ptr(), 0, address(factors)),
            source,
            grad.data_ptr(),
            (address(grad_x), address(grads[1]), address(grads[2]), address(grads[3]), 0),
            kernel_grads,
            self._target,
            torch.get_num_threads(),
        )
        return grad_x if grad_x is None or grad_x.dtype is x.dtype else grad_x.to(x.dtype)


def _source(parameters: Parameters, spec: Spec) -> tuple[Parameters, _Source]:
    """The contiguous parameters, which must outlive the call, and the addresses of the shared."""
    control_x, control_y, lengthscale, alpha, noise = parameters
    control_x, lengthscale, noise = (
        control_x.contiguous(),
        lengthscale.contiguous(),
        noise.contiguous(),
    )
    alpha = None if alpha is None else alpha.contiguous()
    addresses = (control_x.data_ptr(), lengthscale.data_ptr(), address(alpha), noise.data_ptr())
    source = (*addresses, spec.mean == "linear", spec.gain)
    return (control_x, control_y.contiguous(), lengthscale, alpha, noise), source
