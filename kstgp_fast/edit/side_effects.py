"""Keeps what a swapped module did besides its own arithmetic, and checks that on an example."""

import math

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._core import checks
from .._core.hooks import pre_hooks, set_pre_hooks, share_hooks
from . import editing

# An output may move by this share of its size through rounding alone, in a deep model.
_ROUNDING, _ROUNDING_IN_16_BITS = 0.01, 0.2
# These hooks compute a weight or a bias before each call.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


def weight_and_bias(name: str, module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Those that the module's next call would use. What a hook last left there may be stale."""
    hooks = [h for h in pre_hooks(module).values() if isinstance(h, _WEIGHT_HOOKS)]
    if "weight" in vars(module) and not hooks:
        raise TypeError(f"cannot swap {name}: its weight is no parameter, so it may be stale")
    with editing.evaluating(module), torch.enable_grad():  # The result tells whether it is trained.
        for hook in hooks:
            hook(module, ())
        return module.weight, module.bias  # type: ignore[return-value]


def carry_hooks(old: nn.Module, new: nn.Module) -> None:
    """Gives the new module the old one's hooks, except those that served its weight."""
    share_hooks(old, new)
    hooks = pre_hooks(old)
    if any(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks.values()):
        others = {key: hook for key, hook in hooks.items() if not isinstance(hook, _WEIGHT_HOOKS)}
        set_pre_hooks(new, others)


def called_module(model: nn.Module, name: str) -> nn.Module:
    """The module of this name, or one that computes the function which hides it.

    Each copy of a TransformerDecoderLayer, as in a TransformerDecoder, calls ReLU in this way.
    """
    owner, _, attribute = name.rpartition(".")
    called = getattr(model.get_submodule(owner), attribute)
    if called is nn.functional.relu:
        return nn.ReLU()
    if not isinstance(called, nn.Module):
        raise TypeError(f"cannot swap {name}: an attribute of that name hides the module")
    return called


def _outputs(model: nn.Module, example: editing.Inputs) -> list[Tensor]:
    with editing.evaluating(model), torch.random.fork_rng([]):
        found = editing.float_outputs(model, example)
    return [y.nan_to_num(0, 0, 0) for y in found if not (y.is_meta or y.is_nested)]


def _largest_move(before: list[Tensor], after: list[Tensor]) -> float:
    """The largest change of an output, as a share of its norm."""
    if [y.shape for y in before] != [y.shape for y in after]:
        return math.inf
    pairs = [(old.float(), new.float()) for old, new in zip(before, after, strict=True)]
    moves = [(new - old).norm() / old.norm() for old, new in pairs if old.any()]
    return max(map(float, moves), default=0.0)


class Trial:
    """Runs a model on an example before a swap, and again after it."""

    def __init__(self, model: nn.Module, example: editing.Inputs, is_exact: bool) -> None:
        self.model, self.example = model, example
        self.before = _outputs(model, example)
        # A model that keeps a state, or overwrites its input, does not even repeat itself.
        self.compares = is_exact and _largest_move(self.before, _outputs(model, example)) < 1e-4

    def require_no_change(self) -> None:
        try:
            after = _outputs(self.model, self.example)
        except Exception as error:  # The model ran before, so the swap is the cause.
            raise ValueError(
                f"after the swap, the model would fail on the example: {error}. A swapped layer "
                "has no weight to read, and takes its input by position. The model is unchanged."
            ) from error
        tensors = [*self.model.parameters(), *after]
        is_rough = any(
            t.dtype in checks.HALF_DTYPES or torch.is_autocast_enabled(t.device.type)
            for t in tensors
            if not t.is_meta
        )
        move = _largest_move(self.before, after) if self.compares else 0.0
        if move > (_ROUNDING_IN_16_BITS if is_rough else _ROUNDING):
            raise ValueError(
                f"the swap would move the model's output on the example by {move:.1%} of its size, "
                "so the model relies on more than these modules' functions. It is unchanged."
            )
