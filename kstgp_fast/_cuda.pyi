from collections.abc import Callable, Sequence
from typing import TypeAlias

from ._native import EvaluateArgs, SolveArgs

# csrc/cuda/driver.h: the device, the stream, multiprocessors, the workspace limit, allocate.
_Context: TypeAlias = tuple[int, int, int, int, Callable[[int], int]]

architectures: str

def why_unusable(device: int, /) -> str: ...
def solve(args: SolveArgs, backward: bool, context: _Context, /) -> None: ...
def evaluate(args: EvaluateArgs, storage: int, backward: bool, context: _Context, /) -> None: ...
def summed_layer(
    neurons: SolveArgs, args: EvaluateArgs, storage: int, backward: bool, context: _Context, /
) -> None: ...

class FeatureShape:
    def __init__(
        self,
        is_float64: bool,
        storages: Sequence[int],
        sizes: Sequence[int],
        counts: Sequence[int],
        cauchy: bool,
        linear_mean: bool,
        gain: float,
        patches: Sequence[int],
        /,
    ) -> None: ...
    def fuses_solve(self) -> bool: ...
    def is_one_pass(self) -> bool: ...

# The queue is the device and the stream.
def features(
    shape: FeatureShape, args: Sequence[int], backward: bool, queue: tuple[int, int], /
) -> None: ...
def feature_ends(
    shape: FeatureShape, args: Sequence[int], backward: bool, queue: tuple[int, int], /
) -> None: ...
def special_function_loop(steps: int, context: _Context, /) -> float: ...
