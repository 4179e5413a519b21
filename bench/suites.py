"""The named suites of cases behind docs/performance.md."""

from dataclasses import replace

from kstgp_fast.benchmark.cases import Case
from kstgp_fast.benchmark.contenders import CONVOLUTIONS, FAST_PEERS, GAUSSIANS

SHAPES = [
    *((960, 5, 2), (1, 64, 64), (16, 64, 64), (64, 784, 64), (128, 256, 256)),
    *((1024, 64, 64), (4096, 128, 128), (2048, 512, 512)),
]
AWKWARD_SHAPES = [
    *((1001, 7, 3), (1, 61, 67), (17, 65, 63), (70, 781, 61), (125, 259, 250)),
    *((1000, 61, 67), (4001, 130, 125), (2001, 515, 509)),
]
OURS = ("default", "cauchy", "auto")
METHODS = ("cauchy", "cauchy-exact", "cauchy-table", "auto", "exact", "table")
SLOW_PEERS = ("pykan", "gpytorch", "eager", "compile")
# These run only when they are named. "normal" and "rows" are "headline" and "methods" again.
ON_REQUEST = ("more-threads", "neurons", "normal", "rows")


def suites(threads: int) -> dict[str, list[Case]]:
    """`threads` is the most that a suite uses."""
    headline = [Case(*shape, (*OURS, *FAST_PEERS, "nn.Linear")) for shape in SHAPES]
    # Every further shape or thread count is compiled anew, so the other suites have fewer peers.
    lean = ("default", "cauchy", *GAUSSIANS)
    every_shape = [Case(*shape, lean) for shape in SHAPES]
    four_shapes = [every_shape[index] for index in (2, 3, 5, 6)]
    methods = [Case(rows, 64, 64, METHODS) for rows in (1, 16, 32, 64, 128, 256, 1024, 4096)]
    widths = [(5, 2), (10, 10), (32, 32), (100, 100), (320, 320), (1000, 1000)]
    tied = ("default", "tied", *GAUSSIANS)
    return {
        "headline": headline,
        "trained": [replace(case, trained=True) for case in every_shape],
        "threads": [replace(case, threads=2) for case in every_shape if threads >= 2],
        "awkward": [Case(*shape, lean) for shape in AWKWARD_SHAPES],
        "avx2": [replace(case, instruction_set="avx2") for case in four_shapes],
        **{
            name: [replace(case, distribution=name) for case in four_shapes]
            for name in ("uniform", "wide", "pixels")
        },
        "methods": methods,
        "tied": [replace(case, contenders=tied) for case in four_shapes],
        "activation": [Case(4096, 768, 768, ("activation", "fitted-activation", "gelu"))],
        "convolution": [Case(32, 32, 32, CONVOLUTIONS, image=(16, 16))],
        "points": [
            # With 64 points, the float64 check of an untied layer is too slow.
            Case(1024, 64, 64, ("default", *("cauchy",) * (points < 64), "gaussian"), points)
            for points in (6, 12, 32, 64)
        ],
        "slow-peers": [Case(*SHAPES[index], (*lean, *SLOW_PEERS)) for index in (0, 2)],
        "more-threads": [
            replace(case, threads=count)
            for count in (4, 8, 16, 32, 64)
            if count <= threads
            for case in four_shapes
        ],
        "neurons": [Case(128, *width, (*METHODS, "tied", "gaussian")) for width in widths],
        "normal": headline,
        "rows": methods,
    }
