"""``kstgp-fast info``: what is installed, and whether each backend gives the right numbers."""

import argparse
import functools
import itertools
import math
import platform
from importlib import metadata

import torch
from torch import Tensor

from .. import __version__, backends
from .._core import saving
from .._ops import calls
from .._ops.layer import LayerOptions
from ..backends import cpu, self_check
from ..backends.self_check import Check

_TRANSFORMED = "torch.func"  # It takes the gradients of the check of this name.
_CHECKS = {
    "default": Check("tied", cauchy=True),
    "default under autocast": Check("tied", cauchy=True, autocast="bfloat16"),
    "fitted": Check(),
    "exact": Check(method="exact", learns_kernel=True),
    "table": Check(method="table"),
    "table with a learned kernel": Check(method="table", learns_kernel=True),
    "tied": Check("tied", learns_kernel=True),
    "activation": Check("channels", learns_kernel=True),
    _TRANSFORMED: Check(),
    "cauchy": Check(cauchy=True),
    "cauchy with few rows": Check(cauchy=True, rows=8),
    "cauchy activation": Check("channels", cauchy=True),
    "cauchy table": Check(method="table", cauchy=True),
    "cauchy table under autocast": Check(method="table", cauchy=True, autocast="bfloat16"),
}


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
                shares = {kind: _share_of_tolerance(kind, device) for kind in _CHECKS}
                failed = [kind for kind, share in shares.items() if not share <= 1]
                passed &= not failed
                verdict = f"FAILED for {', '.join(failed)}" if failed else "passed"
                worst = float(torch.tensor([*shares.values()]).max())
                line += f"; self-check {verdict} (worst error {worst:.0%} of its tolerance)"
        print(line)
    return 0 if passed else 1


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _share_of_tolerance(kind: str, device: torch.device) -> float:
    run = functools.partial(_as_a_layer, kind == _TRANSFORMED)
    try:
        return self_check.share_of_tolerance(_CHECKS[kind], device, run)
    except RuntimeError as error:  # The other checks and backends may still work.
        print(f"  a self-check raised: {error}")
        return math.inf


def _as_a_layer(
    is_transformed: bool, check: Check, tensors: list[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """A self_check.Runner that goes through torch's autograd, as a layer's call does."""
    dim = -1 if check.layout == "channels" else None
    options = LayerOptions("linear", check.method, self_check.GAIN, dim)

    def output(*leaves: Tensor) -> Tensor:
        given = saving.with_gaps(leaves, check.wanted)
        x, *parameters, bias = (a if b is None else b for a, b in zip(tensors, given, strict=True))
        assert x is not None
        with torch.autocast(grad.device.type, torch.bfloat16, enabled=check.autocast != "off"):
            return calls.layer(x, parameters, bias, options).float()

    trained = [t for t in itertools.compress(tensors, check.wanted) if t is not None]
    if is_transformed:
        y, pull_back, *_ = torch.func.vjp(output, *trained)
        return [y, *saving.with_gaps(pull_back(grad), check.wanted)]
    y = output(*[tensor.requires_grad_() for tensor in trained])
    return [y, *saving.with_gaps(torch.autograd.grad(y, trained, grad), check.wanted)]
