"""Trains a KSTNetwork on a synthetic target, on one process or many, and resumes where it stopped.

    python examples/train_distributed.py
    torchrun --standalone --nproc-per-node 4 examples/train_distributed.py \\
        --parallel 2d --inputs 256 --repetitions kolmogorov --bf16 --checkpoints runs/wide

It uses NCCL where there are GPUs and gloo otherwise. Run it again, on any number of ranks and with
any --parallel, and it goes on from the newest checkpoint.
"""

import argparse
import datetime
import math
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kstgp_fast as kg


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", choices=("units", "ddp", "fsdp", "2d"), default="units")
    add("--data-ranks", type=positive, default=2, help="the data dimension of the 2d mesh")
    add("--inputs", type=positive, default=16)
    add("--repetitions", type=lambda text: int(text) if text.isdigit() else text, default=8)
    add("--rows", type=positive, default=192, help="in a batch, over all ranks")
    add("--steps", type=positive, default=200)
    add("--stop-at", type=positive, help="end this run early; a later one resumes")
    add("--lr", type=float, default=0.03)
    add("--bf16", action="store_true", help="mixed precision")
    add("--checkpoints", help="a folder that every rank sees")
    add("--save-every", type=positive, default=100)
    add("--log-every", type=positive, default=50)
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


class Target:
    """``sin(1.5 a) + 0.5 b + 0.35 b^2``, where a and b each add up a wave in every input.

    Half of its variance is beyond any additive model.
    """

    def __init__(self, inputs: int) -> None:
        draws = torch.rand(2, 2, inputs, generator=torch.Generator().manual_seed(2**31))
        self.frequency, self.phase = 1 + 2 * draws[0], 2 * math.pi * draws[1]
        waves = self._waves(torch.linspace(-1, 1, 201)[:, None])
        self.mean, self.sd = waves.mean(0).sum(-1), waves.var(0).sum(-1).sqrt()

    def _waves(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.phase, x[:, None], self.frequency).sin_()

    def batch(self, step: int, rows: int) -> tuple[Tensor, Tensor]:
        """A function of the step alone, so a resumed run sees the same data on any mesh."""
        generator = torch.Generator().manual_seed(step)
        x = torch.empty(rows, self.phase.shape[1]).uniform_(-1, 1, generator=generator)
        a, b = ((self._waves(x).sum(-1) - self.mean) / self.sd).unbind(1)
        return x, ((1.5 * a).sin() + 0.5 * b + 0.35 * b**2)[:, None]


def make_mesh(args: argparse.Namespace, device: torch.device) -> DeviceMesh:
    ranks = dist.get_world_size()
    data_ranks = {"units": 1, "2d": args.data_ranks}.get(args.parallel, ranks)
    if ranks % data_ranks or args.rows % data_ranks:
        sys.exit(f"{data_ranks} data ranks must divide both {ranks} ranks and {args.rows} rows")
    shape = (data_ranks, ranks // data_ranks)
    return init_device_mesh(device.type, shape, mesh_dim_names=("data", "units"))


def make_model(args: argparse.Namespace, mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    network = kg.KSTNetwork(args.inputs, repetitions=args.repetitions, device="meta")
    say(network.estimate(args.rows // mesh["data"].size(), ranks=mesh["units"].size()))
    if args.parallel in ("units", "2d"):
        return kg.distributed.shard_units(network, mesh if args.parallel == "2d" else mesh["units"])
    network.to_empty(device=mesh.device_type).reset_parameters()
    if args.parallel == "ddp":
        return DistributedDataParallel(network)
    return fully_shard(network, mesh=mesh["data"])


def say(message: object) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace, device: torch.device) -> None:
    mesh, target = make_mesh(args, device), Target(args.inputs)
    model, data = make_model(args, mesh), mesh["data"]
    optimizer = torch.optim.Adam(kg.parameter_groups(model, args.lr), fused=True)
    getattr(model, "module", model).damp_levels(optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "extra": {"schedule": schedule}}
    start = args.checkpoints and kg.distributed.load_checkpoint(args.checkpoints, **state)
    if start:
        say(f"resumed after step {start}")

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        x, y = (t.chunk(data.size())[data.get_local_rank()].to(device) for t in (x, y))
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            return (model(x).float() - y).square().mean()

    def mean_over_data(loss: Tensor) -> float:
        total = loss.detach().clone()
        dist.all_reduce(total, group=data.get_group())
        return total.item() / data.size()

    start, stop, began = start or 0, min(args.stop_at or args.steps, args.steps), time.monotonic()
    for step in range(start + 1, stop + 1):
        optimizer.zero_grad()
        loss = loss_of(*target.batch(step, args.rows))
        loss.backward()
        optimizer.step()
        schedule.step()
        if args.checkpoints and (step % args.save_every == 0 or step == stop):
            kg.distributed.save_checkpoint(args.checkpoints, step, **state)
        if step % args.log_every == 0 or step == stop:
            left = (time.monotonic() - began) / (step - start) * (stop - step)
            say(f"step {step}/{args.steps}  loss {mean_over_data(loss):.9g}  {left:.0f} s left")

    x, y = target.batch(0, 1024 * data.size())  # No training step has this seed.
    with torch.no_grad():
        say(f"test RMSE / sd: {math.sqrt(mean_over_data(loss_of(x, y))) / y.std():.3f}")


def main() -> None:
    args, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    # A dead rank fails the others at once; the timeout is for one that stops answering.
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=10), **alone)
    print(f"rank {dist.get_rank()} is process {os.getpid()} on {device}\n", end="", flush=True)
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
