"""Removes the inputs and units that a trained model hardly uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.progress import progress_bar
from ..nn.linear import GPLinear
from ..nn.network.units import INNER, OUTER, named_tensors, unit_dim
from ..nn.optim import Optimizers
from . import ablation, editing
from .editing import EditReport


@dataclass(frozen=True)
class PruneReport(EditReport):
    """The result of `prune`. It numbers each layer's inputs as they were before the edit.

    Attributes:
        kept: for each layer, the inputs that remain.
        scores: for each layer, the score of every input.
    """

    kept: tuple[tuple[int, ...], ...]
    scores: tuple[tuple[float, ...], ...]

    @property
    def kept_inputs(self) -> list[int]:
        """The pruned model takes ``x[..., kept_inputs]``."""
        return list(self.kept[0])

    def __str__(self) -> str:
        pairs = zip(self.scores, self.kept, strict=True)
        widths = ", ".join(f"{len(scores)} -> {len(kept)}" for scores, kept in pairs)
        return f"widths {widths}; {super().__str__()}"


def _add_constant(layer: GPLinear, following: GPLinear | None, constant: Tensor) -> None:
    """Adds a constant to the layer's outputs, or has the following layer act as if it had."""
    if layer.bias is not None:
        layer.replace_tensor("bias", layer.bias + constant)
    elif following is not None:  # A curve moves with its points.
        following.replace_tensor("control_x", following.control_x - constant[:, None])
    else:
        layer.bias = nn.Parameter(constant.to(layer.control_y), layer.control_y.requires_grad)


def _select(layer: GPLinear, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    for name, tensor in named_tensors(layer).items():
        # A layer's outputs are units on the inner side, and its inputs on the outer.
        for side, kept in ((INNER, outputs), (OUTER, inputs)):
            if (dim := unit_dim(layer, side, name)) is not None:
                tensor = tensor.index_select(dim, torch.tensor(kept, device=tensor.device))
        layer.replace_tensor(name, tensor)
    # A default gain stays the default, so that a new layer of this size can take the state dict.
    if math.isclose(layer.gain, layer.in_features**-0.5):
        gain = len(inputs) ** -0.5
        layer.replace_tensor("control_y", layer.control_y * (layer.gain / gain))
        layer.gain = gain
    layer.in_features, layer.out_features = len(inputs), len(outputs)


def prune(
    model: nn.Module,
    x: Tensor,
    threshold: float = 0.01,
    *,
    inputs: bool = True,
    units: bool = True,
    max_change: float | None = None,
    exact: bool = False,
    optimizers: Optimizers = (),
    progress: bool = False,
) -> PruneReport:
    """Removes, in place, each input and hidden unit whose score is under `threshold`.

    A variable's score is how far the predictions for x move, over their standard deviation, when
    its curves are replaced by their mean. The model keeps that mean.

    Args:
        model: a GPNetwork, a KSTNetwork, a GPLinear or an nn.Sequential of GPLinear layers.
        x: a sample of the model's input.
        threshold: the least score that a variable needs to stay.
        inputs: whether inputs may go. The model then takes ``x[..., report.kept_inputs]``.
        units: whether hidden units may go.
        max_change: if the report's change would be larger, the call raises and undoes the edit.
        exact: whether every score must be exact, which takes cubic time in a stack of wide layers.
            By default such a stack gets linearised scores, and exact ones nearest the threshold.
        optimizers: those that are to go on training the model. Any other optimizer that holds a
            replaced parameter raises at its next step.
        progress: whether to show a progress bar, which needs tqdm.

    Returns:
        A report with the `scores`, the variables `kept` and the measured `change`.

    Example:
        >>> network, x = kg.KSTNetwork(3), torch.rand(50, 3)
        >>> x[:, 1] = 0.5
        >>> kg.prune(network, x, threshold=1e-4, units=False).kept_inputs
        [0, 2]
    """
    layers = editing.stacked_layers("prune", model)
    threshold = checks.real("threshold", threshold, least=0)
    checks.float_tensor("x", x)
    variables = sum(layer.in_features for layer in layers)
    with (
        editing.editing_layers(model, layers, optimizers),
        progress_bar(progress, "scoring", variables, "variable") as advance,
    ):
        before = editing.checked_start(model, x, max_change)[0].reshape(-1, layers[-1].out_features)
        rows = hidden = x.reshape(-1, x.shape[-1])
        kept, scores, constants, spread = [], [], [], editing.spread(before)
        for depth, layer in enumerate(layers):
            moves, means = ablation.input_effects(
                layers[depth:], hidden, threshold * spread, exact, advance
            )
            found = (moves / spread).tolist()
            allowed = units if depth else inputs
            keep = [i for i, score in enumerate(found) if not (allowed and score < threshold)]
            if not keep:
                raise ValueError(
                    f"threshold={threshold:g} would remove every {'unit' if depth else 'input'} of "
                    f"a layer, whose best score is {max(found):.3g}; the model is unchanged"
                )
            means[keep] = 0
            kept.append(tuple(keep))
            scores.append(tuple(found))
            constants.append(means.sum(0))
            hidden = layer(hidden)

        for layer, following, constant in zip(layers, [*layers[1:], None], constants, strict=True):
            if constant.any():
                _add_constant(layer, following, constant)
        first, outputs = layers[0], [*kept[1:], range(layers[-1].out_features)]
        if len(kept[0]) < first.in_features:
            columns = first.input_columns or range(first.in_features)
            first.input_columns = tuple(columns[index] for index in kept[0])
        for layer, own_inputs, own_outputs in zip(layers, kept, outputs, strict=True):
            _select(layer, own_inputs, own_outputs)
        after = editing.predictions(model, rows[:, list(kept[0])])
        report = editing.measured([before], after, max_change)
        return PruneReport(report.change, report.largest_change, tuple(kept), tuple(scores))
