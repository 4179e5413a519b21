"""What describes an operator. dispatch.py and registration.py do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core import wrappers
from .._core.curves import Grads, Kept, Spec
from ..backends.base import Backend, WholePass
from ..backends.reference import REFERENCE

Tensors = Sequence[Tensor | None]


class Plan(NamedTuple):
    """What checking a call finds out. It depends on no tensor's values or strides."""

    spec: Spec
    result_shape: tuple[int, ...]
    channel_dim: int | None = None  # where x has its channels, in the "channels" layout
    is_arranged: bool = True  # The operands already have the ranks and dtypes that backends take.
    result_dtype: torch.dtype | None = None  # where it is not the first operand's


class Batch(NamedTuple):
    """One level of vmap. The tensors that it flags have its members as their first dimension."""

    size: int
    flags: Sequence[bool]

    def expanded(self, tensors: Tensors) -> list[Any]:
        """Gives the batch's dimension to the tensors that lack it."""
        pairs = zip(tensors, self.flags, strict=True)
        return [t if t is None or flag else t.expand(self.size, *t.shape) for t, flag in pairs]

    def members(self, tensors: Tensors) -> Iterator[tuple[Any, ...]]:
        # Indexing in place of unbind would give each member a gradient of the whole batch's size.
        pairs = zip(tensors, self.flags, strict=True)
        columns = [t.unbind() if flag and t is not None else [t] * self.size for t, flag in pairs]
        return zip(*columns, strict=True)


class Operator(ABC):
    """A differentiable function of tensors, with a validator and a forward and backward pass.

    `Operands` and `Options` are named tuples, and their annotations make the schema of
    ``torch.ops.kstgp_fast.<name>``. Exported programs store those names, so a later release may
    only append options that have defaults. The result is on the first operand's device.
    """

    name: ClassVar[str]
    Operands: ClassVar[Any]
    Options: ClassVar[Any]
    # Whether an exported graph holds torch's standard operators in place of this one.
    exports_standard_operators: ClassVar[bool] = False
    # Whether it has `kept_types`, with which a compiled graph keeps what the direct route does.
    keeps_when_compiled: ClassVar[bool] = False
    # Whether forward mode takes it apart into its `steps`. Otherwise it has a `tangent`.
    has_steps_in_forward_mode: ClassVar[bool] = True
    # The positions of the operands that hold the kernel's settings, which `steps` take as constant.
    kernel_operands: ClassVar[tuple[int, ...]] = ()
    # The positions of the operands whose gradients are seldom differentiated again.
    parameter_operands: ClassVar[tuple[int, ...]] = ()

    # The registered operators, which registration.py sets.
    traced: Any
    traced_keeping: Any
    traced_backward: Any
    flop_formulas: dict[Any, Any]  # for `traced` and `traced_backward`

    @abstractmethod
    def check(self, operands: Any, options: Any) -> Plan:
        """Raises unless the call is valid. Backends rely on it and check nothing."""

    @abstractmethod
    def forward(self, backend: Backend, operands: Any, plan: Plan) -> tuple[Tensor, Kept]:
        """The result, and what is worth keeping for `backward`."""

    @abstractmethod
    def backward(
        self,
        backend: Backend,
        grad: Tensor,
        operands: Any,
        kept: Kept,
        plan: Plan,
        wanted: Sequence[bool],
    ) -> Grads:
        """One entry for each operand: its gradient if that is wanted, and otherwise None."""

    def whole_pass(self, backend: Backend, operands: Any, plan: Plan) -> WholePass | None:
        """Passes of the backend's that take these operands as they are, for the direct route."""
        return None

    def kept_types(self, operands: Any, plan: Plan) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype that any backend would give each field of Kept."""
        return []

    def flops(self, operands: Any, plan: Plan) -> int:
        """The forward pass's work, for FlopCounterMode. The backward counts as twice that."""
        return 0

    def steps(self, backend: Backend) -> Backend:
        """Steps with which both passes become differentiable calls of simpler operators."""
        return REFERENCE

    def tangent(self, backend: Backend, operands: Any, tangents: Tensors, plan: Plan) -> Tensor:
        """The result's derivative along the operands' tangents."""
        raise NotImplementedError

    def vmap(self, call: Any, operands: Any, batch: Batch) -> Tensor | None:
        """The results of a batch from one dispatch.ForwardPass, or None to call each member."""
        return None

    def vmap_backward(
        self, backward: Any, tensors: Tensors, batch: Batch
    ) -> Sequence[Tensor] | None:
        """As `vmap`, for a gradients.BackwardPass of the incoming gradient and the operands."""
        return None


class Call(NamedTuple):
    """Everything about a call but its tensors. A traced call has no backend yet."""

    operator: Operator
    options: Any
    plan: Plan
    backend: Backend | None
    whole: WholePass | None = None

    def steps(self, operands: Any, wanted: Sequence[bool] = ()) -> Backend:
        """The operator's `steps`, or the formulas where a kernel setting is differentiated."""
        if self.backend is None or self.backend is REFERENCE:
            return REFERENCE
        indices = self.operator.kernel_operands
        is_wanted = wanted and any(wanted[index] for index in indices)
        if is_wanted or wrappers.is_differentiated([operands[index] for index in indices]):
            return REFERENCE
        return self.operator.steps(self.backend)
