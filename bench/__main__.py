"""Runs the suites or your own shapes, prints a table, and saves results.json and chart.png."""

import argparse
import os
from pathlib import Path

import torch

from kstgp_fast.backends import cpu
from kstgp_fast.benchmark.cases import Case
from kstgp_fast.benchmark.report import Report
from kstgp_fast.cli import bench as command

from . import chart
from .suites import ON_REQUEST, suites

# A step of so many pairs is long enough to even out the noise, so it gets fewer rounds.
_MANY_PAIRS, _FEW_ROUNDS = 2e8, 3


def _parser(suite_names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    usual = f"default: all but {', '.join(ON_REQUEST)}"
    parser.add_argument("--suite", nargs="+", choices=suite_names, help=usual)
    parser.add_argument("--out", type=Path, default=Path("bench-output"))
    command.add_shared_arguments(parser)
    return parser


def _chosen_cases(
    args: argparse.Namespace, device: torch.device, known: dict[str, list[Case]]
) -> list[tuple[str, Case]]:
    if args.shape:
        return [("own", case) for case in command.own_cases(args, args.shape)]
    chosen = []
    for name in args.suite or [name for name in known if name not in ON_REQUEST]:
        if name in ("avx2", "threads", "more-threads") and device.type != "cpu":
            continue
        if name == "avx2" and "avx2" not in cpu.instruction_sets()[1:]:
            print("avx2: not run, because this CPU has nothing wider")
            continue
        chosen += [(name, case) for case in known[name]]
    return chosen


def main() -> None:
    known = suites(os.cpu_count() or 1)
    parser = _parser(list(known))
    args = parser.parse_args()
    try:
        device, usual_rounds = command.chosen_device(args), command.chosen_rounds(args)
        cases = _chosen_cases(args, device, known)
    except ValueError as error:
        parser.error(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    with command.chosen_backend(args):
        report = Report(device)
        for suite, case in cases:
            few = args.rounds is None and case.pairs > _MANY_PAIRS
            report.add(suite, case, _FEW_ROUNDS if few else usual_rounds)
            (args.out / "results.json").write_text(report.as_json() + "\n")
    if not cases:
        return
    print(f"\nwrote {args.out / 'results.json'}")
    first_suite = [entry for entry in report.entries if entry["suite"] == cases[0][0]]
    try:
        chart.draw(first_suite, report.machine, args.out / "chart.png")
        print(f"wrote {args.out / 'chart.png'}")
    except ImportError:
        print("no chart: matplotlib is not installed")


if __name__ == "__main__":
    main()
