"""What the benchmarks share that consist of named parts and print their figures."""

import argparse
from collections.abc import Callable, Mapping

import torch

from kstgp_fast.benchmark.timing import interleaved

CPU = torch.device("cpu")
Calls = dict[str, Callable[[], object]]


def compare(title: str, calls: Calls, rounds: int = 9) -> None:
    """Prints each call's time, and its ratio to the first one's."""
    for call in calls.values():
        call()
    times = interleaved(calls, CPU, rounds)
    print(title)
    for name, time in times.items():
        print(f"  {name:<28} {1e3 * time:8.3f} ms {time / next(iter(times.values())):7.2f} x")


def run_parts(parts: Mapping[str, Callable[[], None]], description: str | None) -> None:
    """Runs the parts that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in parts]:
        parser.error(f"unknown parts {unknown}; choose from {', '.join(parts)}")
    torch.set_num_threads(arguments.threads)
    for name in arguments.parts or parts:
        torch.manual_seed(0)
        parts[name]()
