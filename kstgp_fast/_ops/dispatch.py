"""Takes every call of an operator down one route, and its gradient back.

The routes exist because no one mechanism of torch is both quick and right everywhere. A custom
Function over raw pointers gives garbage under a tracer. A registered operator costs three times as
much to call, and silently gives zeros in forward mode. Tracers cannot follow a Function through
torch.func's transforms.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import saving, torch_private, wrappers
from .._core.curves import Grads, Kept
from ..backends import backend_for
from ..backends.base import Backend
from ..backends.reference import REFERENCE
from ..backends.standard import STANDARD_OPERATORS
from .gradients import BackwardPass
from .operator import Batch, Call, Operator, Plan, Tensors
from .transforms import Results, Transformable

_MOST_CALLS = 4096
_calls: dict[object, Call] = {}


class Route(enum.Enum):
    DIRECT = "Python calls the backend, inside an autograd Function."
    TRACED = "torch's dispatcher calls the backend, so that tracers see one registered operator."
    FORMULAS = "The formulas run as torch operations, which any transform can see through."


def is_transformed(tensors: Tensors, grad: Tensor | None = None) -> bool:
    """Whether a transform is at work on a forward pass, or with `grad` on a backward pass.

    A backward pass that builds a graph counts too.
    """
    if grad is None:
        return torch_private.in_transform(tensors)
    if torch.is_grad_enabled() or wrappers.is_opaque(grad):
        return True
    return torch_private.in_transform((grad, *tensors))


def choose_route(tensors: Tensors, grad: Tensor | None = None) -> Route:
    """The route of a forward pass, or with `grad` that of a backward pass."""
    given = [tensor for tensor in (grad, *tensors) if tensor is not None]
    if not is_transformed(tensors, grad):
        return Route.DIRECT if torch_private.is_readable(given) else Route.TRACED
    if not (torch_private.is_untraced(*given) and torch_private.functions_may_run()):
        return Route.FORMULAS
    return Route.DIRECT if all(map(wrappers.has_memory, given)) else Route.FORMULAS


def call(
    operator: Operator,
    operands: Any,
    options: Any,
    known: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Checks the call and returns the operator's result, differentiable in every way.

    A caller that has the result already passes it as `known`, and only gains its gradient. A rule
    that calls another operator passes its own backend on.
    """
    if (signature := torch_private.readable_signature(operands)) is not None:
        keeps = False
        if torch.is_grad_enabled():
            for tensor in operands:
                keeps = keeps or (tensor is not None and tensor.requires_grad)
        own = remembered_call(operator, operands, options, backend, keeps, signature)
        if keeps:
            tracked: Tensor = _apply_direct(*operands, (own, operands, signature, known))
            return tracked
        if own.whole is not None:
            return own.whole.forward(operands)[0]
        assert own.backend is not None
        return operator.forward(own.backend, operands, own.plan)[0]
    route = choose_route(operands)
    if route is Route.DIRECT:
        own = remembered_call(operator, operands, options, backend)
        by_steps = operator.has_steps_in_forward_mode and torch_private.in_forward_mode(operands)
        if by_steps or own.backend is REFERENCE:
            return operator.forward(own.steps(operands), operands, own.plan)[0]
        return ForwardPass(own).apply(operands)[0]
    plan = operator.check(operands, options)
    if route is Route.FORMULAS:
        return operator.forward(REFERENCE, operands, plan)[0]
    is_stored = torch_private.is_exporting() or torch.jit.is_tracing()
    if is_stored and operator.exports_standard_operators:
        return operator.forward(STANDARD_OPERATORS, operands, plan)[0]
    _inform_flop_counters(operator)
    # A stored graph must not depend on what this release's backends keep.
    may_keep = torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_stored
    result: Tensor
    if may_keep and operator.keeps_when_compiled and operands[0].device.type == "cpu":
        result = operator.traced_keeping(*operands, *options)[0]
    else:
        result = operator.traced(*operands, *options)
    return result


def _inform_flop_counters(operator: Operator) -> None:
    """Registering the formulas for good would import Triton, so each counter at work gets them."""
    if not torch.compiler.is_compiling():
        for formulas in torch_private.active_flop_formulas():
            for key, formula in operator.flop_formulas.items():
                formulas.setdefault(key, formula)


def remembered_call(
    operator: Operator,
    operands: Any,
    options: Any,
    backend: Backend | None,
    keeps: bool = False,
    signature: saving.Signature | None = None,
) -> Call:
    """In a small layer the checks would cost more than the arithmetic, and a model repeats them."""
    try:
        backend = backend or backend_for(operands[0].device, operands)
        if signature is None:
            signature = saving.signature(operands), *[t is None or t.layout for t in operands]
        own = _calls.get(key := (operator, signature, options, backend, keeps))
    except (AttributeError, RuntimeError, TypeError):  # The check names what is wrong.
        operator.check(operands, options)
        raise
    if own is None:
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        plan = operator.check(operands, options)
        plan = plan._replace(spec=plan.spec._replace(keeps=keeps))
        whole = operator.whole_pass(backend, operands, plan)
        own = _calls[key] = Call(operator, options, plan, backend, whole)
    return own


def run_forward(
    operator: Operator, backend: Backend, operands: Any, plan: Plan
) -> tuple[Tensor, Kept]:
    """The forward pass with the plan's dtype, where a backend may have given autocast's."""
    result, kept = operator.forward(backend, operands, plan)
    result = result.to(plan.result_dtype or operands[0].dtype)
    # Autograd would forbid changing a view in place, even one of a temporary.
    return result if result._base is None else result.detach(), kept


class _Direct(torch.autograd.Function):
    # It has no setup_context, since a Function with one costs three times as much to call.
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        own, operands, signature, known = arguments[-1]
        if known is not None:
            result, kept = known.detach(), Kept()
        elif own.whole is not None:
            result, kept = own.whole.forward(operands)
        else:
            result, kept = own.operator.forward(own.backend, operands, own.plan)
        ctx.call, ctx.signature = own, signature + saving.signature(kept)
        ctx.save_for_backward(*operands, *kept)
        # Autograd would forbid changing a view in place, even one of a temporary.
        return result if result._base is None else result.detach()

    @staticmethod
    @torch_private.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        own, saved = ctx.call, ctx.saved_tensors
        signature = torch_private.readable_signature((*saved, grad))
        if torch.is_grad_enabled() or signature is None or signature[:-3] != ctx.signature:
            return *gradients(own, ctx, saved, grad), None
        (operator, _, plan, backend, whole), wanted = own, ctx.needs_input_grad[:-1]
        operands, kept = saved[: len(wanted)], saved[len(wanted) :]
        if whole is None or (grads := whole.backward(grad, operands, kept, wanted)) is None:
            operands, kept = operator.Operands(*operands), Kept(*kept)
            grads = operator.backward(backend, grad, operands, kept, plan, wanted)
        return *grads, None


_apply_direct = torch_private.bare_apply(_Direct)


class ForwardPass(Transformable):
    """A call under a transform."""

    def __init__(self, own: Call) -> None:
        self.call, self.options = own, own.options

    def on(self, tensors: Tensors, **changes: Any) -> Tensor:
        """Calls the operator on other tensors, perhaps with some options changed."""
        operator, options, _, backend, _ = self.call
        options = options._replace(**changes) if changes else options
        return call(operator, operator.Operands(*tensors), options, None, backend)

    def forward(self, tensors: Tensors) -> Results:
        operator, _, plan, backend, _ = self.call
        assert backend is not None
        return run_forward(operator, backend, operator.Operands(*tensors), plan)[:1]

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Grads:
        return gradients(self.call, ctx, ctx.saved_tensors, grads[0])

    def jvp(self, tensors: Tensors, tangents: Tensors) -> Results:
        operator, operands = self.call.operator, self.call.operator.Operands(*tensors)
        return [operator.tangent(self.call.steps(operands), operands, tangents, self.call.plan)]

    def vmap(self, tensors: Tensors, batch: Batch) -> Results | None:
        result = self.call.operator.vmap(self, tensors, batch)
        return None if result is None else [result]


def gradients(own: Call, ctx: Any, saved: tuple[Any, ...], grad: Tensor) -> Grads:
    """The backward pass of every route's autograd node."""
    saved, count = saving.checked(ctx, saved), len(own.operator.Operands._fields)
    operands, wanted = own.operator.Operands(*saved[:count]), ctx.needs_input_grad[:count]
    grad, route = grad.to(own.plan.result_dtype or saved[0].dtype), choose_route(saved, grad)
    if route is Route.DIRECT and torch.is_grad_enabled():
        # A physics-informed loss asks for x's gradient alone, several times in each step.
        wanted = torch_private.gradients_in_use(ctx, operands, wanted)
    return backward(own, grad, operands, wanted, route, saved[count:])


def backward(
    own: Call,
    grad: Tensor,
    operands: Any,
    wanted: Sequence[bool],
    route: Route | None = None,
    extras: Tensors = (),
) -> Grads:
    """A call's wanted gradients. `extras` is what its forward pass kept."""
    operator, backend, route = own.operator, own.backend, route or choose_route(operands, grad)
    is_plain = route is not Route.FORMULAS and not is_transformed(operands, grad)
    if is_plain and route is Route.DIRECT and backend is not None:
        return operator.backward(backend, grad, operands, Kept(*extras), own.plan, wanted)
    if route is Route.FORMULAS:
        return operator.backward(REFERENCE, grad, operands, Kept(), own.plan, wanted)
    if is_plain:
        # Only a traced forward leaves its extras in the form that the operator takes.
        buffers = extras if backend is None else ()
        _inform_flop_counters(operator)
        found = operator.traced_backward(grad, wanted, buffers, *operands, *own.options)
        return saving.with_gaps(found, wanted)
    tensors = [*map(wrappers.without_ended_transforms, (grad, *operands))]
    whole = BackwardPass(own, wanted)
    runs_whole = backend not in (None, REFERENCE) and any(
        wanted[k] for k in operator.parameter_operands
    )
    if runs_whole and not torch_private.in_forward_mode(tensors):
        return saving.with_gaps(whole.apply(tensors), wanted)
    return saving.with_gaps(whole.in_steps(*tensors), wanted)
