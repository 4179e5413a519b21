"""Warns where a swap changes a model in ways that the swapped modules alone do not show."""

import math
import warnings

import torch
from torch import Tensor, nn

from .._core import checks, torch_private
from . import editing

# An output may move by this share of its size through rounding alone, in a deep model.
_ROUNDING, _ROUNDING_IN_16_BITS = 0.01, 0.2


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=4)


def warn_of_lost_hooks(old: dict[str, nn.Module], new: dict[str, nn.Module]) -> None:
    gone = {name: m for name, m in old.items() if m not in new[name].children()}
    # accelerate installs its hooks as the instance's own forward method.
    hooked = [n for n, m in gone.items() if torch_private.has_hooks(m) or "forward" in vars(m)]
    if hooked:
        _warn(
            f"{hooked[0]} has hooks, which the swap drops. If they change its weight or output, as "
            "those of weight_norm and pruning do, the model's function changes: remove them first."
        )


def warn_of_hidden_modules(model: nn.Module, old: dict[str, nn.Module]) -> None:
    for name, module in old.items():
        owner, _, attribute = name.rpartition(".")
        if vars(model.get_submodule(owner)).get(attribute, module) is not module:
            _warn(
                f"{name} was never called, since an attribute of that name hid it, as ReLU does in "
                "a copied TransformerDecoderLayer. The new layer is called, so the outputs change."
            )
            return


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

    def warn_of_change(self) -> None:
        try:
            after = _outputs(self.model, self.example)
        except Exception as error:  # The model ran before, so the swap is the cause.
            _warn(
                f"after the swap, the model fails on the example: {error}. Note that a swapped "
                "layer has no weight to read, and takes its input by position."
            )
            return
        tensors = [*self.model.parameters(), *after]
        is_rough = any(
            t.dtype in checks.HALF_DTYPES or torch.is_autocast_enabled(t.device.type)
            for t in tensors
            if not t.is_meta
        )
        move = _largest_move(self.before, after) if self.compares else 0.0
        if move > (_ROUNDING_IN_16_BITS if is_rough else _ROUNDING):
            _warn(
                f"the swap moved the model's output on the example by {move:.1%} of its size. The "
                "model may rely on a hook, or on an in-place activation overwriting its input."
            )
