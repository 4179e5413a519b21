"""Handles empty calls, chooses the method, and hands dense tensors to its launchers.

Users select the series method as method="table", so the reasons that they read call it a table.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..._core.curves import Grads, Neurons, Spec, point_count
from ..base import Backend, MethodChoice, WantedGradients
from . import plan
from .exact import channels
from .exact import layer as exact
from .launch import INTERPRETED, machine_of
from .series import layer as series
from .series.planning import make_plan
from .solve import layer as solve
from .tied import layer as tied

_FEWEST_SERIES_ROWS = 16


def _why_exact(x: Tensor, curves: Tensor, spec: Spec) -> str | None:
    """Returns why a call takes the exact kernel, or None if it takes the series."""
    if spec.method == "exact":
        return "it was asked for"
    if spec.order:
        return "a GPU has no table for derivatives"
    if curves.dtype != torch.float32:
        return "a table cannot hold the tolerances of float64"
    if point_count(curves) == 1:
        return "a table cannot hold the gradients of a curve with one control point"
    if len(x) < _FEWEST_SERIES_ROWS or not curves.numel():
        return f"a table has no use for these {len(x)} rows x {curves.shape[2]} outputs"
    return _why_series_loses(x, curves) if spec.method == "auto" else None


def _why_series_loses(x: Tensor, curves: Tensor) -> str | None:
    """Judges by the shapes alone, so that nothing waits for the GPU.

    docs/gpu.md has the timings.
    """
    if not machine_of(x.device).series_was_timed:
        return "no measurement on this kind of GPU supports the table method"
    (rows, inputs), outputs = x.shape, curves.shape[2]
    if rows < 2048 or min(inputs, outputs) < 64:
        return f"a table does not pay for {rows} rows x {inputs} inputs x {outputs} outputs"
    if rows * inputs * outputs * point_count(curves) < 2e9:
        return "the exact kernel ends about as soon as a table's kernels would be launched"
    return None


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _zeros(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Grads:
    return [t.new_zeros(t.shape) if want else None for t, want in zip(tensors, wanted, strict=True)]


class TritonBackend(Backend):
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
        if _why_exact(x, curves, spec):
            return exact.forward(x, curves, spec, _dense(factors))
        return series.forward(x, curves, spec)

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
        if _why_exact(x, curves, spec):
            return exact.backward(*operands, _dense(factors))
        return series.backward(*operands)

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        return tied.forward(x.contiguous(), basis.contiguous(), control_y, _dense(bias), spec)

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        if not (x.numel() and grad.numel()):
            return _zeros((x, basis, control_y), (wanted.x, wanted.curves, wanted.control_y))
        operands = grad.contiguous(), x.contiguous(), basis.contiguous(), control_y, spec
        grads = tied.feature_gradients(*operands, wanted) if any(wanted[:2]) else [None, None]
        return [*grads, tied.coefficient_gradient(*operands) if wanted.control_y else None]

    def choose_method(self, x: Tensor, neurons: Neurons, spec: Spec) -> MethodChoice:
        curves = self.solve(neurons, spec)
        if cause := _why_exact(x, curves, spec):
            return MethodChoice("exact", cause)
        (rows, inputs), outputs = x.shape, curves.shape[2]
        found = make_plan(x.contiguous(), curves.contiguous()).counts.cpu()
        outliers, sharp, orders = (
            found[:, index.value] for index in (plan.OUTLIERS, plan.SHARP_NEURONS, plan.ORDERS)
        )
        pairs = (rows - outliers) * (outputs - sharp)
        served = pairs > 0
        if not served.any():
            return MethodChoice(
                "exact", f"no series can serve these {rows} rows x {outputs} outputs"
            )
        share = int(pairs.sum()) / (rows * inputs * outputs)
        nodes = float(orders[served].double().mean())
        reason = f"series of {nodes:.0f} terms serve {share:.1%} of the (row, neuron) pairs"
        counts = int(outliers[served].sum()), int(sharp[served].sum())
        return MethodChoice("table", reason, share, nodes, *counts)
