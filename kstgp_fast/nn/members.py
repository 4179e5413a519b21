"""The layers of an Ensemble. Each does the work of one layer of every member in one call.

They map ``(members, rows, inputs)`` to ``(members, rows, outputs)``, and can give a member back.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.neurons import Parameters
from .._ops import calls
from .activation import GPActivation
from .base import held_like
from .form import is_form_key
from .linear import GPLinear
from .scaler import Scaler
from .summed import SummedModule


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not is_form_key(name)}


def _copied(module: nn.Module, value_of: Callable[[str, Tensor], Tensor]) -> Any:
    """Copies a module, with other values of any shape in place of its tensors."""
    memo: dict[int, object] = {}
    for name, old in own_tensors(module).items():
        value = value_of(name, old).detach().clone(memory_format=torch.contiguous_format)
        memo[id(old)] = held_like(old, value)
    return copy.deepcopy(module, memo)


def _joined(modules: Sequence[nn.Module], join: Callable[[str, list[Tensor]], Tensor]) -> Any:
    tensors = [own_tensors(module) for module in modules]
    return _copied(modules[0], lambda name, _: join(name, [own[name] for own in tensors]))


def _with_nan_in_values(parameters: Parameters) -> Parameters:
    """A NaN in a learned kernel would raise for all members. This spoils its curves alone."""
    control_x, control_y, *kernel = parameters
    marks = sum(0 * setting.detach() for setting in kernel if setting is not None)
    valid: list[Any] = [t if t is None else t.nan_to_num(1.0) for t in kernel]
    return control_x, control_y + marks[..., None].to(control_y.dtype), *valid  # type: ignore[index, return-value]


class GPLinearMembers(SummedModule):
    """The members' curves lie side by side, as the inputs of one layer.

    So control_y is ``(outputs, members * inputs, points)``, and the bias ``(members, outputs)``.
    """

    members: int
    in_features: int
    out_features: int

    @classmethod
    def of(cls, layers: Sequence[GPLinear]) -> "GPLinearMembers":
        def join(name: str, tensors: list[Tensor]) -> Tensor:
            return (
                torch.stack(tensors)
                if name == "bias"
                else torch.cat(tensors, min(tensors[0].dim() - 1, 1))
            )

        joined: GPLinearMembers = _joined(layers, join)
        joined.__class__, joined.members = cls, len(layers)
        return joined

    def member(self, index: int) -> nn.Module:
        def part(name: str, tensor: Tensor) -> Tensor:
            return (
                tensor[index]
                if name == "bias"
                else tensor.chunk(self.members, min(tensor.dim() - 1, 1))[index]
            )

        layer: nn.Module = _copied(self, part)
        del layer.members
        layer.__class__ = GPLinear
        return layer

    def curve_inputs(self, x: Tensor) -> Tensor:
        return x.movedim(0, -2).reshape(-1, self.members * self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        parameters, options = self.call_parameters(), self.call_options()
        parameters = _with_nan_in_values(parameters) if self.learn_kernel else parameters
        y = calls.layer(x, parameters, None, options._replace(members=self.members))
        return y if self.bias is None else y + self.bias[:, None].to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.members} x ({self.in_features}, {self.out_features}), {super().extra_repr()}"


class _JoinedActivation(GPActivation):
    def call_parameters(self) -> Parameters:
        parameters = super().call_parameters()
        return _with_nan_in_values(parameters) if self.learn_kernel else parameters


class ColumnMembers(nn.Module):
    """For a module that acts on each column alone. One wide module has all members' columns."""

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__()
        first, self.members = modules[0], len(modules)
        self.joined = joined = _joined(modules, lambda _, tensors: torch.cat(tensors))
        self._shares_a_curve = isinstance(first, GPActivation) and first.num_features == 1
        if isinstance(first, GPActivation):
            self._placement, joined.__class__ = (first.dim, first.inplace), _JoinedActivation
            joined.num_features, joined.groups = (
                n * self.members for n in (first.num_features, first.groups)
            )
            joined.dim, joined.inplace = 0 if self._shares_a_curve else -1, False

    def member(self, index: int) -> nn.Module:
        module = _copied(self.joined, lambda _, tensor: tensor.chunk(self.members)[index])
        if isinstance(module, GPActivation):
            module.__class__, (module.dim, module.inplace) = GPActivation, self._placement
            module.num_features //= self.members
            module.groups //= self.members
        found: nn.Module = module
        return found

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor
        if self._shares_a_curve:
            y = self.joined(x)
            return y
        if x.shape[2] != (columns := self.joined.num_features // self.members):
            raise ValueError(
                f"x must have {columns} features in its last dimension; got {tuple(x.shape)}"
            )
        y = self.joined(x.transpose(0, 1).flatten(1))
        return y.unflatten(1, (self.members, x.shape[2])).transpose(0, 1)


class LinearMembers(nn.Module):
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        tensors = own_tensors(_joined(layers, lambda _, tensors: torch.stack(tensors)))
        self.weight, self.bias = tensors["weight"], tensors.get("bias")

    def member(self, index: int) -> nn.Module:
        _, outputs, inputs = self.weight.shape
        layer = nn.Linear(inputs, outputs, self.bias is not None, device="meta")
        for name, tensor in self.named_parameters():
            setattr(layer, name, held_like(tensor, tensor[index].detach().clone()))
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return x @ self.weight.mT
        return torch.baddbmm(self.bias[:, None], x, self.weight.mT)


class StatelessMembers(nn.Module):
    """For a module without tensors, such as nn.GELU or nn.Dropout."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.module = copy.deepcopy(modules[0])

    def member(self, index: int) -> nn.Module:
        return copy.deepcopy(self.module)

    def forward(self, x: Tensor) -> Tensor:
        # Rows that the members share may not be overwritten.
        x = x.clone() if getattr(self.module, "inplace", False) else x
        y: Tensor = torch.vmap(self.module, randomness="different")(x)
        return y


JOINERS: dict[type[nn.Module], Callable[[Any], nn.Module]] = {
    GPLinear: GPLinearMembers.of,
    GPActivation: ColumnMembers,
    Scaler: ColumnMembers,
    nn.Linear: LinearMembers,
}
