"""Chooses between the exact kernel and a table, and describes that choice for people."""

import torch
from torch import Tensor

from ..._core.curves import Spec, point_count
from ..base import Backend, MethodChoice
from . import cost, plan, trust
from .launch import Machine, machine_of, once_per_shape, precision_of
from .rational import layer as rational
from .rational.plan import PAIRS
from .series.layer import FORWARD_DECAYS
from .series.planning import make_plan

_FEWEST_TABLE_ROWS = 16


def why_exact(backend: Backend, x: Tensor, curves: Tensor, spec: Spec) -> str | None:
    """Returns why a call takes the exact kernel, or None if it takes a table.

    It judges by the shapes alone, so that nothing but a series' first check waits for the GPU.
    """
    if spec.method == "exact":
        return "it was asked for"
    if spec.order:
        return "a GPU has no table for derivatives"
    if curves.dtype != torch.float32:
        return "a table cannot hold the tolerances of float64"
    if point_count(curves) == 1:
        return "a table cannot hold the gradients of a curve with one control point"
    if len(x) < _FEWEST_TABLE_ROWS or not curves.numel():
        return f"a table has no use for these {len(x)} rows x {curves.shape[2]} outputs"
    if spec.method == "table":
        return None
    sizes = *x.shape, curves.shape[2], point_count(curves)
    loops = "cauchy" if spec.kernel.is_rational else "fitted"
    if cause := _why_table_loses(machine_of(x.device), sizes, loops, precision_of(spec)):
        return cause
    cause = trust.why_untrusted(backend, x.device, spec)
    return cause and f"a table would be faster, but {cause}"


@once_per_shape
def _why_table_loses(
    machine: Machine, sizes: tuple[int, int, int, int], kernel: str, precision: str
) -> str | None:
    if not machine.capability:
        return "nothing is known of what a table costs on this kind of device"
    exact, table = cost.step_seconds(machine, *sizes, kernel, precision)
    if table < exact:
        return None
    return f"a step with a table would take an estimated {table / exact:.2f} times as long"


def _chebyshev_counts(x: Tensor, curves: Tensor, spec: Spec) -> list[Tensor]:
    found = make_plan(x, curves, *FORWARD_DECAYS[precision_of(spec)]).counts.cpu()
    return [found[:, index.value] for index in (plan.OUTLIERS, plan.SHARP_NEURONS, plan.ORDERS)]


def _rational_counts(x: Tensor, curves: Tensor, spec: Spec) -> list[Tensor]:
    left, terms = [], []
    for own, group in rational.forward_plans(x, curves, spec):
        left.append(own.leftovers.cpu().sum(1))
        # Besides the pairs, there are the line and the envelope.
        longest = 2 + 2 * own.counts.cpu()[..., PAIRS.value].amax(1)
        terms.append(longest.repeat_interleave(group)[: len(own.leftovers)])
    return [torch.zeros_like(torch.cat(left)), torch.cat(left), torch.cat(terms)]


def describe(backend: Backend, x: Tensor, curves: Tensor, spec: Spec) -> MethodChoice:
    """Plans the forward pass, and waits for the GPU to say what the series serves."""
    if cause := why_exact(backend, x, curves, spec):
        return MethodChoice("exact", cause)
    (rows, inputs), outputs = x.shape, curves.shape[2]
    counts = _rational_counts if spec.kernel.is_rational else _chebyshev_counts
    outliers, sharp, terms = counts(x, curves, spec)  # Each has one number for each input.
    pairs = (rows - outliers) * (outputs - sharp)
    served = pairs > 0
    if not served.any():
        return MethodChoice("exact", f"no series can serve these {rows} rows x {outputs} outputs")
    share = int(pairs.sum()) / (rows * inputs * outputs)
    length = float(terms[served].double().mean())
    reason = f"series of {length:.0f} terms serve {share:.1%} of the (row, neuron) pairs"
    left = int(outliers[served].sum()), int(sharp[served].sum())
    return MethodChoice("table", reason, share, length, *left)
