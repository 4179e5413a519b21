"""The tied layer on the CPU, whose features and products are the kernels of csrc/cpu/tied."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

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
    curves_shape,
    linear_terms,
)
from .base import WantedGradients
from .compiled import CompiledBackend, address, dense
from .extension import native
from .reference import REFERENCE

# From this many points on, it can pay to mix the coefficients instead of each row's terms.
FEWEST_POINTS_FOR_TERMS = 16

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
    cardinal = points < FEWEST_POINTS_FOR_TERMS or rows < 8 * outputs
    native_dtype = native.Dtype.float32 if dtype == torch.float32 else native.Dtype.float64
    sizes = (images, outputs, points, channels)
    tied = native.TiedShape(native_dtype, spec.kernel == "cauchy", cardinal, *sizes, *axes)
    return _Call(tied, (images, outputs, *positions), curves_shape(shape, "tied"), cardinal)


def _mix(basis: Tensor) -> Tensor:
    """The cardinal curves' levels, slopes and weights, as (inputs, terms, curves).

    Weights of up to 1 / noise cancel in products with it. Those therefore run in float64, which
    also keeps autocast and torch's matmul precision away from them.
    """
    return linear_terms(basis).double()


def _factors(call: _Call, basis: Tensor, control_y: Tensor) -> Tensor:
    """What multiplies the features: control_y, or each output's own level, slope and weights."""
    if not call.cardinal:
        control_y = torch.einsum("imj,oij->oim", _mix(basis), control_y.double())
    return dense(control_y, basis.dtype)


class TiedCpuBackend(CompiledBackend):
    """The CPU backend's tied steps. A trainable layer's pass includes the solve of its basis.

    With `spec.patches` of one group, the steps take a convolution's images as they are.
    """

    _target: int

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        call = _call(spec, x.shape, control_y.shape, basis.dtype)
        if call is None:
            return REFERENCE.tied(x, basis, control_y, bias, spec)
        factors = _factors(call, basis, control_y)
        return self._multiply(call, x, basis.contiguous(), factors, bias, _GIVEN_BASIS)[0]

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        call = _call(spec, x.shape, control_y.shape, basis.dtype)
        if call is None:
            pairs = zip((x, basis, control_y), (*wanted[:2], wanted.control_y), strict=True)
            return [tensor.new_zeros(tensor.shape) if want else None for tensor, want in pairs]
        basis, factors = basis.contiguous(), _factors(call, basis, control_y)
        of_factors = wanted.control_y or (wanted.curves and not call.cardinal)
        grad_basis = torch.empty_like(basis) if wanted.curves else None
        grad_y = torch.empty_like(factors) if of_factors else None
        grads = (wanted.x, grad_basis, grad_y, None)
        grad_x = self._multiply_backward(
            call, grad, x, basis, factors, _GIVEN_BASIS, grads, wanted.kernel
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
        basis = control_y.new_empty(call.basis_shape)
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

    def _whole_call(self, x: Tensor, control_y: Tensor, spec: Spec) -> _Call | None:
        """The native call that makes a trainable layer's whole pass, if one does."""
        if spec.layout != "tied" or not spec.full_shapes or spec.patches is not None:
            return None
        call = _call(spec, x.shape, control_y.shape, control_y.dtype)
        return call if call is not None and call.cardinal else None

    def _multiply(
        self,
        call: _Call,
        x: Tensor,
        basis: Tensor,
        factors: Tensor,
        bias: Tensor | None,
        source: _Source,
    ) -> tuple[Tensor, bool]:
        """The output, and whether the source's kernels were valid."""
        dense_x, y = dense(x, basis.dtype), basis.new_empty(*call.y_shape)
        bias = None if bias is None else bias.contiguous()
        tensors = (dense_x.data_ptr(), basis.data_ptr(), factors.data_ptr(), address(bias))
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
        factors: Tensor,
        source: _Source,
        grads: tuple[bool, Tensor | None, Tensor | None, Tensor | None],
        kernel_grads: bool,
    ) -> Tensor | None:
        """Returns x's gradient if `grads` starts with True, and fills the other three."""
        grad, dense_x = dense(grad, basis.dtype), dense(x, basis.dtype)
        grad_x = torch.empty_like(dense_x) if grads[0] else None
        native.cpu_tied_backward(
            call.shape,
            (dense_x.data_ptr(), basis.data_ptr(), factors.data_ptr(), 0),
            source,
            grad.data_ptr(),
            [0 if t is None else t.data_ptr() for t in (grad_x, *grads[1:])],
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
