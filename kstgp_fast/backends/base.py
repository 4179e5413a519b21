"""The steps that a backend provides, and how a layer's two passes are made of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._core import convolution, formulas
from .._core.curves import (
    CENTRES,
    LENGTHSCALE,
    LEVEL,
    Grads,
    Kept,
    Solved,
    Spec,
    WantedGradients,
    point_count,
)
from .._core.neurons import Neurons, Parameters
from . import members
from .tied_product import TiedProduct


@dataclass(frozen=True)
class MethodChoice:
    """How a call's forward pass runs, and why.

    Attributes:
        method: ``"exact"``, ``"table"`` or ``"tied"``.
        reason: a sentence for people to read.
        table_share: the share of the (row, neuron) pairs that a table serves.
        grid_nodes: the mean number of nodes of an input that has a table.
        outliers: the number of input values that lie outside their table.
        sharp_neurons: the number of neurons that are too sharp for their table.
    """

    method: str
    reason: str
    table_share: float = 0.0
    grid_nodes: float = 0.0
    outliers: int = 0
    sharp_neurons: int = 0

    def __str__(self) -> str:
        return f"{self.method}: {self.reason}"


class WholePass(Protocol):
    """A trainable layer's two passes for one shape, with the solve fused in.

    The operands are x, the five parameters and the bias, which the backward does not read.
    """

    def forward(self, operands: Sequence[Any]) -> tuple[Tensor, Kept]: ...

    def backward(
        self, grad: Tensor, operands: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool]
    ) -> Grads | None:
        """As `Backend.backward`. With None, it leaves these gradients to the separate steps."""


class Backend(ABC):
    """Computes layers on checked operands, with no autograd.

    A backend provides the six abstract steps. One that fuses the solve into the evaluation also
    has a `whole_pass`, and need keep no curves between the two passes.

    x, y and their gradients have x's dtype, and the parameters and curves are float32 or float64.
    A tied layer's y may have the dtype of `spec.autocast` instead, and so may its gradient.
    Arguments may have any strides and are never written to. Results are contiguous.
    """

    name: str
    fuses_tied_derivatives = False  # whether it overrides the two steps of that name
    fuses_jets = False  # whether it has `jet` and its backward

    def describe(self) -> str:
        return self.name

    @abstractmethod
    def solve(self, neurons: Neurons, spec: Spec, bias: Tensor | None = None) -> Tensor:
        """The curves of ``spec.gain * control_y``. An invalid kernel gives a NaN level.

        A tied layer gets those of `cardinal_neurons`. The bias joins the first input's levels,
        where it costs no pass over the output.
        """

    @abstractmethod
    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        """The wanted parameters' gradients. Where they broadcast, each curve may have its own."""

    @abstractmethod
    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        """The output for the layouts "summed" and "channels".

        With ``m = spec.order``, a summed one is ``sum_i factors[r, i] curve_io^(m)(x[r, i])``.
        Factors are like x, and come only with that layout and an order above 0. At such an order
        x has the curves' dtype. Only the layout "channels" at order 0 has a `spec.base`.
        """

    @abstractmethod
    def evaluate_backward(
        self,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        """The gradients of x and the curves. That of x leaves the factors out.

        At an order above 0, the kernel's gradients are never wanted.
        """

    @abstractmethod
    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        """``bias[o] + sum_ij control_y[o, i, j] basis_ij(x[:, i])``.

        The curves of one input in `basis` share their centres and kernel.
        """

    @abstractmethod
    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        """The gradients of x, basis and control_y. A shared field's may lie in any curve."""

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        """``result[i, j, r] = factors[r, i] basis_ij^(m)(x[r, i])``, with ``m = spec.order``.

        x has the basis's dtype. The curves of an input have the first one's centres and kernel,
        and factors come only with an order above 0. By default each curve runs as a channel.
        """
        y = members.each_curve(self, x, _sharing_the_first(basis), spec._replace(layout="summed"))
        return y if factors is None else y * factors.T[:, None]

    def features_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        """As `evaluate_backward`. The first curve takes the gradients of the shared fields."""
        if factors is not None:
            of_x, of_basis = wanted._replace(curves=False), wanted._replace(x=False)
            scaled = grad * factors.T[:, None]
            return [
                self.features_backward(grad, x, basis, spec, of_x)[0] if wanted.x else None,
                self.features_backward(scaled, x, basis, spec, of_basis)[1]
                if wanted.curves
                else None,
            ]
        curves, own = _sharing_the_first(basis), spec._replace(layout="summed")
        grad_x, found = members.each_curve_backward(self, grad, x, curves, own, wanted)
        grad_x = None if grad_x is None else grad_x.contiguous()
        if found is None:
            return [grad_x, None]
        (line, shared, weights), count = _split_shared(found), basis.shape[2]
        shared = torch.nn.functional.pad(shared.sum(2, keepdim=True), (0, count - 1))
        return [grad_x, torch.cat([line, shared, weights], 1)]

    def tied_derivative(
        self, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, factors: Tensor
    ) -> Tensor:
        """`tied` for `features` of an order above 0."""
        product = TiedProduct.for_rows(x.shape[0], basis, control_y, spec)
        return product.output(self.features, x, None, spec, basis.dtype, factors)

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
        """`tied_backward` for `features` of any order. x's gradient leaves the factors out."""
        product = TiedProduct.for_rows(x.shape[0], basis, control_y, spec)
        steps = self.features, self.features_backward
        return product.gradients(*steps, grad, x, spec, wanted, basis.dtype, factors)

    def jet(self, terms: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        """Takes the terms of a Jet (_ops/jets.py) through a summed Cauchy layer."""
        raise NotImplementedError

    def jet_backward(
        self, grad: Tensor, terms: Tensor, curves: Tensor, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        raise NotImplementedError

    def members(self, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
        """`apply` for many layers of one shape, which have no bias: see members.py."""
        return members.output(self, x, solved, spec)

    def members_backward(
        self, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
    ) -> Grads:
        return members.gradients(self, grad, x, solved, spec, wanted)

    def choose_method(self, x: Tensor, neurons: Neurons, spec: Spec) -> MethodChoice:
        """What `forward` does with a summed layer."""
        return MethodChoice("exact", f"the {self.name} backend has only the exact method")

    def fuses_samples(self, rows: int, shape: torch.Size, dtype: torch.dtype, spec: Spec) -> bool:
        """Whether `sample_backward` serves samples of so many rows, for control_y of this shape."""
        return False

    def sample_backward(
        self, grad: Tensor, x: Tensor, parameters: Parameters, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        """`backward` for each sample. Those are the first dimension of grad, x and the results."""
        raise NotImplementedError

    def convolution_method(self, x: Tensor, solved: Solved, spec: Spec) -> convolution.Method:
        """How a convolution runs. Its two passes need not agree."""
        return convolution.Method.PATCHES

    def solve_layer(self, neurons: Neurons, bias: Tensor | None, spec: Spec) -> Solved:
        if spec.layout == "tied":
            return Solved(self.solve(neurons, spec), neurons.control_y, bias)
        return Solved(self.solve(neurons, spec, bias))

    def solve_layer_backward(
        self, grad_curves: Tensor | None, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        """`solve_backward`, with each gradient summed to its parameter's shape."""
        if grad_curves is None or not any(wanted):
            return [None] * len(neurons)
        grads = self.solve_backward(grad_curves, neurons, spec, wanted)
        return [
            grad if grad is None or grad.shape == own.shape else grad.sum_to_size(own.shape)
            for grad, own in zip(grads, neurons, strict=True)
        ]

    def _method_over_rows(self, x: Tensor, solved: Solved, spec: Spec) -> convolution.Method | None:
        """How a convolution becomes rows, or None if the steps take x as it is."""
        if spec.patches is None:
            return None
        method = self.convolution_method(x, solved, spec)
        return None if method is convolution.Method.IMAGES else method

    def apply(self, x: Tensor, solved: Solved, spec: Spec) -> Tensor:
        """A solved layer's output."""
        if (method := self._method_over_rows(x, solved, spec)) is not None:

            def on_rows(rows: Tensor, part: Solved) -> Tensor:
                return self.apply(rows, part, _over_rows(spec))

            assert spec.patches is not None
            return convolution.convolve(on_rows, x, solved, spec.patches, method)
        if spec.members:
            return self.members(x, solved, spec)
        if solved.coefficients is None:
            return self.evaluate(x, solved.curves, spec)
        return self.tied(x, solved.curves, solved.coefficients, solved.bias, spec)

    def apply_backward(
        self, grad: Tensor, x: Tensor, solved: Solved, spec: Spec, wanted: WantedGradients
    ) -> Grads:
        """The gradients of x, the curves and the coefficients."""
        if (method := self._method_over_rows(x, solved, spec)) is not None:

            def on_rows(grad: Tensor, rows: Tensor, part: Solved) -> Grads:
                return self.apply_backward(grad, rows, part, _over_rows(spec), wanted)

            assert spec.patches is not None
            return convolution.convolve_backward(on_rows, grad, x, solved, spec.patches, method)
        if spec.members:
            return self.members_backward(grad, x, solved, spec, wanted)
        curves, coefficients, _, slopes = solved
        if coefficients is None:
            return [*self.evaluate_backward(grad, x, curves, spec, wanted), None]
        if slopes is None or not wanted.x:
            return self.tied_backward(grad, x, curves, coefficients, spec, wanted)
        grad, wide_x = grad.to(slopes.dtype), x.to(slopes.dtype)  # The sum is then rounded once.
        grad_x, *others = self.tied_backward(grad, wide_x, curves, coefficients, spec, wanted)
        assert grad_x is not None
        return [
            grad_x.addmm_(grad, slopes).to(x.dtype),
            *others,
        ]  # Autocast skips an in-place call.

    def whole_pass(self, x: Tensor, control_y: Tensor, spec: Spec) -> WholePass | None:
        """The fused passes for tensors of these shapes, dtypes and device, if there are any.

        A caller may keep them, so that a small layer's step spends no time on choices.
        """
        return None

    def feature_pass(self, x: Tensor, points: int, curves: int, spec: Spec) -> WholePass | None:
        """As `whole_pass`, for the features alone, as (rows, curves, inputs) in autocast's dtype.

        With one curve fewer than points, the middle one is left out.
        """
        return None

    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        """A layer's output, and what is worth keeping for `backward`."""
        if whole := self.whole_pass(x, parameters[1], spec):
            return whole.forward((x, *parameters, bias))
        solved = self.solve_layer(Neurons.of(parameters), bias, spec)
        return self.apply(x, solved, spec), Kept(solved.curves)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        """The wanted ones among the gradients of x, the five parameters and the bias."""
        whole = self.whole_pass(x, parameters[1], spec)
        if whole and (grads := whole.backward(grad, (x, *parameters, None), kept, wanted)):
            return grads
        neurons = Neurons.of(parameters)
        if kept.curves is None:
            kept = kept._replace(curves=self.solve(neurons, spec))
        assert kept.curves is not None
        if spec.layout == "tied":
            return self._tied_layer_backward(grad, x, neurons, kept, spec, wanted)
        of_neurons = wanted[1:6]
        asked = WantedGradients(wanted[0], any(wanted[1:7]), wanted[3] or wanted[4], False)
        grad_x, grad_curves, _ = self.apply_backward(grad, x, Solved(kept.curves), spec, asked)
        grads = self.solve_layer_backward(grad_curves, neurons, spec, of_neurons)
        grad_bias = grad_curves[0, LEVEL].clone() if wanted[6] and grad_curves is not None else None
        return [grad_x, *grads, grad_bias]

    def _tied_layer_backward(
        self,
        grad: Tensor,
        x: Tensor,
        neurons: Neurons,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        want_x, want_positions, want_values, *want_kernel, want_bias = wanted[:7]
        assert kept.curves is not None
        solved, slopes = Solved(kept.curves, neurons.control_y), None
        if any(want_kernel) and spec.mean == "linear" and kept.curves.dtype == torch.float32:
            # A line through the control points is reproduced whatever the kernel, so its terms in
            # the kernel's gradients cancel, and over a wide domain their rounding is all that is
            # left. The line is therefore taken out, and its own gradients are added separately.
            wide = formulas.solve_dtype(kept.curves)
            line = formulas.prior_mean(neurons[0].to(wide), neurons[1].to(wide), "linear")
            slopes, residuals = line[1].float(), line[2].float()
            solved = Solved(kept.curves, residuals, None, spec.gain * slopes)
        of_basis = (want_positions, False, *want_kernel)
        moves_line = want_positions and slopes is not None
        asked = WantedGradients(
            want_x, any(of_basis), any(want_kernel[:2]), want_values or moves_line
        )
        grad_x, grad_basis, grad_y = self.apply_backward(grad, x, solved, spec, asked)
        grads = self.solve_layer_backward(grad_basis, neurons, spec, of_basis)
        if slopes is not None and grads[0] is not None and grad_y is not None:
            grads[0] = grads[0] - (slopes[..., None] * grad_y).sum_to_size(grads[0].shape)
        grads[1] = grad_y if want_values else None
        return [grad_x, *grads, bias_gradient(grad, kept.curves.dtype) if want_bias else None]


def _over_rows(spec: Spec) -> Spec:
    """A convolution's groups are members."""
    assert spec.patches is not None
    return spec._replace(
        patches=None, members=spec.patches.groups if spec.patches.groups > 1 else 0
    )


def _split_shared(basis: Tensor) -> Sequence[Tensor]:
    """The level and the slope, the fields that an input's curves share, and the weights."""
    points = point_count(basis)
    return torch.split(basis, [LENGTHSCALE, CENTRES - LENGTHSCALE + points, points], 1)


def _sharing_the_first(basis: Tensor) -> Tensor:
    line, shared, weights = _split_shared(basis)
    return torch.cat([line, shared[..., :1].expand(shared.shape), weights], 1)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """For a bias that is added to the rows or the images of an output."""
    return grad.sum(0 if grad.dim() == 2 else (0, 2, 3), dtype=dtype)


def with_unread_alpha(parameters: Parameters) -> Neurons:
    """`Neurons.of` for a solve that never reads a Cauchy kernel's alpha, so needs no launch."""
    control_x, control_y, lengthscale, alpha, noise = parameters
    return Neurons(
        control_x, control_y, lengthscale, lengthscale if alpha is None else alpha, noise
    )


def is_plain_cauchy(neurons: Neurons, spec: Spec) -> bool:
    """Whether a call is a summed Cauchy layer over rows, with neurons that share no parameter."""
    return (
        spec.kernel.is_rational
        and spec.layout == "summed"
        and spec.patches is None
        and not spec.members
        and spec.full_shapes
        and neurons.control_y.numel() > 0
    )


def empty_gradients(curves: Tensor, wanted: Sequence[bool]) -> Grads:
    """Room for the wanted ones among the gradients of the five parameters, and perhaps the bias."""
    (inputs, _, outputs), points = curves.shape, point_count(curves)
    shapes = [(outputs, inputs, points)] * 2 + [(outputs, inputs)] * 3 + [(outputs,)]
    return [curves.new_empty(s) if want else None for s, want in zip(shapes, wanted, strict=False)]


def cardinal_neurons(neurons: Neurons, spec: Spec) -> Neurons:
    """The neurons to solve. For a tied layer, their control values are the rows of the identity.

    A curve is linear in its control values, so every output is a combination of those curves.
    """
    if spec.layout != "tied":
        return neurons
    control_y = neurons.control_y
    _, inputs, points = control_y.shape
    identity = torch.eye(points, dtype=control_y.dtype, device=control_y.device)
    return neurons._replace(control_y=identity[:, None].expand(points, inputs, points))
