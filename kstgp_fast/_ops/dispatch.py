"""Takes every call of an operator down one route, and its gradient back.

The routes exist because no one mechanism of torch is both quick and right everywhere. A custom
Function over raw pointers gives garbage under a tracer. A registered operator costs three times as
much to call, and silently gives zeros in forward mode.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import saving, torch_private
from .._core.curves import Grads, Kept
from ..backends import backend_for, using
from ..backends.base import Backend
from ..backends.reference import REFERENCE, STANDARD_OPERATORS
from .operator import Operator, Plan

_MOST_PLANS = 4096
_plans: dict[object, Plan] = {}


class Route(enum.Enum):
    DIRECT = "Python calls the backend, inside one autograd Function."
    TRACED = "torch's dispatcher calls the backend, so that tracers see one registered operator."
    FORMULAS = "The formulas run as torch operations, which any transform can see through."


def choose_route(tensors: Sequence[Tensor | None], grad: Tensor | None = None) -> Route:
    """The route of a forward pass, or with `grad` that of a backward pass."""
    if torch_private.in_transform():
        return Route.FORMULAS
    if grad is None:
        return Route.DIRECT if torch_private.is_readable(tensors) else Route.TRACED
    if torch.is_grad_enabled() or torch_private.is_batched_gradient(grad):
        return Route.FORMULAS
    return Route.DIRECT if torch_private.is_readable((grad, *tensors)) else Route.TRACED


def call(operator: Operator, operands: Any, options: Any, known: Tensor | None = None) -> Tensor:
    """Checks the call and returns the operator's result, differentiable in every way.

    A caller that has the result already passes it as `known`, and only gains its gradient.
    """
    route = choose_route(operands)
    if route is Route.DIRECT:
        keeps = torch.is_grad_enabled()
        plan, signature = remembered_plan(operator, operands, options, keeps)
        backend = backend_for(operands[0].device)
        if not keeps:
            return operator.forward(backend, operands, plan)[0]
        details = operator, operands, options, plan, signature, backend, known
        return _apply_direct(*operands, details)
    plan = operator.check(operands, options)
    if route is Route.FORMULAS:
        return operator.forward(REFERENCE, operands, plan)[0]
    is_stored = torch_private.is_exporting() or torch.jit.is_tracing()
    if is_stored and operator.exports_standard_operators:
        return operator.forward(STANDARD_OPERATORS, operands, plan)[0]
    # A stored graph must not depend on what this release's backends keep.
    may_keep = torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_stored
    result: Tensor
    if may_keep and operator.keeps_when_compiled and operands[0].device.type == "cpu":
        result = operator.traced_keeping(*operands, *options)[0]
    else:
        result = operator.traced(*operands, *options)
    return result


def remembered_plan(
    operator: Operator, operands: Any, options: Any, keeps: bool = False
) -> tuple[Plan, saving.Signature]:
    """In a small layer the checks would cost more than the arithmetic, and a model repeats them."""
    try:
        signature = saving.signature(operands)
        plan = _plans.get(key := (operator, signature, options, keeps))
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list has no hash.
        operator.check(operands, options)
        raise
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = operator.check(operands, options)
        plan = _plans[key] = plan._replace(spec=plan.spec._replace(keeps=keeps))
    return plan, signature


def run_forward(
    operator: Operator, backend: Backend, operands: Any, plan: Plan
) -> tuple[Tensor, Kept]:
    result, kept = operator.forward(backend, operands, plan)
    # Autograd would forbid changing a view in place, even one of a temporary.
    return result if result._base is None else result.detach(), kept


class _Direct(torch.autograd.Function):
    # It has no setup_context, since a Function with one costs three times as much to call.
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operator, operands, options, plan, signature, backend, known = arguments[-1]
        if known is None:
            result, kept = run_forward(operator, backend, operands, plan)
        else:
            result, kept = known.detach(), Kept()
        ctx.call = operator, options, plan, backend
        saving.save(ctx, operands + kept, signature)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, grad), None


_apply_direct = torch_private.bare_apply(_Direct)


def gradients(ctx: Any, grad: Tensor) -> Grads:
    """The backward pass of the direct and the traced route. A traced forward has no backend."""
    operator, options, plan, backend = ctx.call
    saved = saving.saved(ctx)
    count = len(operator.Operands._fields)
    operands, extras = operator.Operands(*saved[:count]), saved[count:]
    route, wanted = choose_route(saved, grad), ctx.needs_input_grad[:count]
    grads: Grads
    if route is Route.DIRECT and backend is not None:
        grads = operator.backward(backend, grad, operands, Kept(*extras), plan, wanted)
    elif route is Route.FORMULAS:
        kept = Kept()
        if backend is not None and choose_route((grad,)) is Route.DIRECT:
            # A physics-informed loss asks for x's gradient alone, several times in each step.
            wanted = torch_private.gradients_in_use(ctx, operands, wanted)
            with using(backend):
                kept = operator.recompute_kept(operands, plan)
        grads = operator.backward(REFERENCE, grad, operands, kept, plan, wanted)
    else:
        # Only a traced forward leaves its extras in the form that the operator takes.
        buffers = extras if backend is None else ()
        found = operator.traced_backward(grad, wanted, buffers, *operands, *options)
        grads = saving.with_gaps(found, wanted)
    return grads
