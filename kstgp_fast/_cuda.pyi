from collections.abc import Callable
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
def special_function_loop(steps: int, context: _Context, /) -> float: ...
