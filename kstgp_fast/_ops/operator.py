"""What describes an operator. dispatch.py and registration.py do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core.curves import Grads, Kept, Spec
from ..backends.base import Backend


class Plan(NamedTuple):
    """What checking a call finds out. It depends on no tensor's values or strides."""

    spec: Spec
    result_shape: tuple[int, ...]
    channel_dim: int | None = None  # where x has its channels, in the "channels" layout
    is_arranged: bool = True  # The operands already have the ranks and dtypes that backends take.


class Operator(ABC):
    """A differentiable function of tensors, with a validator and a forward and backward pass.

    `Operands` and `Options` are named tuples, and their annotations make the schema of
    ``torch.ops.kstgp_fast.<name>``. Exported programs store those names, so a later release may
    only append options that have defaults. The result has the first operand's dtype and device.
    """

    name: ClassVar[str]
    Operands: ClassVar[Any]
    Options: ClassVar[Any]
    # Whether an exported graph holds torch's standard operators in place of this one.
    exports_standard_operators: ClassVar[bool] = False
    # Whether it has `kept_types`, with which a compiled graph keeps what the direct route does.
    keeps_when_compiled: ClassVar[bool] = False

    # The registered operators, which registration.py sets.
    traced: Any
    traced_keeping: Any
    traced_backward: Any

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

    def kept_types(self, operands: Any, plan: Plan) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype that any backend would give each field of Kept."""
        return []

    def recompute_kept(self, operands: Any, plan: Plan) -> Kept:
        """What `forward` keeps, but with a graph, for a backward pass that is differentiated."""
        return Kept()
