"""Time and memory of KSTNetwork against R, D and the number of ranks. Linux only.

    python bench/scaling.py memory | time | blocks | ranks

A step is a forward pass, a backward pass and an Adam update, in float32 with six points a curve.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import kstgp_fast as kg
from kstgp_fast.benchmark import timing

# The paper's kernel takes the most time and memory.
_Network = functools.partial(kg.KSTNetwork, kernel="fitted")
SIZES = [(256, 512), (512, 1024), (1024, 2048), (2048, 64), (2048, 409), (2048, 4096), (205, 4096)]
LARGEST = (2048, 4096)


def trainer(network: kg.KSTNetwork, rows: int, *, fused: bool = True) -> Callable[[], float]:
    """A function that takes one step on a fixed batch, and returns the loss before it."""
    optimizer = torch.optim.Adam(kg.parameter_groups(network, 1e-4), fused=fused)
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(rows, network.in_features, generator=generator) * 2 - 1
    target = (3 * x[:, :1]).sin()

    def step() -> float:
        optimizer.zero_grad()
        loss = (network(x) - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def median_seconds(steps: list[Callable[[], float]], rounds: int) -> list[float]:
    """Interleaved, after one step each that creates the optimizer's state."""
    return [*timing.interleaved(dict(enumerate(steps)), torch.device("cpu"), rounds).values()]


def peak_memory(
    rank: int, ranks: int, store: str, size: tuple[int, int], rows: int, blocks: bool, fused: bool
) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    trainer(_Network(2), 1)()  # Loads the code that any step needs.
    idle = timing.resident_bytes("VmRSS")
    options = {"block_size": "auto" if blocks else None, "device": "meta" if store else "cpu"}
    network = _Network(size[0], repetitions=size[1], **options)
    estimate = network.estimate(rows, ranks=ranks)
    if store:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
        kg.distributed.shard_units(network, dist.init_device_mesh("cpu", (ranks,)))
    step = trainer(network, rows, fused=fused)
    losses = [step() for _ in range(3)]
    peak = torch.tensor(timing.resident_bytes("VmHWM"))
    if store:
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        dist.destroy_process_group()
    state = estimate.parameter_bytes + estimate.gradient_bytes + estimate.optimizer_bytes
    if rank == 0:
        print(
            f"D={size[0]} R={size[1]} ranks={ranks} block={estimate.block_size} {fused=}: "
            f"state {state / 1e6:.0f} MB, estimate {estimate.training_bytes / 1e6:.0f} MB, "
            f"peak {peak / 1e6:.0f} MB = {peak / state:.2f} x state, "
            f"{(peak - idle) / 1e6:.0f} MB above idle = {(peak - idle) / state:.2f} x state, "
            f"losses {' '.join(f'{loss:.5f}' for loss in losses)}",
            flush=True,
        )


def memory(rows: int) -> None:
    cases = [(size, True, True) for size in SIZES]
    for size, blocks, fused in [*cases, (LARGEST, True, False), (LARGEST, False, True)]:
        torch.multiprocessing.spawn(peak_memory, (1, "", size, rows, blocks, fused))


def ranks(rows: int) -> None:
    for count in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            arguments = (count, Path(folder, "store").as_uri(), LARGEST, rows, True, True)
            torch.multiprocessing.spawn(peak_memory, arguments, count)


def step_time(rows: int) -> None:
    networks = [_Network(inputs, repetitions=count) for inputs, count in SIZES]
    times = median_seconds([trainer(network, rows) for network in networks], 3)
    seconds = dict(zip(SIZES, times, strict=True))
    for network, (size, taken) in zip(networks, seconds.items(), strict=True):
        estimate = network.estimate(rows)
        print(
            f"D={size[0]} R={size[1]} block={estimate.block_size}: {taken:.3f} s a step, "
            f"{taken / estimate.neurons * 1e9:.0f} ns a neuron"
        )
    print(f"4097 units take {seconds[LARGEST] / seconds[2048, 409]:.1f} x the time of 410")


def blocks(rows: int) -> None:
    settings = (None, 64, 128, 256)
    networks = [_Network(2048, repetitions=511, block_size=size) for size in settings]
    times = median_seconds([trainer(network, rows) for network in networks], 3)
    for size, taken in zip(settings, times, strict=True):
        print(f"D=2048 R=511 block={size}: {taken:.3f} s a step, {taken / times[0]:.2f} x")


if __name__ == "__main__":
    parts = {"memory": memory, "time": step_time, "blocks": blocks, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=64)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.rows)
