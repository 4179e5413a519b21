"""What is measured: one Case per block of the report, in named suites."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

METHODS = ("auto", "exact", "table")
FAST_PEERS = ("gaussian", "inkan")
USUAL = ("auto", "tied", *FAST_PEERS, "nn.Linear")
EVERYONE = (*METHODS, "tied", *FAST_PEERS, "pykan", "eager", "compile", "gpytorch", "nn.Linear")


@dataclass(frozen=True)
class Case:
    rows: int
    inputs: int
    outputs: int
    contenders: tuple[str, ...] = USUAL
    points: int = 6
    distribution: str = "uniform"  # on [-1, 1], or "normal"
    threads: int = 1
    trained: bool = False
    instruction_set: str | None = None
    dtype: str = "float32"
    tf32: bool = False

    @property
    def shape(self) -> str:
        return f"{self.rows} x {self.inputs} x {self.outputs}"

    @property
    def label(self) -> str:
        notes = [
            f"n={self.points}" * (self.points != 6),
            "N(0,1)" * (self.distribution == "normal"),
            f"{self.threads} threads" * (self.threads != 1),
            "trained" * self.trained,
            self.instruction_set,
            self.dtype * (self.dtype != "float32"),
            "tf32" * self.tf32,
        ]
        return ", ".join([self.shape, *filter(None, notes)])

    def draw_inputs(self, device: torch.device) -> Tensor:
        x = torch.empty(self.rows, self.inputs, device=device)
        x = x.normal_() if self.distribution == "normal" else x.uniform_(-1, 1)
        return x.to(getattr(torch, self.dtype))


def suites(threads: int) -> dict[str, list[Case]]:
    """`threads` is the most that the thread sweep uses."""
    shapes = [(960, 5, 2), (1024, 64, 64), (4096, 128, 128), (64, 784, 64)]
    headline = [Case(*shape) for shape in shapes]
    awkward = [(1001, 7, 3), (1000, 61, 67), (4001, 130, 125), (70, 781, 61)]
    widths = [(5, 2), (10, 10), (32, 32), (100, 100), (320, 320), (1000, 1000)]
    sweep = (*METHODS, "tied", "gaussian", "nn.Linear")
    team_sizes = [count for count in (2, 4, 8, 16, 32, 64) if count <= threads]
    return {
        "headline": [replace(case, contenders=EVERYONE) for case in headline],
        "normal": [replace(case, distribution="normal") for case in headline],
        "trained": [replace(case, trained=True) for case in headline],
        "avx2": [replace(case, instruction_set="avx2") for case in headline],
        "awkward": [Case(*shape) for shape in awkward],
        "threads": [
            replace(case, threads=count, contenders=(*USUAL, "exact"))
            for count in team_sizes
            for case in headline
        ],
        "rows": [Case(rows, 64, 64, sweep) for rows in (1, 16, 32, 64, 256, 4096, 16384)],
        "neurons": [Case(128, *width, sweep) for width in widths],
        "points": [
            Case(rows, 64, 64, contenders, points)
            for rows, contenders in ((4096, ("auto", "gaussian")), (65536, ("auto",)))
            for points in (6, 12, 32)
        ],
        "activation": [Case(4096, 768, 768, ("activation", "gelu"), distribution="normal")],
    }
