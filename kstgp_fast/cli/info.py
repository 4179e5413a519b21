"""``kstgp-fast info``: what is installed, and whether each backend gives the right numbers."""

import argparse
import platform
from importlib import metadata

import torch
from torch import Tensor

from .. import __version__, backends, functional
from ..backends import cpu

# The float32 tolerances of docs/numerics.md: the output, then the gradient of each operand.
_TOLERANCES = (2e-5, 2e-4, 2e-4, 2e-4, 2e-3, 2e-3, 2e-3)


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
                share = _worst_share_of_tolerance(device)
                passed &= share <= 1
                verdict = "passed" if share <= 1 else "FAILED"
                line += f"; self-check {verdict} (worst error {share:.0%} of its tolerance)"
        print(line)
    return 0 if passed else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _worst_share_of_tolerance(device: torch.device) -> float:
    """The current backend in float32, against the reference in float64."""
    shares = []
    for kind in ("exact", "table", "tied", "activation"):
        got = _results(kind, device, torch.float32)
        with backends.use_backend("reference"):
            want = _results(kind, torch.device("cpu"), torch.float64)
        for found, right, tolerance in zip(got, want, _TOLERANCES, strict=True):
            shares.append((found.cpu() - right).norm() / right.norm() / tolerance)
    return float(torch.stack(shares).max())  # Unlike max(), this keeps a NaN.


def _results(kind: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float32)

    rows, width = 100, 19
    batch = (width,) if kind == "activation" else (width, width)
    own = (1, width) if kind == "tied" else batch
    grid = torch.linspace(-1, 1, 6, dtype=torch.float32)
    points = [grid + uniform(-0.1, 0.1, *own, 6), uniform(-1, 1, *batch, 6)]
    kernel = [uniform(0.4, 0.8, *own), uniform(0.5, 2, *own), uniform(0.02, 0.1, *own)]
    operands = [
        tensor.to(device, dtype).requires_grad_()
        for tensor in (uniform(-1, 1, rows, width), *points, *kernel)
    ]
    if kind == "activation":
        y = functional.gp_activation(*operands, mean="linear")
    else:
        method = "table" if kind == "table" else "exact"
        y = functional.gp_linear(*operands, mean="linear", method=method)
    return [y.detach(), *torch.autograd.grad(y, operands, uniform(-1, 1, rows, width).to(y))]
