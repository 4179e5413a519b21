"""``kstgp-fast info``: what is installed, and whether each backend gives the right numbers."""

import argparse
import math
import platform
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from .. import __version__, backends
from .._core.curves import Neurons
from .._core.tolerances import TOLERANCES, relative_error
from .._ops import calls
from .._ops.layer import LayerOptions
from ..backends import cpu


class _Check(NamedTuple):
    """One seeded call. A layer's usual one has a bias and a fixed kernel, and any method."""

    layout: str = "summed"
    method: str = "auto"
    cauchy: bool = False
    learns_kernel: bool = False
    rows: int = 100
    autocast: bool = False
    transformed: bool = False  # torch.func takes the gradients, which relies on torch's internals.


_CHECKS = {
    "default": _Check(),
    "exact": _Check(method="exact", learns_kernel=True),
    "table": _Check(method="table", learns_kernel=True),
    "tied": _Check("tied", learns_kernel=True),
    "activation": _Check("channels", learns_kernel=True),
    "torch.func": _Check(transformed=True),
    "cauchy": _Check(cauchy=True),
    "cauchy with few rows": _Check(cauchy=True, rows=8),
    "cauchy activation": _Check("channels", cauchy=True),
    "cauchy table": _Check(method="table", cauchy=True),
    "cauchy table under autocast": _Check(method="table", cauchy=True, autocast=True),
}


class _Size(NamedTuple):
    inputs: int
    outputs: int
    repeats: int  # of the rows, which the slow reference then takes only once


_SMALL = _Size(19, 19, 1)
_GPU_TABLE = _Size(64, 256, 100)  # A GPU's table has its widest tiles only for a large call.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-check", action="store_true", help="skip the self-checks")


def run(args: argparse.Namespace) -> int:
    print(f"kstgp_fast {__version__}")
    print(f"python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"torch {torch.__version__}, numpy {_version('numpy')}, triton {_version('triton')}")
    print(f"instruction sets: {', '.join(cpu.instruction_sets()) or 'none'}")
    print(f"threads: {torch.get_num_threads()}")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    print(f"GPU: {gpu}\nbackends:")
    passed = True
    for name in backends.NAMES:
        device = backends.home_device(name)
        if cause := backends.why_missing(name, device):
            print(f"  {name}: missing: {cause}")
            continue
        with backends.use_backend(name):
            line = f"  {name}: {backends.backend_for(device).describe()}"
            if not args.no_check:
                shares = {kind: _share_of_tolerance(own, device) for kind, own in _CHECKS.items()}
                failed = [kind for kind, share in shares.items() if not share <= 1]
                passed &= not failed
                verdict = f"FAILED for {', '.join(failed)}" if failed else "passed"
                worst = float(torch.stack([*shares.values()]).max())
                line += f"; self-check {verdict} (worst error {worst:.0%} of its tolerance)"
        print(line)
    return 0 if passed else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _share_of_tolerance(check: _Check, device: torch.device) -> Tensor:
    """Compares the current backend in float32 with the reference in float64."""
    size = _GPU_TABLE if check.method == "table" and device.type == "cuda" else _SMALL
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=check.autocast):
            got = _results(check, size, device, torch.float32)
    except RuntimeError as error:  # The other checks and backends may still work.
        print(f"  a self-check raised: {error}")
        return torch.tensor(math.inf, dtype=torch.float64)
    plain, cpu_device = check._replace(transformed=False), torch.device("cpu")
    with backends.use_backend("reference"):
        want = _results(plain, size._replace(repeats=1), cpu_device, torch.float64)
    least = torch.finfo(torch.bfloat16).eps if check.autocast else 0
    shares = [
        relative_error(got[name], right) / max(TOLERANCES[torch.float32].of(name), least)
        for name, right in want.items()
    ]
    return torch.stack(shares).max()


def _results(
    check: _Check, size: _Size, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Returns the output "y" and the gradients by name, as means over the repeats of the rows."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32)
        return (low + (high - low) * values).to(dtype).to(device)

    inputs, outputs, repeats = size
    batch = (inputs,) if check.layout == "channels" else (outputs, inputs)
    own = (1, inputs) if check.layout == "tied" else batch
    x, bias = uniform(-1, 1, check.rows, inputs), uniform(-1, 1, outputs)
    neurons = Neurons(
        control_x=uniform(-0.1, 0.1, *own, 6) + torch.arange(-2.5, 3).to(device) / 2.5,
        control_y=uniform(-1, 1, *batch, 6),
        lengthscale=uniform(0.4, 0.8, *own),
        alpha=uniform(0.5, 2, *own),
        noise=uniform(0.02, 0.1, *own),
    )
    if check.cauchy:  # The series leaves this curve to the exact formula.
        neurons.lengthscale.view(-1)[-1] = 0.05
    trained = {"x": x, **neurons._asdict()}
    if not check.learns_kernel:
        trained = {"x": x, "control_x": neurons[0], "control_y": neurons[1], "bias": bias}
    options = LayerOptions("linear", check.method, 0.5, -1 if check.layout == "channels" else None)

    def output(leaves: dict[str, Tensor]) -> Tensor:
        curves = [leaves.get(name, fixed) for name, fixed in neurons._asdict().items()]
        parameters = (*curves[:3], None, curves[4]) if check.cauchy else curves
        y = calls.layer(leaves["x"].repeat(repeats, 1), parameters, leaves.get("bias"), options)
        return y.to(dtype).unflatten(0, (repeats, -1)).mean(0)

    grad = uniform(-1, 1, check.rows, outputs)
    if check.transformed:
        y, pull_back, *_ = torch.func.vjp(output, trained)
        return {"y": y, **pull_back(grad)[0]}
    y = output({name: tensor.requires_grad_() for name, tensor in trained.items()})
    grads = torch.autograd.grad(y, [*trained.values()], grad)
    return {"y": y, **dict(zip(trained, grads, strict=True))}
