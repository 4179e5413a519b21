"""Trains an estimator's network: two short trial runs set the penalties, then Adam descends."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.optim.adam import adam

from .._core.extras import require
from ..explain.analysis.neurons import neuron_values
from ..nn.network import KSTNetwork
from ..nn.optim import parameter_groups

History = dict[str, list[float]]
_BETA2 = 0.999
# A trial run takes the first share of the epochs. Penalties reach full size within the second.
_TRIAL_SHARE, _RAMP_SHARE = 0.25, 0.1
_NOISE_FLOOR, _CLEAN = 0.02, 0.05  # shares of the loss that stay unexplained


class Rows(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weights: Tensor  # with a mean of 1

    def take(self, indices: Tensor) -> "Rows":
        return Rows(*(column[indices] for column in self))


class Task(NamedTuple):
    loss: Callable[[Tensor, Rows], Tensor]
    null_loss: Callable[[Rows], float]  # of the best constant prediction
    score: Callable[[Tensor, Rows], Tensor]


@dataclass(frozen=True)
class Settings:
    epochs: int
    batch_size: int
    learning_rate: float
    position_lr_scale: float
    sparsity: float
    smoothness: float
    weight_decay: float
    patience: int | None  # None trains to the end
    progress: bool


def _cross_entropy(outputs: Tensor, rows: Rows) -> Tensor:
    if outputs.shape[1] == 1:
        return torch.nn.functional.binary_cross_entropy_with_logits(
            outputs[:, 0], rows.targets.to(outputs.dtype), rows.weights
        )
    losses = torch.nn.functional.cross_entropy(outputs, rows.targets, reduction="none")
    return (losses * rows.weights).mean()


def _accuracy(outputs: Tensor, rows: Rows) -> Tensor:
    predicted = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(1)
    return 1 - ((predicted != rows.targets) * rows.weights).mean()


def _squared_errors(outputs: Tensor, rows: Rows) -> Tensor:
    return ((outputs - rows.targets).square() * rows.weights[:, None]).mean(0)


def _r_squared(outputs: Tensor, rows: Rows) -> Tensor:
    variances = _squared_errors((rows.targets * rows.weights[:, None]).mean(0), rows)
    return torch.where(variances > 0, 1 - _squared_errors(outputs, rows) / variances, 0).mean()


def _entropy(rows: Rows) -> float:
    counts = torch.bincount(rows.targets.cpu(), rows.weights.cpu())
    return torch.special.entr(counts / counts.sum()).sum().item()


CLASSIFICATION = Task(_cross_entropy, _entropy, _accuracy)
# The targets are standardised.
REGRESSION = Task(lambda *pair: _squared_errors(*pair).mean(), lambda rows: 1.0, _r_squared)


class _Adam:
    """Takes torch's own Adam step, without the torch.optim.Adam class.

    That class imports Dynamo, which doubled the time of a process's first fit on a small table
    (from 1.1 s to 2.5 s).
    """

    def __init__(self, network: KSTNetwork, settings: Settings) -> None:
        self.groups = parameter_groups(
            network, settings.learning_rate, position_lr_scale=settings.position_lr_scale
        )
        for group in self.groups:
            for moment in ("means", "squares"):
                group[moment] = [torch.zeros_like(p) for p in group["params"]]
            group["steps"] = [p.new_zeros(()) for p in group["params"]]

    def step_size(self, parameter: Tensor) -> float:
        """Returns how far a unit of gradient moves a typical element, at the full rate."""
        group, index = next(
            (g, i) for g in self.groups for i, p in enumerate(g["params"]) if p is parameter
        )
        squares = group["squares"][index] / (1 - _BETA2 ** group["steps"][index])
        return float(group["lr"] / (squares.sqrt().mean() + 1e-8))

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        for group in self.groups:
            parameters = group["params"]
            adam(
                parameters,
                [p.grad for p in parameters],
                group["means"],
                group["squares"],
                [],
                group["steps"],
                fused=parameters[0].device.type in ("cpu", "cuda"),
                amsgrad=False,
                beta1=0.9,
                beta2=_BETA2,
                lr=rate_factor * group["lr"],
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
            for parameter in parameters:
                parameter.grad = None


def _batch_objective(network: KSTNetwork, task: Task, batch: Rows, sparsity: float) -> Tensor:
    if not sparsity:
        return task.loss(network(batch.inputs), batch)
    # The penalty needs each inner curve's values, and their sum is the inner layer's output.
    values = neuron_values(network.inner, batch.inputs)
    loss = task.loss(network.outer(values.sum(2)), batch)
    spreads = torch.linalg.vector_norm(values - values.mean(0), dim=0)
    return loss.add(spreads.sum(), alpha=sparsity / math.sqrt(len(values)))


def _permutation(rows: Rows, generator: Generator) -> Tensor:
    order = torch.randperm(len(rows.inputs), generator=generator, device="cpu")
    return order.to(rows.inputs.device)


def _shrinkers(
    network: KSTNetwork, optimizer: _Adam, settings: Settings, weight: float
) -> list[tuple[Tensor, Tensor]]:
    """Pairs each parameter with the matrix of one implicit step on its quadratic penalties.

    As gradients, stiff penalties would swamp Adam's moments and stall the directions that they
    leave free.
    """
    identity = torch.eye(network.inner.num_points, dtype=torch.float64, device="cpu")
    bends = identity.diff(2)
    smooth = settings.smoothness * bends @ bends.T
    pairs: list[tuple[Tensor, Tensor]] = []
    for layer in (network.inner, network.outer):
        # Positions are penalised too, since unevenly spaced points also bend a curve.
        penalties = smooth, smooth + settings.weight_decay * identity
        for parameter, penalty in zip((layer.control_x, layer.control_y), penalties, strict=True):
            if weight and penalty.any():
                step = 2 * weight * optimizer.step_size(parameter)
                # The cast comes before the move, since MPS has no float64.
                matrix = (identity + step * penalty).inverse().to(parameter.dtype)
                pairs.append((parameter, matrix.to(parameter.device)))
    return pairs


def train(
    build: Callable[[int], KSTNetwork],
    task: Task,
    rows: Rows,
    validation: Rows | None,
    settings: Settings,
    generator: Generator,
) -> tuple[KSTNetwork, History, int]:
    """Returns the network, each epoch's figures, and the epoch of the weights kept.

    `build(i)` gives the i-th untrained network.
    """
    network, weight = build(0), 0.0
    if len(rows.inputs) >= 5 and (settings.smoothness or settings.weight_decay):
        tried = [copy.deepcopy(network), build(1)]
        unexplained = _trial_runs(tried, task, rows, settings, generator)
        least = min(unexplained)
        # Noisy data gets strong penalties, and clean data gets weak ones.
        weight = (min(least, 1) + _NOISE_FLOOR) ** 3
        # Clean data goes on from the better trial, which avoids a poor local optimum. Noisy data
        # starts afresh, since the trials may have overfitted.
        if least < _CLEAN:
            network = tried[unexplained.index(least)]
    settings = replace(
        settings,
        smoothness=weight * settings.smoothness,
        weight_decay=weight * settings.weight_decay,
    )
    return network, *_descend(network, task, rows, validation, settings, generator)


def _trial_runs(
    networks: list[KSTNetwork], task: Task, rows: Rows, settings: Settings, generator: Generator
) -> list[float]:
    """Trains each network briefly, and returns the share of the held-out loss that it leaves."""
    order = _permutation(rows, generator)
    held_out, kept = map(rows.take, order.tensor_split([len(order) // 5]))
    epochs = math.ceil(_TRIAL_SHARE * settings.epochs)
    trial = replace(
        settings, epochs=epochs, smoothness=0, weight_decay=0, patience=None, progress=False
    )
    null_loss = task.null_loss(rows) * held_out.weights.mean().item() + 1e-30
    histories = (_descend(net, task, kept, held_out, trial, generator)[0] for net in networks)
    return [min(history["validation_loss"]) / null_loss for history in histories]


def _descend(
    network: KSTNetwork,
    task: Task,
    rows: Rows,
    validation: Rows | None,
    settings: Settings,
    generator: Generator,
) -> tuple[History, int]:
    """Runs Adam with cosine decay, and returns the history and the epoch that was kept."""
    optimizer = _Adam(network, settings)
    batches = math.ceil(len(rows.inputs) / settings.batch_size)
    history: History = {}
    best_loss, best_epoch, best_state = math.inf, 0, None

    epochs: Iterable[int] = range(settings.epochs)
    bar = None
    if settings.progress:
        require("the progress bar", "tqdm")
        from tqdm.auto import tqdm

        epochs = bar = tqdm(epochs, desc="training", unit="epoch")
    for epoch in epochs:
        rate_factor = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        ramp = min(epoch / (_RAMP_SHARE * settings.epochs), 1)
        shrinkers = _shrinkers(network, optimizer, settings, rate_factor * ramp)
        # The batches are of equal size, since a last one of a few rows would give a wild step.
        shuffled = (c.tensor_split(batches) for c in rows.take(_permutation(rows, generator)))
        for batch in map(Rows, *shuffled):
            _batch_objective(network, task, batch, settings.sparsity).backward()
            optimizer.step(rate_factor)
            with torch.no_grad():
                for parameter, matrix in shrinkers:
                    parameter.copy_(parameter @ matrix)

        figures = _measure(network, task, rows, "train")
        if not math.isfinite(figures["train_loss"]):
            raise ValueError(f"training diverged in epoch {epoch + 1}; lower learning_rate")
        if validation is not None:
            figures |= _measure(network, task, validation, "validation")
        for name, value in figures.items():
            history.setdefault(name, []).append(value)
        if bar is not None:
            bar.set_postfix(loss=f"{figures['train_loss']:.3g}", refresh=False)
        if settings.patience is None:
            best_epoch = epoch
        elif figures["validation_loss"] < best_loss:
            best_loss, best_epoch = figures["validation_loss"], epoch
            best_state = copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= settings.patience:
            break
    if best_state is not None:
        network.load_state_dict(best_state)
    return history, best_epoch + 1


@torch.no_grad()
def _measure(network: KSTNetwork, task: Task, rows: Rows, name: str) -> dict[str, float]:
    outputs = network(rows.inputs)
    return {
        f"{name}_loss": task.loss(outputs, rows).item(),
        f"{name}_score": task.score(outputs, rows).item(),
    }
