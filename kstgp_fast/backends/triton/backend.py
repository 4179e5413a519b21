"""Handles empty calls, chooses the method, and hands dense tensors to its launchers.

Users select a series as method="table", so the reasons that they read call it a table.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from ..._core.curves import Grads, Kept, Spec, WantedGradients
from ..._core.neurons import Neurons, Parameters
from ..base import MethodChoice, empty_gradients, is_plain_cauchy, with_unread_alpha
from ..gpu.backend import GpuBackend
from ..gpu.launches import FeatureShape, Launches
from . import choice
from .choice import why_exact
from .exact import channels, few_rows
from .exact import layer as exact
from .features.layer import TritonLaunches
from .launch import INTERPRETED, machine_of
from .rational import layer as rational
from .series import layer as series
from .solve import layer as solve


def _table(spec: Spec) -> Any:
    """Returns the module that runs the table method for the call's kernel."""
    return rational if spec.kernel.is_rational else series


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _zeros(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Grads:
    return [t.new_zeros(t.shape) if want else None for t, want in zip(tensors, wanted, strict=True)]


class TritonBackend(GpuBackend):
    name = "triton"

    def describe(self) -> str:
        return f"Triton {triton.__version__}" + (", interpreted (slow)" if INTERPRETED else "")

    def solve(self, neurons: Neurons, spec: Spec, bias: Tensor | None = None) -> Tensor:
        return solve.forward(neurons, spec, _dense(bias))

    def solve_backward(
        self, grad_curves: Tensor, neurons: Neurons, spec: Spec, wanted: Sequence[bool]
    ) -> Grads:
        return solve.backward(grad_curves.contiguous(), neurons, spec, wanted)

    def evaluate(
        self, x: Tensor, curves: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        x, curves = x.contiguous(), curves.contiguous()
        if spec.layout == "channels":
            return channels.forward(x, curves, spec)
        if why_exact(self, x, curves, spec):
            return exact.forward(x, curves, spec, _dense(factors))
        return _table(spec).forward(x, curves, spec)

    def evaluate_backward(
        self,
        grad: Tensor,
        x: Tensor,
        curves: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        if not (x.numel() and grad.numel()):
            return _zeros((x, curves), wanted[:2])
        operands = grad.contiguous(), x.contiguous(), curves.contiguous(), spec, wanted
        if spec.layout == "channels":
            return channels.backward(*operands)
        if why_exact(self, x, curves, spec):
            return exact.backward(*operands, _dense(factors))
        return _table(spec).backward(*operands)

    def feature_launches(self, shape: FeatureShape, device: torch.device) -> Launches:
        return TritonLaunches(shape, machine_of(device))

    def processors(self, device: torch.device) -> int:
        return machine_of(device).processors

    def forward(
        self, x: Tensor, parameters: Parameters, bias: Tensor | None, spec: Spec
    ) -> tuple[Tensor, Kept]:
        neurons = with_unread_alpha(parameters)
        if solve.can_fuse(neurons, spec):
            curves = solve.empty_curves(neurons, spec)
            if why_exact(self, x, curves, spec) and few_rows.serves(
                exact.Problem.of(x, curves, spec)
            ):
                fused = solve.FusedSolve.of(neurons, [None] * len(neurons), _dense(bias))
                return few_rows.forward(x.contiguous(), curves, fused, spec), Kept(curves)
            del curves
        return super().forward(x, neurons, bias, spec)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        parameters: Parameters,
        kept: Kept,
        spec: Spec,
        wanted: Sequence[bool],
    ) -> Grads:
        neurons = with_unread_alpha(parameters)
        if not (is_plain_cauchy(neurons, spec) and any(wanted[1:7]) and len(x)):
            return super().backward(grad, x, neurons, kept, spec, wanted)
        curves = self.solve(neurons, spec) if kept.curves is None else kept.curves.contiguous()
        asked = WantedGradients(wanted[0], True, wanted[3], False)
        operands = grad.contiguous(), x.contiguous(), curves, spec, asked
        is_exact = why_exact(self, x, curves, spec)
        if solve.can_fuse(neurons, spec) and (
            not is_exact or few_rows.serves(exact.Problem.of(x, curves, spec))
        ):
            grads = empty_gradients(curves, wanted[1:7])
            fused = solve.FusedSolve.of(neurons, grads, grads[5])
            if is_exact:
                return [few_rows.backward(*operands, fused), *grads]
            return [rational.backward(*operands, fused)[0], *grads]
        grad_x, grad_curves = (exact if is_exact else rational).backward(*operands)
        return [grad_x, *solve.backward(grad_curves, neurons, spec, wanted[1:7])]

    def choose_method(self, x: Tensor, neurons: Neurons, spec: Spec) -> MethodChoice:
        return choice.describe(self, x.contiguous(), self.solve(neurons, spec), spec)
