"""``kstgp-fast bench``: times the layers beside their peers, on any shapes and device."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence

import torch

from .. import backends
from .._core import checks
from .._core.curves import MAX_POINTS
from ..benchmark.cases import DISTRIBUTIONS, Case
from ..benchmark.contenders import CONTENDERS, CONVOLUTIONS, USUAL
from ..benchmark.measure import WrongResult
from ..benchmark.report import Report

ROUNDS = 9


def _sizes(form: str, example: str) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        if not re.fullmatch(rf"[1-9]\d*(x[1-9]\d*){{{example.count('x')}}}", text):
            raise argparse.ArgumentTypeError(f"expected {form}, as in {example}; got {text}")
        return tuple(map(int, text.split("x")))

    return parse


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that ``python -m bench`` has too."""
    add = parser.add_argument
    add("--device", default="cpu")
    add("--backend", choices=backends.NAMES, help="default: the best there is")
    add("--rounds", type=int, help=f"how often each layer takes its turn (default: {ROUNDS})")
    add = parser.add_argument_group("your own cases").add_argument
    shape = _sizes("ROWSxINPUTSxOUTPUTS", "64x8x8")
    add("--shape", nargs="+", action="extend", type=shape, metavar="ROWSxIxO")
    add(
        "--image",
        type=_sizes("HEIGHTxWIDTH", "16x16"),
        metavar="HxW",
        help="time 3 x 3 convolutions: a shape is then images x channels in x channels out",
    )
    add(
        "--contenders",
        nargs="+",
        choices=list(CONTENDERS),
        metavar="NAME",
        help=f"default: ours and the fast peers that are installed. Any of {', '.join(CONTENDERS)}",
    )
    add("--points", type=int, default=6)
    add("--threads", type=int, default=1)
    add(
        "--distribution",
        choices=list(DISTRIBUTIONS),
        default="normal",
        help="of the inputs: N(0, 1) by default, on [-1, 1], with sd 3, or from 0 to 255",
    )
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")


def own_cases(args: argparse.Namespace, shapes: Sequence[Sequence[int]]) -> list[Case]:
    usual = CONVOLUTIONS if args.image else USUAL
    names = args.contenders or [name for name in usual if CONTENDERS[name].is_installed()]
    for name in names:
        if (name in CONVOLUTIONS) != bool(args.image):
            cause = "is no convolution, so it takes no" if args.image else "needs"
            raise ValueError(f"the contender {name} {cause} --image")
    points = checks.integer("--points", args.points, 1, MAX_POINTS)
    options = (tuple(names), points, args.distribution, checks.integer("--threads", args.threads))
    return [
        Case(rows, inputs, outputs, *options, dtype=args.dtype, image=args.image or ())
        for rows, inputs, outputs in shapes
    ]


def _default_cases(args: argparse.Namespace) -> list[Case]:
    if args.image:
        return own_cases(args, [(32, 32, 32)])
    *few_rows, many_rows = own_cases(args, [(rows, 64, 64) for rows in (1, 16, 1024)])
    # Compiling takes most of a first run, and with so few rows the eager peers are the faster.
    names = tuple(n for n in many_rows.contenders if args.contenders or not CONTENDERS[n].step_only)
    return [*(dataclasses.replace(case, contenders=names) for case in few_rows), many_rows]


def chosen_rounds(args: argparse.Namespace, default: int = ROUNDS) -> int:
    return default if args.rounds is None else checks.integer("--rounds", args.rounds)


def chosen_device(args: argparse.Namespace) -> torch.device:
    device = checks.usable_device(args.device)
    if device.type == "meta":
        raise ValueError("device 'meta' cannot be timed: it computes nothing")
    if args.backend and (cause := backends.why_missing(args.backend, device)):
        raise ValueError(f"the {args.backend} backend cannot serve {device}: {cause}")
    return device


def chosen_backend(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    return backends.use_backend(args.backend) if args.backend else contextlib.nullcontext()


def run(args: argparse.Namespace) -> int:
    cases = own_cases(args, args.shape) if args.shape else _default_cases(args)
    device, rounds = chosen_device(args), chosen_rounds(args)
    # Peers may print too, and nothing but the JSON may reach a program that reads it.
    with chosen_backend(args), contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        report = Report(device)
        try:
            for case in cases:
                report.add("own", case, rounds)
        except WrongResult as error:
            print(f"kstgp-fast bench: error: {error}. Run `kstgp-fast info`.", file=sys.stderr)
            return 1
    if args.json:
        print(report.as_json())
    return 0
