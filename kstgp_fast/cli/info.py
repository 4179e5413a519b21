"""``kstgp-fast info``: what is installed, and whether each backend gives the right numbers."""

import argparse
import platform
from importlib import metadata

import torch
from torch import Tensor

from .. import __version__, backends
from .._core.curves import Neurons
from .._core.tolerances import TOLERANCES, relative_error
from .._ops import calls
from .._ops.layer import LayerOptions
from ..backends import cpu

# "default" is a layer's usual call: it has a bias, a fixed kernel, and the method is left open.
# "cauchy" is the same call with that kernel.
_KINDS = ("default", "cauchy", "exact", "table", "tied", "activation")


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
    """Compares the current backend in float32 with the reference in float64."""
    shares = []
    for kind in _KINDS:
        got = _results(kind, device, torch.float32)
        with backends.use_backend("reference"):
            want = _results(kind, torch.device("cpu"), torch.float64)
        for name, right in want.items():
            shares.append(relative_error(got[name], right) / TOLERANCES[torch.float32].of(name))
    return float(torch.stack(shares).max())


def _results(kind: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The output "y" and the gradients of one seeded problem, by name."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32)
        return (low + (high - low) * values).to(dtype).to(device)

    rows, width = 100, 19
    batch = (width,) if kind == "activation" else (width, width)
    own = (1, width) if kind == "tied" else batch
    x, bias = uniform(-1, 1, rows, width), uniform(-1, 1, width)
    neurons = Neurons(
        control_x=uniform(-0.1, 0.1, *own, 6) + torch.arange(-2.5, 3).to(device) / 2.5,
        control_y=uniform(-1, 1, *batch, 6),
        lengthscale=uniform(0.4, 0.8, *own),
        alpha=uniform(0.5, 2, *own),
        noise=uniform(0.02, 0.1, *own),
    )
    trained = {"x": x, **neurons._asdict()}
    if kind in ("default", "cauchy"):
        trained = {"x": x, "control_x": neurons[0], "control_y": neurons[1], "bias": bias}
    leaves = [tensor.requires_grad_() for tensor in trained.values()]
    method = kind if kind in ("exact", "table") else "auto"
    options = LayerOptions("linear", method, 0.5, -1 if kind == "activation" else None)
    parameters = (*neurons[:3], None, neurons.noise) if kind == "cauchy" else neurons
    y = calls.layer(x, parameters, trained.get("bias"), options)
    grads = torch.autograd.grad(y, leaves, uniform(-1, 1, rows, width))
    return {"y": y, **dict(zip(trained, grads, strict=True))}
