"""Finds the columns that held-out rows show to be useless."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.columns import Array
from ..data.scaling import Scaling
from ..explain.analysis.by_columns import ColumnNetwork
from ..explain.analysis.importance import feature_contributions
from ..nn.network import KSTNetwork
from .folds import Folds

_VALUES = 4  # over which a column is averaged out
_STANDARD_ERRORS = 2.0
_LUCKY_ROWS = 8.0  # Luck can save about as much as the mean loss of this many rows.
_NEGLIGIBLE = 0.01  # as a share of the loss that the model saves over a constant


@torch.no_grad()
def useless_columns(
    dealt: Folds, network_of: Callable[[int], KSTNetwork], scaling: Scaling, features: Array
) -> list[int]:
    """Returns the columns that can be averaged out of each fold's network at no loss.

    A column is useless if it does harm, or if it shows no gain and rules out any that would matter.
    Many weak columns can help together, so the unproven ones are also judged as a whole: if they
    help, only proven harm counts, and if they do not, any does.
    """
    task, rows, held, evidence = dealt.task, dealt.rows, dealt.held, dealt.settings.evidence
    folds, picks = held.nonzero().T
    targets, shares = rows.targets[picks].double(), (held[folds, picks] / held.sum()).double()
    scores = targets.new_zeros(len(targets), task.outputs)
    parts = scores.new_zeros(features.shape[1], *scores.shape)
    for fold in folds.unique():
        own, network = folds == fold, ColumnNetwork.of(network_of(int(fold)), scaling)
        encoded, counts = features[picks[own].numpy()], evidence * shares[own].numpy()
        scores[own] = network.scores(inputs := network.inputs(encoded))
        for column, part in feature_contributions(network, encoded, inputs, counts, _VALUES):
            parts[column, own] = torch.from_numpy(part)
    losses = task.losses(scores, targets)

    def gain_and_error(other_scores: Tensor) -> tuple[Tensor, Tensor]:
        gains = task.losses(other_scores, targets) - losses
        gain = gains @ shares
        return gain, ((gains - gain).square() @ shares / evidence).sqrt()

    gain, error = map(torch.stack, zip(*(gain_and_error(scores - p) for p in parts), strict=True))
    margin = _STANDARD_ERRORS * error
    # A column that matters in a few rows has a wide error, but a gain that luck cannot give.
    unproven = gain <= margin.clamp(max=_LUCKY_ROWS * float(losses @ shares) / evidence)
    joint_gain, joint_error = gain_and_error(scores - torch.tensordot(unproven.double(), parts, 1))
    whole = gain_and_error(task.constant(rows.targets, rows.weights).expand_as(scores))[0]
    useless = gain + margin <= 0
    if joint_gain <= joint_error:
        useless |= gain + margin <= _NEGLIGIBLE * whole
    if joint_gain <= 0:
        useless |= gain <= 0
    return (unproven & useless).nonzero()[:, 0].tolist()
