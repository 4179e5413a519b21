"""Measures one Case: every contender's error, then its times and memory."""

import contextlib
import copy
from dataclasses import dataclass

import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core.tolerances import TOLERANCES, relative_error
from kstgp_fast.backends import backend_for
from kstgp_fast.benchmark import timing

from .cases import Case
from .contenders import CONTENDERS


@dataclass
class Result:
    contender: str
    skipped: str | None = None
    method: str | None = None
    value_error: float | None = None
    gradient_error: float | None = None
    forward_ms: float | None = None
    step_ms: float | None = None  # forward + backward, with the gradient of x
    peak_mb: float | None = None
    share_of_peak: float | None = None
    versus_fastest_peer: float | None = None  # above 1 is faster


class Runner:
    """One contender's layer, with an input and an incoming gradient."""

    def __init__(self, name: str, case: Case, device: torch.device) -> None:
        self.contender = CONTENDERS[name]
        torch.backends.cuda.matmul.fp32_precision = "tf32" if case.tf32 else "ieee"
        torch.manual_seed(0)
        self.x = case.draw_inputs(device).requires_grad_()
        self.grad = torch.randn(case.rows, case.outputs).to(self.x)
        with kg.use_backend(kg.available_backends("cpu")[0]):  # Building happens on the CPU.
            self.layer: nn.Module = self.contender.build(case).to(self.x.device, self.x.dtype)
        self.call = torch.compile(self.layer) if self.contender.compiled else self.layer
        self.leaves = [self.x, *(p for p in self.layer.parameters() if p.requires_grad)]

    def forward(self) -> None:
        with torch.no_grad():
            self.call(self.x)

    def step(self) -> None:
        self.call(self.x).backward(self.grad)
        for leaf in self.leaves:
            leaf.grad = None

    def errors(self) -> tuple[float, float]:
        """Of the output and of the worst gradient, against the same layer in float64.

        The layer runs on all rows. The incoming gradient is zero but for a sample of them, so the
        slow float64 formulas need only that sample.
        """
        size = sum(leaf.numel() for leaf in self.leaves[1:]) or 1
        rows = torch.randperm(len(self.x))[: max(4, min(32, 4_000_000 // size))].to(self.x.device)
        y = self.call(self.x)
        seed = torch.zeros_like(self.grad).index_copy(0, rows, self.grad[rows])
        grad_x, *grads = torch.autograd.grad(y, self.leaves, seed)

        precise = copy.deepcopy(self.layer).double()
        x = self.x.detach()[rows].double().requires_grad_()
        with kg.use_backend("reference"), torch.compiler.set_stance("force_eager"):
            want = precise(x)
        leaves = [x, *(p for p in precise.parameters() if p.requires_grad)]
        wanted = torch.autograd.grad(want, leaves, self.grad[rows].double())
        worst = torch.stack([*map(relative_error, (grad_x[rows], *grads), wanted)]).max()
        return float(relative_error(y[rows], want)), float(worst)


def checked(name: str, case: Case, device: torch.device) -> tuple[Runner, Result]:
    """Raises if one of our layers is wrong: a wrong result gets no time."""
    runner = Runner(name, case, device)
    result = Result(name)
    result.value_error, result.gradient_error = runner.errors()
    # Of a 16-bit result, or of tf32's operands.
    rounding = torch.finfo(torch.float16 if case.tf32 else runner.x.dtype).eps
    if runner.contender.role == "ours" and not (
        result.value_error <= max(TOLERANCES[torch.float32].output, rounding)
        and result.gradient_error <= max(TOLERANCES[torch.float32].gradient, rounding)
    ):
        raise AssertionError(f"{case.label}: the result is wrong: {result}")
    if isinstance(runner.layer, kg.GPLinear):
        result.method = runner.layer.choose_method(runner.x).method
    return runner, result


def _multiply_adds(result: Result, case: Case) -> float | None:
    """Those of a step's innermost loops; solves, nodes, features and sorting count as overhead."""
    points = case.points
    per_pair = {"table": 10, "exact": 39 * points, "tied": 3 * points, "gaussian": 3 * points}
    count = {**per_pair, "nn.Linear": 3}.get(result.method or result.contender)
    return count and count * case.rows * case.inputs * case.outputs


def measure(case: Case, device: torch.device, rounds: int) -> list[Result]:
    torch.set_num_threads(case.threads)
    torch.compiler.reset()  # Compiled peers get code for this very shape.
    forced = contextlib.nullcontext()
    if case.instruction_set:
        forced = kg.use_backend("cpu", instruction_set=case.instruction_set)
    runners, results = {}, {}
    with forced:
        for name in case.contenders:
            if CONTENDERS[name].too_large(case, device):
                results[name] = Result(name, skipped="needs too much memory")
                continue
            try:
                runners[name], results[name] = checked(name, case, device)
            except ImportError as error:
                results[name] = Result(name, skipped=f"{error.name} is not installed")
        for runner in runners.values():
            runner.forward()  # Compiles it, where it is compiled.
        steps = timing.interleaved({n: r.step for n, r in runners.items()}, device, rounds)
        forwards = {name: runner.forward for name, runner in runners.items()}
        forward_times = timing.interleaved(forwards, device, max(1, rounds // 3))
        peak = timing.multiply_add_peak(device)
        counted = backend_for(device).name == "cpu"
        peers = [time for name, time in steps.items() if CONTENDERS[name].role == "peer"]
        for name, runner in runners.items():
            result = results[name]
            result.forward_ms, result.step_ms = 1e3 * forward_times[name], 1e3 * steps[name]
            memory = timing.peak_bytes(runner.step, device)
            result.peak_mb = None if memory is None else memory / 2**20
            if counted and (work := _multiply_adds(result, case)):
                result.share_of_peak = work / steps[name] / peak
            result.versus_fastest_peer = min(peers) / steps[name] if peers else None
    return list(results.values())
