"""Prints a table, and saves it as results.json and chart.png."""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import re
from pathlib import Path

import torch

import kstgp_fast as kg
from kstgp_fast.backends import NAMES, backend_for, cpu
from kstgp_fast.benchmark import timing

from . import report
from .cases import USUAL, Case, suites
from .contenders import CONTENDERS
from .measure import measure


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"expected ROWSxINPUTSxOUTPUTS, as in 64x8x8; got {text}")
    return tuple(map(int, text.split("x")))


def _arguments(suite_names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=suite_names, help="default: all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", choices=NAMES, help="default: the best there is")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("bench-output"))
    own = parser.add_argument_group("your own shapes, in place of the suites")
    own.add_argument("--shape", nargs="+", action="extend", type=_shape, metavar="ROWSxIxO")
    own.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=USUAL)
    own.add_argument("--points", type=int, default=6)
    own.add_argument("--threads", type=int, default=1)
    own.add_argument("--distribution", choices=["uniform", "normal"], default="uniform")
    own.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    return parser.parse_args()


def _machine(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        name = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo.read_text())), name)
    return f"{name}; {backend_for(device).describe()}; torch {torch.__version__}"


def _chosen_cases(args: argparse.Namespace, known: dict[str, list[Case]]) -> list[tuple[str, Case]]:
    if args.shape:
        options = (tuple(args.contenders), args.points, args.distribution, args.threads)
        return [("own", Case(*shape, *options, dtype=args.dtype)) for shape in args.shape]
    chosen = []
    for name in args.suite or known:
        if name in ("avx2", "threads") and args.device.type != "cpu":
            continue
        if name == "avx2" and "avx2" not in cpu.instruction_sets()[1:]:
            print("avx2: not run, because this CPU has nothing wider")
            continue
        chosen += [(name, case) for case in known[name]]
    return chosen


def _four_digits(text: str) -> float:
    return float(f"{float(text):.4g}")


def main() -> None:
    known = suites(os.cpu_count() or 1)
    args = _arguments(list(known))
    args.out.mkdir(parents=True, exist_ok=True)
    with kg.use_backend(args.backend) if args.backend else contextlib.nullcontext():
        torch.set_num_threads(1)
        machine, peak = _machine(args.device), timing.multiply_add_peak(args.device)
        print(f"{machine}\npeak: {peak / 1e9:.0f} G multiply-adds a second (on a CPU, per thread)")
        print("A step is forward + backward. vs peer: its speed over the fastest peer's.")
        entries = []
        for suite, case in _chosen_cases(args, known):
            results = measure(case, args.device, args.rounds)
            print(f"\n{suite}: {case.label}", report.HEADER, sep="\n")
            print(*map(report.table_line, results), sep="\n", flush=True)
            rows = [dataclasses.asdict(result) for result in results]
            entries.append({"suite": suite, "label": case.label, "results": rows})
            document = {"machine": machine, "multiply_adds_per_second": peak, "cases": entries}
            rounded = json.loads(json.dumps(document), parse_float=_four_digits)
            (args.out / "results.json").write_text(json.dumps(rounded, indent=1) + "\n")
    if entries:
        print(f"\nwrote {args.out / 'results.json'}")
        try:
            report.draw_chart(entries[:4], machine, args.out / "chart.png")
            print(f"wrote {args.out / 'chart.png'}")
        except ImportError:
            print("no chart: matplotlib is not installed")


if __name__ == "__main__":
    main()
