"""Measures one Case: every contender's error, then its times and memory."""

import contextlib
import copy
import gc
import math
from dataclasses import dataclass

import torch
from torch import nn

from .._core import memory, torch_private
from .._core.tolerances import TOLERANCES, relative_error
from ..backends import available_backends, backend_for, use_backend
from ..nn.linear import GPLinear
from . import timing
from .cases import Case
from .contenders import CONTENDERS


class WrongResult(AssertionError):
    """One of our layers is outside its tolerance."""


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
    share_of_product: float | None = None  # of the rate of torch's own large matrix product
    versus_fastest_peer: float | None = None  # above 1 is faster


class Runner:
    """One contender's layer, with an input and an incoming gradient."""

    def __init__(self, name: str, case: Case, device: torch.device) -> None:
        self.contender = CONTENDERS[name]
        torch.backends.cuda.matmul.fp32_precision = "tf32" if case.tf32 else "ieee"
        torch.manual_seed(0)
        self.x = case.draw_inputs(device).requires_grad_()
        width = case.inputs if self.contender.kind == "activation" else case.outputs
        self.grad = torch.randn(case.rows, width, *case.image).to(self.x)
        with use_backend(available_backends("cpu")[0]):  # Building happens on the CPU.
            self.layer: nn.Module = self.contender.build(case).to(self.x.device, self.x.dtype)
        # With fullgraph, a peer that fails to compile cannot run eagerly under the wrong name.
        compiled = self.contender.compiled
        self.call = torch.compile(self.layer, fullgraph=True) if compiled else self.layer
        if case.autocast:
            self.grad = self.grad.to(getattr(torch, case.autocast))
            self.call = torch.autocast(device.type, self.grad.dtype)(self.call)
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
        count = max(4, min(32, 4_000_000 // size)) if self.x.dim() == 2 else 1  # or one image
        rows = torch.randperm(len(self.x))[:count].to(self.x.device)
        y = self.call(self.x)
        seed = torch.zeros_like(self.grad).index_copy(0, rows, self.grad[rows])
        grad_x, *grads = torch.autograd.grad(y, self.leaves, seed)

        precise = copy.deepcopy(self.layer).double()
        x = self.x.detach()[rows].double().requires_grad_()
        with use_backend("reference"), torch.compiler.set_stance("force_eager"):
            want = precise(x)
        leaves = [x, *(p for p in precise.parameters() if p.requires_grad)]
        wanted = torch.autograd.grad(want, leaves, self.grad[rows].double())
        worst = torch.stack([*map(relative_error, (grad_x[rows], *grads), wanted)]).max()
        return float(relative_error(y[rows], want)), float(worst)


def checked(name: str, case: Case, device: torch.device) -> tuple[Runner, Result]:
    """Raises if one of our layers is wrong: a wrong result gets no time."""
    runner = Runner(name, case, device)
    value, gradient = runner.errors()
    # Of a 16-bit result, or of tf32's operands.
    rounding = torch.finfo(torch.float16 if case.tf32 else runner.grad.dtype).eps
    if runner.contender.role == "ours" and not (
        value <= max(TOLERANCES[torch.float32].output, rounding)
        and gradient <= max(TOLERANCES[torch.float32].gradient, rounding)
    ):
        raise WrongResult(
            f"{runner.contender.title} on {case.label}: the result is wrong, with errors of "
            f"{value:.1e} in the output and {gradient:.1e} in a gradient"
        )
    result = Result(name)
    # A peer's gradient can be all zero far from its grid, and JSON has no NaN.
    result.value_error = value if math.isfinite(value) else None
    result.gradient_error = gradient if math.isfinite(gradient) else None
    if isinstance(runner.layer, GPLinear):
        with torch.autocast(device.type, runner.grad.dtype, enabled=bool(case.autocast)):
            result.method = runner.layer.choose_method(runner.x).method
    return runner, result


def _prepared(name: str, case: Case, device: torch.device) -> tuple[Runner | None, Result]:
    """Checks and warms up a contender. A peer that cannot run is skipped, with the reason."""
    contender = CONTENDERS[name]
    if not contender.is_installed():
        return None, Result(name, skipped=f"{contender.package} is not installed")
    if contender.too_large(case, device):
        return None, Result(name, skipped="needs too much memory")
    try:
        runner, result = checked(name, case, device)
        if not contender.step_only:
            runner.forward()
    except Exception as error:
        if contender.role == "ours":
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        return None, Result(name, skipped=f"{type(error).__name__}: {cause}")
    return runner, result


def _multiply_adds(result: Result, case: Case) -> float | None:
    """Those of a step's innermost loops; solves, nodes, features and sorting count as overhead."""
    name, points = result.contender, case.points
    # A product that leaves a feature out counts as a whole one, whose work it does.
    if name in ("default", "conv") or name.endswith("tied") or name.startswith("gaussian"):
        return 3 * points * case.pairs
    exact = (14 if name.startswith("cauchy") else 39) * points
    per_pair = {"table": 10, "exact": exact, "nn.Linear": 3, "nn.Conv2d": 3}
    count = per_pair.get(result.method or name)
    return count and count * case.pairs


def _peak_bytes(runners: dict[str, Runner], device: torch.device) -> dict[str, int | None]:
    # Each measurement collects garbage, and need not walk all of the compiler's objects again.
    gc.collect()
    gc.freeze()
    try:
        return {name: timing.peak_bytes(runner.step, device) for name, runner in runners.items()}
    finally:
        gc.unfreeze()


def measure(case: Case, device: torch.device, rounds: int) -> list[Result]:
    # Each contender holds its own input and incoming gradient, and a step makes as much again.
    batch = 4 * case.rows * (case.inputs + case.outputs) * math.prod(case.image)
    needed = (len(case.contenders) + 1) * batch
    memory.require(f"holding the inputs and outputs of {case.label}", needed, device)
    torch.set_num_threads(case.threads)
    forced: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if case.instruction_set:
        forced = use_backend("cpu", instruction_set=case.instruction_set)
    # Compiled peers get code for this very shape, and later cases of the shape reuse it.
    with forced, torch_private.compiling_each_shape():
        prepared = {name: _prepared(name, case, device) for name in case.contenders}
        runners = {name: runner for name, (runner, _) in prepared.items() if runner is not None}
        steps = timing.interleaved({n: r.step for n, r in runners.items()}, device, rounds)
        forwards = {n: r.forward for n, r in runners.items() if not r.contender.step_only}
        forward_times = timing.interleaved(forwards, device, max(1, rounds // 3))
        peak, product = timing.multiply_add_peak(device), timing.product_rate(device)
        counted = backend_for(device).name == "cpu"
        peers = [time for name, time in steps.items() if CONTENDERS[name].role == "peer"]
        peak_bytes = _peak_bytes(runners, device)
        for name in runners:
            result = prepared[name][1]
            result.step_ms = 1e3 * steps[name]
            result.forward_ms = 1e3 * forward_times[name] if name in forwards else None
            used = peak_bytes[name]
            result.peak_mb = None if used is None else used / 2**20
            if counted and (work := _multiply_adds(result, case)):
                result.share_of_peak = work / steps[name] / peak
                result.share_of_product = work / steps[name] / product
            result.versus_fastest_peer = min(peers) / steps[name] if peers else None
    return [result for _, result in prepared.values()]
