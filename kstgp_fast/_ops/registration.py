"""Registers an operator with torch.library, for whatever traces, compiles or exports it."""

import itertools
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import checks, saving, torch_private
from .._core.curves import Kept
from ..backends import backend_for
from ..backends.base import Backend
from . import dispatch, shapes
from .operator import Call, Operator, Plan

AnOperator = TypeVar("AnOperator", bound=Operator)

LIBRARY = torch.library.Library("kstgp_fast", "FRAGMENT")
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    bool: "bool",
    int: "int",
    float: "float",
    int | None: "int?",
    tuple[int, ...] | None: "int[]?",
}
# These are the dispatch keys at which torch.func and autograd first meet an operator.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
_AUTOGRAD_KEYS = [f"Autograd{kind}" for kind in ("CPU", "CUDA", "MPS", "XPU", "XLA", "PrivateUse1")]


class _Registration:
    """The functions that torch.library needs, all made from one operator's description.

    Anyone can call a registered operator, so each checks its arguments again.

    A graph fixes its shapes before it knows the backend. The keeping forward therefore returns
    *buffers* after its result: one for each field of Kept, and how many of the first the backend
    wrote. It serves the CPU alone, since reading that count would stall a GPU. Other buffers would
    need another name, since torch.compile's cache on disk outlives an upgrade of this package.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def split(self, arguments: Sequence[Any]) -> tuple[Any, Any]:
        """The dispatcher gives lists for tuples, and leaves out options that have their default."""
        count = len(self.operator.Operands._fields)
        options = [tuple(o) if isinstance(o, list) else o for o in arguments[count:]]
        return self.operator.Operands._make(arguments[:count]), self.operator.Options(*options)

    def forward(self, *arguments: Any) -> Tensor:
        operands, options = self.split(arguments)
        plan, backend = self.plan_and_backend(operands, options)
        with torch.no_grad():
            return dispatch.run_forward(self.operator, backend, operands, plan)[0]

    def fake_forward(self, *arguments: Any) -> Tensor:
        operands, options = self.split(arguments)
        plan = self.operator.check(operands, options)
        empty = shapes.empty_like_restored(operands[0], plan.result_shape, plan)
        return empty.to(plan.result_dtype or empty.dtype)

    def keeping_forward(self, *arguments: Any) -> list[Tensor]:
        operands, options = self.split(arguments)
        plan, backend = self.plan_and_backend(operands, options, keeps=True)
        with torch.no_grad():
            result, kept = dispatch.run_forward(self.operator, backend, operands, plan)
        written = [*itertools.takewhile(lambda tensor: tensor is not None, kept)]
        return [result, *self.buffers(operands, plan, written)]

    def fake_keeping_forward(self, *arguments: Any) -> list[Tensor]:
        operands, options = self.split(arguments)
        plan = self.operator.check(operands, options)
        return [self.fake_forward(*arguments), *self.buffers(operands, plan, [])]

    def buffers(self, operands: Any, plan: Plan, written: list[Any]) -> list[Tensor]:
        x, others = operands[0], self.operator.kept_types(operands, plan)[len(written) :]
        unwritten = [x.new_empty(shape, dtype=dtype) for shape, dtype in others]
        return [*written, *unwritten, x.new_full((), len(written), dtype=torch.int8)]

    def backward(
        self, grad: Tensor, wanted: list[bool], buffers: list[Tensor], *arguments: Any
    ) -> list[Tensor]:
        operands, options = self.split(arguments)
        plan, backend = self.plan_and_backend(operands, options)
        _check_backward(grad, wanted, operands, plan)
        kept = Kept()
        if buffers:
            *tensors, written = buffers
            found = [(t.shape, t.dtype) for t in tensors if t.is_cpu]
            if found != self.operator.kept_types(operands, plan):
                raise ValueError("buffers must be those of this call's keeping forward")
            kept = Kept(*tensors[: int(written)])
        with torch.no_grad():
            grads = self.operator.backward(backend, grad, operands, kept, plan, wanted)
        return [each for each in grads if each is not None]

    def fake_backward(
        self, grad: Tensor, wanted: list[bool], buffers: list[Tensor], *arguments: Any
    ) -> list[Tensor]:
        operands, options = self.split(arguments)
        plan = self.operator.check(operands, options)
        _check_backward(grad, wanted, operands, plan)
        first, *others = operands
        grads = [shapes.empty_like_restored(first, first.shape, plan)] if wanted[0] else []
        return grads + [
            t.new_empty(t.shape) for t, want in zip(others, wanted[1:], strict=True) if want
        ]

    def transformed_forward(self, *arguments: Any) -> Tensor | None:
        """The result if forward mode or torch.func is at work, and otherwise None."""
        if not dispatch.is_transformed(arguments[: len(self.operator.Operands._fields)]):
            return None
        return dispatch.call(self.operator, *self.split(arguments))

    def transformed_backward(
        self, grad: Tensor, wanted: list[bool], buffers: list[Tensor], *arguments: Any
    ) -> list[Tensor] | None:
        """The gradients if they may be differentiated again, and otherwise None."""
        operands, options = self.split(arguments)
        if not dispatch.is_transformed(operands, grad):
            return None
        plan = self.operator.check(operands, options)
        _check_backward(grad, wanted, operands, plan)
        own = Call(self.operator, options, plan, backend_for(grad.device, operands))
        grads = dispatch.backward(own, grad, operands, wanted)
        return [each for each in grads if each is not None]

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        operands, options = self.split(inputs)
        backend: Backend | None
        if torch_private.is_untraced(*operands):
            plan, backend = self.plan_and_backend(operands, options)
        else:
            plan, backend = self.operator.check(operands, options), None
        ctx.call = Call(self.operator, options, plan, backend)
        saving.save(ctx, operands)

    def setup_keeping_context(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        operands, options = self.split(inputs)
        ctx.call = Call(self.operator, options, self.operator.check(operands, options), None)
        ctx.mark_non_differentiable(*output[1:])
        saving.save(ctx, (*operands, *output[1:]))

    @torch_private.never_compiled
    def gradients(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = dispatch.gradients(ctx.call, ctx, ctx.saved_tensors, grad)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    @torch_private.never_compiled
    def keeping_gradients(self, ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        return self.gradients(ctx, grads[0])

    def flops(self, *arguments: Any, out_val: object) -> int:
        operands, options = self.split(arguments)
        return self.operator.flops(operands, self.operator.check(operands, options))

    def backward_flops(self, *arguments: Any, out_val: object) -> int:
        return 2 * self.flops(*arguments[3:], out_val=out_val)

    def plan_and_backend(
        self, operands: Any, options: Any, keeps: bool = False
    ) -> tuple[Plan, Backend]:
        own = dispatch.remembered_call(self.operator, operands, options, None, keeps)
        assert own.backend is not None
        return own.plan, own.backend


def _check_backward(grad: Tensor, wanted: Sequence[bool], operands: Any, plan: Plan) -> None:
    dtype = plan.result_dtype or operands[0].dtype
    checks.exact_tensor("grad", grad, plan.result_shape, dtype, operands[0].device)
    absent = any(want and t is None for want, t in zip(wanted, operands, strict=False))
    if len(wanted) != len(operands) or absent:
        raise ValueError(f"wanted must have a flag for each tensor that is given; got {wanted}")


def _schema(fields: Any) -> str:
    """The arguments that a named tuple's annotations and defaults describe."""
    words = []
    for name, kind in typing.get_type_hints(fields).items():
        default = f"={fields._field_defaults[name]!r}" if name in fields._field_defaults else ""
        words.append(f"{_SCHEMA_TYPES[kind]} {name}{default}")
    return ", ".join(words)


def _define(name: str, schema: str, run: Any, fake: Any) -> Any:
    LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, torch_private.never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kstgp_fast::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.kstgp_fast, name).default


def _divert(overload: Any, transformed: Callable[..., Any]) -> None:
    """Lets `transformed` answer a call before torch's own rules for the operator do.

    Those know only one backward pass, and silently give zeros for other derivatives of a graph.
    """

    def kernel_before(usual: Any) -> Callable[..., Any]:
        @torch_private.never_compiled
        def kernel(keys: Any, *arguments: Any) -> Any:
            result = transformed(*arguments)
            return usual.call_boxed(keys, *arguments) if result is None else result

        return kernel

    for key in (TRANSFORMS_KEY, *_AUTOGRAD_KEYS):
        usual = torch.library.get_kernel(overload, key)
        LIBRARY.impl(overload, kernel_before(usual), key, with_keyset=True)


def register(operator: AnOperator) -> AnOperator:
    """Defines ``kstgp_fast::<name>`` and its backward for the traced route."""
    own = _Registration(operator)
    arguments = f"{_schema(operator.Operands)}, {_schema(operator.Options)}"
    operator.traced = _define(
        operator.name, f"({arguments}) -> Tensor", own.forward, own.fake_forward
    )
    operator.traced_backward = _define(
        f"{operator.name}_backward",
        f"(Tensor grad, bool[] wanted, Tensor[] buffers, {arguments}) -> Tensor[]",
        own.backward,
        own.fake_backward,
    )
    torch.library.register_autograd(operator.traced, own.gradients, setup_context=own.setup_context)
    _divert(operator.traced, own.transformed_forward)
    _divert(operator.traced_backward, own.transformed_backward)
    operator.flop_formulas = {
        operator.traced.overloadpacket: own.flops,
        operator.traced_backward.overloadpacket: own.backward_flops,
    }
    if operator.keeps_when_compiled:
        operator.traced_keeping = _define(
            f"_{operator.name}_keeping",
            f"({arguments}) -> Tensor[]",
            own.keeping_forward,
            own.fake_keeping_forward,
        )
        torch.library.register_autograd(
            operator.traced_keeping, own.keeping_gradients, setup_context=own.setup_keeping_context
        )
    return operator
