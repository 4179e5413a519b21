"""The steps that a backend provides, and how a layer's two passes are made of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.curves import LEVEL, Neurons, Spec

Grads = list[Tensor | None]


class Needs(NamedTuple):
    """The gradients that a backward step is asked for."""

    x: bool
    curves: bool
    kernel: bool  # the lengthscale and alpha fields of the curves; otherwise they may be zero
    control_y: bool  # the tied layer's coefficients


@dataclass(frozen=True)
class MethodChoice:
    """How a call's forward pass runs, and why."""

    method: str  # "exact", "table" or "tied"
    reason: str
    table_share: float = 0.0  # of the (row, neuron) pairs; the exact kernel has the others
    grid_nodes: float = 0.0  # per input that has a table
    outliers: int = 0  # input values outside their table
    sharp_neurons: int = 0  # neurons too sharp for their table

    def __str__(self) -> str:
        return f"{self.method}: {self.reason}"


class Backend(ABC):
    """Kernels without autograd.

    x, y and their gradients have x's storage dtype; the parameters and curves are float32 or
    float64. Arguments may have any strides and are never written to. Results are contiguous.
    """

    name: str

    def describe(self) -> str:
        return self.name

    @abstractmethod
    def solve(self, neurons: Neurons, spec: Spec) -> Tensor:
        """The curves of ``spec.gain * control_y``. An invalid kernel gives a NaN level."""

    @abstractmethod
    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        """The wanted parameters' gradients, one for each neuron even where they broadcast."""

    @abstractmethod
    def evaluate(self, x: Tensor, curves: Tensor, spec: Spec) -> Tensor:
        """The output for the layouts "summed" and "channels"."""

    @abstractmethod
    def evaluate_backward(
        self, grad: Tensor, x: Tensor, curves: Tensor, spec: Spec, needs: Needs
    ) -> Grads:
        """The gradients of x and the curves."""

    @abstractmethod
    def tied(self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None) -> Tensor:
        """``bias[o] + sum_ij control_y[o, i, j] basis_ij(x[:, i])``.

        `basis` is the curves of `cardinal_neurons`: those of one input share centres and kernel.
        """

    @abstractmethod
    def tied_backward(
        self, grad: Tensor, x: Tensor, basis: Tensor, control_y: Tensor, needs: Needs
    ) -> Grads:
        """The gradients of x, basis and control_y. A shared field's may lie in any curve."""

    def choose_method(self, x: Tensor, curves: Tensor, spec: Spec) -> MethodChoice:
        """What `evaluate` does with a summed layer."""
        return MethodChoice("exact", f"the {self.name} backend has only the exact method")

    def solve_layer(self, neurons: Neurons, bias: Tensor | None, spec: Spec) -> Tensor:
        """The curves that `evaluate`, or for a tied layer `tied`, takes."""
        if spec.layout == "tied":
            return self.solve(cardinal_neurons(neurons), spec)
        curves = self.solve(neurons, spec)
        return curves if bias is None else self.add_bias(curves, bias)

    def add_bias(self, curves: Tensor, bias: Tensor) -> Tensor:
        """As a level of the first input's curves, the bias costs no pass over the output."""
        curves[0, LEVEL].add_(bias)
        return curves

    def forward(
        self, x: Tensor, neurons: Neurons, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Tensor]:
        """The layer's output, and the curves that its backward needs."""
        curves = self.solve_layer(neurons, bias, spec)
        if spec.layout == "tied":
            return self.tied(x, curves, neurons.control_y, bias), curves
        return self.evaluate(x, curves, spec), curves

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        neurons: Neurons,
        curves: Tensor,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        """The wanted ones among the gradients of x, the five parameters and the bias."""
        want_x, *want_neurons, want_bias = wanted
        want_y, want_kernel = want_neurons[1], want_neurons[2] or want_neurons[3]
        grad_y = grad_bias = None
        if spec.layout == "tied":
            want_neurons[1] = False
            needs = Needs(want_x, any(want_neurons), want_kernel, want_y)
            grad_x, grad_curves, grad_y = self.tied_backward(
                grad, x, curves, neurons.control_y, needs
            )
            solved = cardinal_neurons(neurons)
            if want_bias:
                grad_bias = grad.sum(0, dtype=curves.dtype)
        else:
            needs = Needs(want_x, any(want_neurons) or want_bias, want_kernel, False)
            grad_x, grad_curves = self.evaluate_backward(grad, x, curves, spec, needs)
            solved = neurons
            if want_bias and grad_curves is not None:
                grad_bias = grad_curves[0, LEVEL].clone()
        grads: Grads = [None] * len(neurons)
        if grad_curves is not None and any(want_neurons):
            grads = self.solve_backward(grad_curves, solved, spec, want_neurons)
        for index, full in enumerate(grads):
            if full is not None and full.shape != neurons[index].shape:
                grads[index] = full.sum_to_size(neurons[index].shape)
        if grad_y is not None:
            grads[1] = grad_y
        return [grad_x, *grads, grad_bias]


def cardinal_neurons(neurons: Neurons) -> Neurons:
    """For each input of a tied layer, the curves whose control values are rows of the identity.

    A curve is linear in its control values, so every output is a combination of these.
    """
    control_y = neurons.control_y
    _, inputs, points = control_y.shape
    identity = torch.eye(points, dtype=control_y.dtype, device=control_y.device)
    return neurons._replace(control_y=identity[:, None].expand(points, inputs, points))
