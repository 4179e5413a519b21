"""Finds the columns that held-out rows show to be useless."""

import functools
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
_SHUFFLES = 8
_STANDARD_ERRORS = 2.0
_LUCK = 4.0  # Luck can raise the log-likelihood of all rows by about this much.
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
    tested = []
    for fold in folds.unique():
        own, network = folds == fold, ColumnNetwork.of(network_of(int(fold)), scaling)
        encoded, counts = features[picks[own].numpy()], evidence * shares[own].numpy()
        scores[own] = network.scores(inputs := network.inputs(encoded))
        tested.append((network, inputs))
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
    unproven = gain <= margin.clamp(max=_LUCK * task.dispersion(float(losses @ shares)) / evidence)
    joint_gain, joint_error = gain_and_error(scores - torch.tensordot(unproven.double(), parts, 1))
    whole = gain_and_error(task.constant(rows.targets, rows.weights).expand_as(scores))[0]
    useless = gain + margin <= 0
    if joint_gain <= joint_error:
        useless |= gain + margin <= _NEGLIGIBLE * whole
    if joint_gain <= 0:
        useless |= gain <= 0

    # Of two columns that say the same, each is useless beside the other, but one must stay.
    def loss_without(columns: list[int]) -> tuple[Tensor, Tensor]:
        return gain_and_error(torch.cat([_shuffled_scores(*each, columns) for each in tested]))

    found = [c for c in (unproven & useless).nonzero()[:, 0].tolist() if c not in scaling.ignored]
    is_ranked = False
    while found and (joint := loss_without(found))[0] > _STANDARD_ERRORS * joint[1]:
        if not is_ranked:
            is_ranked, found = True, sorted(found, key=lambda c: float(loss_without([c])[0]))
        found.pop()
    return found


def _shuffled_scores(network: ColumnNetwork, inputs: Tensor, columns: list[int]) -> Tensor:
    """Returns each row's mean score when it takes these columns together from other rows."""
    own = functools.reduce(torch.add, (network.parts(inputs, [c])[0] for c in columns))
    others = network.sums(inputs) - own
    # The rows of a fold are in a random order.
    shifts = (len(inputs) * turn // (_SHUFFLES + 1) for turn in range(1, _SHUFFLES + 1))
    return torch.stack([network.rest(others + own.roll(shift, 0)) for shift in shifts]).mean(0)
