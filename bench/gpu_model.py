"""Times a small GPT's training step in bfloat16, with curves or GELU in its feed-forward part.

This is one timed part of bench.gpu_check. It saves after each model, in case its time runs out.
"""

import argparse
import contextlib
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kstgp_fast as kg
from kstgp_fast.benchmark import timing

from .gpu_speed import save

MODES = ("eager", "compiled", "fsdp2")


class Size(NamedTuple):
    blocks: int
    width: int
    heads: int
    vocabulary: int
    batch: int
    length: int


ON_GPU = Size(blocks=4, width=512, heads=8, vocabulary=8192, batch=16, length=512)
REHEARSAL = Size(blocks=1, width=4, heads=2, vocabulary=11, batch=2, length=4)


def _around(activation: nn.Module, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))


# GPLinear has 6 parameters for each pair of channels, and the other two have 8.
FEED_FORWARDS: dict[str, Callable[[int], nn.Module]] = {
    "gelu": lambda width: _around(nn.GELU(), width),
    "GPActivation": lambda width: _around(kg.GPActivation(4 * width), width),
    "GPLinear": lambda width: kg.GPLinear(width, width),
}


class Block(nn.Module):
    def __init__(self, size: Size, feed_forward: str) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), FEED_FORWARDS[feed_forward](width))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, size: Size, feed_forward: str) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        self.blocks = nn.Sequential(*(Block(size, feed_forward) for _ in range(size.blocks)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary))

    def forward(self, text: Tensor) -> Tensor:
        """Returns the loss of predicting each token from the earlier ones."""
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


@contextlib.contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def training_step(
    feed_forward: str, mode: str, size: Size, device: torch.device
) -> Callable[[], Tensor]:
    """Returns a function that takes one AdamW step on a fixed batch, and gives its loss."""
    torch.manual_seed(0)
    with kg.use_backend(kg.available_backends("cpu")[0]):  # Building happens on the CPU.
        model = GPT(size, feed_forward).to(device)
    text = torch.randint(size.vocabulary, (size.batch, size.length + 1)).to(device)
    if mode == "compiled":  # The blocks then share one compilation.
        for block in model.blocks:
            block.compile(fullgraph=True)
    if mode == "fsdp2":
        mesh = init_device_mesh(device.type, (1,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0, fused=True)

    def step() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss: Tensor = model(text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measured(feed_forward: str, mode: str, device: torch.device) -> dict[str, float | None]:
    """The peak memory counts the parameters and the optimizer's state too."""
    on_gpu = device.type == "cuda"
    size = ON_GPU if on_gpu else REHEARSAL
    with one_rank(device) if mode == "fsdp2" else contextlib.nullcontext():
        step = training_step(feed_forward, mode, size, device)
        first_loss = float(step())
        seconds = timing.interleaved({mode: step}, device, rounds=10 if on_gpu else 1)[mode]
        timing.peak_bytes(step, device)  # This collects garbage, and starts the peak anew.
        last_loss = float(step())
    if not (math.isfinite(first_loss) and last_loss < first_loss):
        raise AssertionError(f"the loss went from {first_loss} to {last_loss}")
    return {
        "tokens_per_second": size.batch * size.length / seconds,
        "peak_mb": torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else None,
        "first_loss": first_loss,
        "last_loss": last_loss,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--compile-only", choices=FEED_FORWARDS, help="fills the compilers' caches")
    args = parser.parse_args(arguments)
    if args.compile_only:
        training_step(args.compile_only, "compiled", ON_GPU, args.device)()
        return

    found: dict[str, dict[str, dict[str, float | None]]] = {mode: {} for mode in args.modes}
    failed = []
    for mode, name in itertools.product(args.modes, FEED_FORWARDS):
        try:
            found[mode][name] = result = measured(name, mode, args.device)
            memory = f", {result['peak_mb']:.0f} MiB at the peak" if result["peak_mb"] else ""
            print(f"{name}, {mode}: {result['tokens_per_second']:,.0f} tokens a second{memory}")
        except Exception:
            traceback.print_exc()
            failed.append(f"{name}, {mode}")
        save(found, args.folder / "model.json")
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
