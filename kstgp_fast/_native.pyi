from collections.abc import Sequence
from enum import Enum

class Dtype(Enum):
    float32 = ...
    float64 = ...

class Layout(Enum):
    summed = ...
    channels = ...
    features = ...

class Method(Enum):
    exact = ...
    table = ...
    auto = ...

class Base(Enum):
    none = ...
    identity = ...
    relu = ...
    gelu = ...
    gelu_tanh = ...
    silu = ...
    tanh = ...

class SolveArgs:
    def __init__(
        self,
        dtype: Dtype,
        outputs: int,
        inputs: int,
        points: int,
        linear_mean: bool,
        gain: float,
        parameters: Sequence[tuple[int, int, int, int]],
        bias: int,
        curves: int,
        grads: Sequence[int],
        /,
    ) -> None: ...

class EvaluateArgs:
    def __init__(
        self,
        dtype: Dtype,
        layout: Layout,
        method: Method,
        rows: int,
        inputs: int,
        outputs: int,
        inner: int,
        points: int,
        x: int,
        curves: int,
        y: int,
        grad_x: int,
        grad_curves: int,
        kernel_grads: bool,
        cauchy: bool,
        order: int,
        row_factors: int,
        base: Base,
        /,
    ) -> None: ...

class LayerShape:
    def __init__(
        self,
        dtype: Dtype,
        layout: Layout,
        method: Method,
        cauchy: bool,
        rows: int,
        inputs: int,
        outputs: int,
        inner: int,
        points: int,
        linear_mean: bool,
        gain: float,
        base: Base,
        /,
    ) -> None: ...

class FeatureSet(Enum):
    all = ...
    all_but_one = ...
    terms = ...

class TiedShape:
    def __init__(
        self,
        dtype: Dtype,
        cauchy: bool,
        features: FeatureSet,
        images: int,
        outputs: int,
        points: int,
        channels: int,
        down: Sequence[int],
        across: Sequence[int],
        order: int,
        /,
    ) -> None: ...

def cpu_tied(
    shape: TiedShape,
    tensors: Sequence[int],
    source: Sequence[float],
    y: int,
    instruction_set: int,
    threads: int,
    /,
) -> bool: ...
def cpu_tied_backward(
    shape: TiedShape,
    tensors: Sequence[int],
    source: Sequence[float],
    grad_y: int,
    grads: Sequence[int],
    kernel_grads: bool,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_tied_members(
    shape: TiedShape,
    members: int,
    tensors: Sequence[int],
    y: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_tied_members_backward(
    shape: TiedShape,
    members: int,
    tensors: Sequence[int],
    grad_y: int,
    grads: Sequence[int],
    kernel_grads: bool,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_jet(
    args: EvaluateArgs,
    directions: int,
    is_mixed: bool,
    backward: bool,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...

class TableReport:
    tabled_pairs: float
    tabled_inputs: float
    grid_nodes: float
    outliers: float
    sharp_neurons: float
    exact_cost: float
    table_cost: float

def cpu_instruction_sets() -> list[str]: ...
def cpu_has_openmp() -> bool: ...
def cpu_solve(args: SolveArgs, instruction_set: int, threads: int, /) -> bool: ...
def cpu_solve_backward(args: SolveArgs, instruction_set: int, threads: int, /) -> None: ...
def cpu_evaluate(args: EvaluateArgs, instruction_set: int, threads: int, /) -> None: ...
def cpu_evaluate_backward(args: EvaluateArgs, instruction_set: int, threads: int, /) -> None: ...
def cpu_evaluate_members(
    args: EvaluateArgs, members: int, backward: bool, instruction_set: int, threads: int, /
) -> None: ...
def cpu_report_table(args: EvaluateArgs, instruction_set: int, /) -> TableReport: ...
def cpu_multiply_add_loop(steps: int, instruction_set: int, threads: int, /) -> float: ...
def cpu_layer(
    shape: LayerShape,
    operands: Sequence[int],
    y: int,
    kept: tuple[int, int, int],
    instruction_set: int,
    threads: int,
    /,
) -> bool: ...
def cpu_layer_backward(
    shape: LayerShape,
    operands: Sequence[int],
    grad_y: int,
    kept: tuple[int, int, int],
    grads: Sequence[int],
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_layer_sample_backward(
    shape: LayerShape,
    samples: int,
    operands: Sequence[int],
    grad_y: int,
    grads: Sequence[int],
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_solves_along_inputs(shape: LayerShape, instruction_set: int, /) -> bool: ...
def cpu_fuses(shape: LayerShape, instruction_set: int, /) -> bool: ...
def cpu_may_table(shape: LayerShape, instruction_set: int, /) -> bool: ...
