"""A layer's two steps, solve and evaluate, each as a differentiable operator of its own.

A convolution solves once for all its blocks of patches, and a frozen layer only evaluates. The
routes are those of autograd.py. A tied layer's control_y is called its *mix* here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import backward, checks, convolution, torch_private
from .._core.curves import LAYOUTS, METHODS, Neurons, Spec, field_count, point_count
from ..backends import backend_for
from ..backends.base import Backend, Grads, Needs, cardinal_neurons
from ..backends.reference import REFERENCE
from . import ops


def _resolved(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """What the dispatcher does to a lazily negated view, for the routes that go round it."""
    return [t if t is None else t.resolve_neg() for t in tensors]


class _Step:
    """Registers ``kstgp_fast::<name>`` and its backward, and routes calls to them.

    `shape` checks the operands and returns the result's shape; its dtype is the first operand's.
    """

    def __init__(
        self,
        name: str,
        tensors: Sequence[str],
        options: str,
        shape: Callable[..., Sequence[int]],
        forward: Callable[..., Tensor],
        gradients: Callable[..., Grads],
    ) -> None:
        self.count, self.shape = len(tensors), shape
        self.forward, self.gradients = forward, gradients
        operands = ", ".join([*tensors, options])
        self.operator = ops.define(name, f"({operands}) -> Tensor", self._run, self._result_like)
        self.backward_operator = ops.define(
            f"{name}_backward",
            f"(Tensor grad, bool[] wanted, {operands}) -> Tensor[]",
            self._run_backward,
            self._gradients_like,
        )
        torch.library.register_autograd(self.operator, self._route_back, setup_context=self._save)

    def __call__(self, *operands: Any) -> Tensor:
        tensors = operands[: self.count]
        if torch_private.in_transform():
            self.shape(*operands)
            return self.forward(REFERENCE, *operands)
        trained = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
        if not trained and torch_private.is_untraced(*tensors):
            return self._run(*_resolved(tensors), *operands[self.count :])
        result: Tensor = self.operator(*operands)
        return result

    def _run(self, *operands: Any) -> Tensor:
        self.shape(*operands)
        with torch.no_grad():
            return self.forward(backend_for(operands[0].device), *operands)

    def _result_like(self, *operands: Any) -> Tensor:
        result: Tensor = operands[0].new_empty(self.shape(*operands))
        return result

    def _check_backward(self, grad: Tensor, wanted: list[bool], operands: Sequence[Any]) -> None:
        ops.expect("grad", grad, self.shape(*operands), operands[0])
        absent = any(want and t is None for want, t in zip(wanted, operands, strict=False))
        if len(wanted) != self.count or absent:
            raise ValueError(f"wanted must have a flag for each tensor that is given; got {wanted}")

    def _run_backward(self, grad: Tensor, wanted: list[bool], *operands: Any) -> list[Tensor]:
        self._check_backward(grad, wanted, operands)
        with torch.no_grad():
            grads = self.gradients(backend_for(grad.device), grad, wanted, *operands)
        return [found for found in grads if found is not None]

    def _gradients_like(self, grad: Tensor, wanted: list[bool], *operands: Any) -> list[Tensor]:
        self._check_backward(grad, wanted, operands)
        return [t.new_empty(t.shape) for t, want in zip(operands, wanted, strict=False) if want]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        tensors, ctx.options = inputs[: self.count], inputs[self.count :]
        ctx.backend = backend_for(output.device) if torch_private.is_untraced(*tensors) else None
        backward.save(ctx, *tensors)

    def _route_back(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, wanted = grad.resolve_neg(), list(ctx.needs_input_grad[: self.count])
        operands, route = (*_resolved(backward.saved(ctx)), *ctx.options), backward.route(grad)
        if route == "formulas":
            grads = self.gradients(REFERENCE, grad, wanted, *operands)
        elif route == "kernels" and ctx.backend is not None:
            grads = self.gradients(ctx.backend, grad, wanted, *operands)
        else:
            grads = backward.with_gaps(self.backward_operator(grad, wanted, *operands), wanted)
        return *grads, *[None] * len(ctx.options)


def _solve_shape(*operands: Any) -> Sequence[int]:
    return ops.check_neurons(Neurons(*operands[:5]), _solve_spec(*operands[5:]))


def _solve_spec(layout: str, mean: str, gain: float) -> Spec:
    return Spec(layout, mean, "exact", gain)


def _solve(backend: Backend, *operands: Any) -> Tensor:
    return backend.solve_layer(Neurons(*operands[:5]), None, _solve_spec(*operands[5:]))


def _solve_backward(backend: Backend, grad: Tensor, wanted: list[bool], *operands: Any) -> Grads:
    neurons, spec = Neurons(*operands[:5]), _solve_spec(*operands[5:])
    tied = spec.layout == "tied"
    asked = [wanted[0], wanted[1] and not tied, *wanted[2:]]
    grads: Grads = [None] * 5
    if any(asked):
        solved = cardinal_neurons(neurons) if tied else neurons
        grads = backend.solve_backward(grad, solved, spec, asked)
    if tied and wanted[1]:  # The basis does not depend on control_y.
        grads[1] = neurons.control_y.new_zeros(neurons.control_y.shape)
    return [g if g is None else g.sum_to_size(t.shape) for g, t in zip(grads, neurons, strict=True)]


def _evaluate_shape(
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    layout: str,
    method: str,
    window: list[int] | None,
    kernel_grads: bool,
) -> Sequence[int]:
    checks.option("layout", layout, LAYOUTS)
    checks.option("method", method, METHODS)
    checks.float_tensor("x", x)
    checks.float_tensor("curves", curves)
    if curves.dtype != checks.compute_dtype(x.dtype) or curves.device != x.device:
        raise TypeError(
            f"x is {x.dtype} on {x.device}, but the curves are {curves.dtype} on {curves.device}"
        )
    if curves.dim() != 3 or curves.shape[1] != field_count(point_count(curves)):
        raise ValueError(f"curves must be (inputs, 4 + 2 n, outputs); got {tuple(curves.shape)}")
    (inputs, _, outputs), points = curves.shape, point_count(curves)
    checks.point_limit("curves", points)
    if (layout == "tied") != (mix is not None):
        raise ValueError("a tied layer has a mix, and no other has")
    if mix is not None:
        outputs = mix.shape[0] if mix.dim() else 0
        ops.expect("mix", mix, (outputs, inputs, points), curves)
        ops.expect("curves", curves, (inputs, field_count(points), points), curves)

    if window is not None:
        if (
            len(window) != len(convolution.Window._fields)
            or min(window) < 1
            or layout == "channels"
        ):
            raise ValueError(f"window must be 7 positive sizes, for a sum; got {window}")
        cut = convolution.Window(*window)
        fits = x.dim() == 4 and x.shape[1] * cut.height * cut.width == inputs * cut.groups
        fits = fits and x.shape[1] % cut.groups == 0 and outputs % cut.groups == 0
        if fits and x.shape[2] >= cut.span(0) and x.shape[3] >= cut.span(1):
            return (x.shape[0], outputs, *cut.positions(*x.shape[2:]))
    elif layout == "channels":
        if x.dim() == 3 and x.shape[1] == outputs and inputs == 1:
            return x.shape
    elif x.dim() == 2 and x.shape[1] == inputs:
        return (x.shape[0], outputs)
    raise ValueError(
        f"x of shape {tuple(x.shape)} does not fit a {layout} layer of {inputs} inputs and "
        f"{outputs} outputs"
    )


def _rows(backend: Backend, spec: Spec, x: Tensor, curves: Tensor, mix: Tensor | None) -> Tensor:
    return backend.evaluate(x, curves, spec) if mix is None else backend.tied(x, curves, mix, None)


def _evaluate(
    backend: Backend,
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    layout: str,
    method: str,
    window: list[int] | None,
    kernel_grads: bool,
) -> Tensor:
    spec = Spec(layout, "zero", method, 1.0)  # The mean and the gain are in the curves.
    if window is None:
        return _rows(backend, spec, x, curves, mix)
    rows = functools.partial(_rows, backend, spec)
    return convolution.convolve(rows, x, curves, mix, convolution.Window(*window))


def _evaluate_backward(
    backend: Backend,
    grad: Tensor,
    wanted: list[bool],
    x: Tensor,
    curves: Tensor,
    mix: Tensor | None,
    layout: str,
    method: str,
    window: list[int] | None,
    kernel_grads: bool,
) -> Grads:
    spec = Spec(layout, "zero", method, 1.0)
    needs = Needs(wanted[0], wanted[1], wanted[1] and kernel_grads, wanted[2])

    def rows(grad: Tensor, x: Tensor, curves: Tensor, mix: Tensor | None) -> Grads:
        if mix is None:
            return [*backend.evaluate_backward(grad, x, curves, spec, needs), None]
        return backend.tied_backward(grad, x, curves, mix, needs)

    if window is None:
        return rows(grad, x, curves, mix)
    return convolution.convolve_backward(rows, grad, x, curves, mix, convolution.Window(*window))


solve = _Step(
    "solve",
    [f"Tensor {name}" for name in Neurons._fields],
    "str layout, str mean, float gain",
    _solve_shape,
    _solve,
    _solve_backward,
)
# Without kernel_grads, the gradient of the curves' lengthscale and alpha may be left at zero.
evaluate = _Step(
    "evaluate",
    ["Tensor x", "Tensor curves", "Tensor? mix"],
    "str layout, str method, int[]? window, bool kernel_grads",
    _evaluate_shape,
    _evaluate,
    _evaluate_backward,
)
