"""Many networks of one shape, which run in one call for each layer."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .._core import checks
from .activation import GPActivation
from .base import CurveModule, check_model, check_whole
from .form import FormedModule
from .members import JOINERS, StatelessMembers, own_tensors
from .stacks import is_plain, stacked_modules


def _description(module: nn.Module) -> dict[str, Any]:
    """Everything that the members' modules in one place must agree in."""
    found: dict[str, Any] = {"class": type(module).__name__}
    for name, tensor in own_tensors(module).items():
        found[name] = tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad
    if not isinstance(module, CurveModule):
        plain = bool | int | float | str | tuple
        return (
            found
            | {"settings": repr(module)}
            | {
                name: value
                for name, value in vars(module).items()
                if isinstance(value, plain) and name != "training"
            }
        )
    return (
        found
        | module.form()
        | {name: getattr(module, name, None) for name in ("num_features", "dim")}
    )


def _joined(name: str, modules: Sequence[nn.Module]) -> nn.Module:
    first, wanted = modules[0], _description(modules[0])
    kind = next((kind for kind in JOINERS if isinstance(first, kind)), type(first))
    for index, module in enumerate(modules):
        found = _description(module)
        for key in wanted | found:
            if found.get(key) != wanted.get(key):
                raise ValueError(
                    f"the models must have one shape, but in {name}, the {key} is "
                    f"{wanted.get(key)} in model 0 and {found.get(key)} in model {index}"
                )
        is_known = kind in JOINERS and not any(module.children())
        if not is_plain(module, kind) or not (is_known or not own_tensors(module)):
            raise TypeError(
                f"an Ensemble cannot hold {name}, a {type(module).__name__}. It takes GPLinear, "
                "GPActivation, Scaler, nn.Linear and modules without tensors, with no forward "
                "hooks or parametrizations."
            )
    if isinstance(first, GPActivation) and first.num_features > 1 and first.dim not in (1, -1):
        raise ValueError(f"{name} must have its channels in x's columns; got dim={first.dim}")
    return JOINERS.get(kind, StatelessMembers)(modules)


class Ensemble(nn.Module):
    """Runs many networks of one shape, the *members*, in one call for each layer.

    It holds copies of their parameters. No member's output or gradient depends on another, so a
    loss that is summed over the members trains each as if it were alone.

    Args:
        models: each is a GPNetwork, a KSTNetwork or an nn.Sequential. Their layers may be GPLinear,
            GPActivation, Scaler, nn.Linear, or modules without tensors such as nn.GELU.

    Example:
        >>> ensemble = kg.Ensemble(kg.GPNetwork([5, 4, 1]) for _ in range(16))
        >>> ensemble(torch.rand(64, 5)).shape
        torch.Size([16, 64, 1])
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        is_one = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
        if is_one or not isinstance(models, Iterable):
            raise TypeError(f"models must be a list of networks; got a {type(models).__name__}")
        if not (models := list(models)):
            raise ValueError("models must hold at least one network")
        stacks = []
        for index, model in enumerate(models):
            check_model(model)
            check_whole("join", model)
            stacks.append(list(stacked_modules(model)))
            # A module that is used twice must be so in every member.
            uses = [(name, [m for _, m in stacks[-1]].index(module)) for name, module in stacks[-1]]
            if index == 0:
                first_uses = uses
            elif uses != first_uses:
                raise ValueError(
                    f"the models must have one shape, but model {index} has other layers"
                )
        distinct = [own_tensors(m) for m in dict.fromkeys(m for _, m in stacks[0])]
        if len({id(t) for own in distinct for t in own.values()}) < sum(map(len, distinct)):
            raise ValueError("an Ensemble cannot hold two layers that share a tensor")
        joined = {
            place: _joined(name, [stack[place][1] for stack in stacks])
            for place, (name, first) in enumerate(first_uses)
            if place == first
        }
        self.members = len(models)
        self.layers = nn.ModuleList(joined[first] for _, first in first_uses)
        # The first model with a placeholder for each layer, which `member` fills in. A tuple keeps
        # it out of the state.
        slots = {place: nn.Identity() for place in joined}
        memo: dict[int, object] = {id(stacks[0][place][1]): slot for place, slot in slots.items()}
        self._outline = copy.deepcopy(models[0], memo), slots
        self.train(models[0].training)

    def __len__(self) -> int:
        return self.members

    def member(self, index: int) -> nn.Module:
        """Copies one member out, as it is now.

        Args:
            index: its place among the models, which may count from the end.

        Returns:
            A model like the one that was given, which can be saved, frozen or explained.

        Example:
            >>> kg.Ensemble([kg.GPNetwork([5, 4, 1])] * 2).member(1).widths
            [5, 4, 1]
        """
        index = checks.integer("index", index, -self.members, self.members - 1)
        if any(
            isinstance(m, FormedModule) and not isinstance(m, CurveModule) for m in self.modules()
        ):
            raise TypeError("a frozen Ensemble has no members to give: take one out, and freeze it")
        outline, slots = self._outline
        layers: Any = self.layers
        memo = {id(slot): layers[place].member(index) for place, slot in slots.items()}
        return copy.deepcopy(outline, memo).train(self.training)

    def forward(self, x: Tensor) -> Tensor:
        """Gives ``(members, rows, outputs)``, for rows that the members share or their own."""
        checks.float_tensor("x", x)
        if x.dim() != 2 and (x.dim() != 3 or x.shape[0] != self.members):
            raise ValueError(
                f"x must have shape (rows, inputs) or ({self.members}, rows, inputs); "
                f"got {tuple(x.shape)}"
            )
        x = x.expand(self.members, -1, -1)
        for layer in self.layers:
            x = layer(x)
        return x

    def extra_repr(self) -> str:
        return f"members={self.members}"
