"""Runs one timed part of bench.gpu_check. It saves after each case, in case its time runs out."""

import argparse
import dataclasses
import functools
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

import kstgp_fast as kg
from kstgp_fast._core import torch_private
from kstgp_fast.backends import backend_for
from kstgp_fast.benchmark import table, timing
from kstgp_fast.benchmark.cases import Case
from kstgp_fast.benchmark.measure import Runner, measure

# A route starts with its backend's name. Those that do not end in "-gpu" take CPU tensors, and
# bench.gpu_check --rehearse sets up the stand-ins that they need.
ROUTES = ("cuda-gpu", "triton-gpu", "cuda-on-host", "triton-interpreter", "reference")
PEERS = ("gaussian", "gaussian-compiled")
# These shapes lie on either side of where "auto" turns to the table.
_SWEEP = [
    (256, 1024, 1024),
    (128, 2048, 2048),
    (2048, 256, 256),
    (8192, 128, 128),
    (32768, 128, 128),
    (262144, 32, 32),
    (1048576, 16, 16),
    (25216, 384, 384),
]


def headline(on_gpu: bool) -> dict[str, Case]:
    """The default layer on N(0, 1) inputs, beside the Gaussian basis."""
    rows, width = (8192, 512) if on_gpu else (64, 4)
    case = functools.partial(Case, contenders=("default", *PEERS[: 1 + on_gpu]))
    return {
        "default": case(rows, width, width),
        "default under autocast": case(rows, width, width, autocast="bfloat16"),
        "default wide": case(rows // 32, 2 * width, 2 * width),
        "default narrow": case(rows, 5, 2),
    }


def cases(part: str, on_gpu: bool) -> dict[str, Case]:
    uniform = functools.partial(Case, distribution="uniform")
    rows, width, tokens, channels = (8192, 512, 25216, 3072) if on_gpu else (64, 4, 16, 8)
    # The compiled formulas store every kernel value, so they meet ours on a 16th of the rows.
    fewer_rows = rows // 16, width, width
    if part == "headline":
        return headline(on_gpu)
    if part == "compile":
        return {"fewer rows": uniform(*fewer_rows, ("compile",))}
    methods = ("exact", "table") if part == "triton" else ("exact",)
    cauchy = [f"cauchy-{method}" for method in methods]
    everyone = (*methods, "tied", "gaussian", "nn.Linear")
    found = {
        **(headline(on_gpu) if part == "cuda" else {}),
        "layer": uniform(rows, width, width, everyone),
        "activation": Case(
            tokens, channels, channels, ("fitted-activation", "gelu"), dtype="bfloat16"
        ),
        "cauchy": Case(rows, width, width, (*cauchy, "gaussian")),
        "cauchy activation": Case(
            tokens, channels, channels, ("activation", "gelu"), dtype="bfloat16"
        ),
        "cauchy narrow": Case(rows, 5, 2, ("cauchy", "gaussian")),
        "fewer rows": uniform(*fewer_rows, methods),
        "few rows": uniform(max(rows // 128, 1), width, width, everyone),
        "narrow": uniform(rows, 5, 2, everyone),
    }
    if part == "triton" and on_gpu:
        tensor_cores = ("table", "tied", "gaussian", "nn.Linear")
        both = ("cauchy", "auto", "gaussian")
        found["autocast"] = Case(rows, width, width, both, autocast="bfloat16")
        found["cauchy wide"] = Case(256, 1024, 1024, ("cauchy", *cauchy, "gaussian"))
        found["cauchy trained"] = Case(rows, width, width, ("cauchy", "gaussian"), trained=True)
        found["normal"] = Case(rows, width, width, ("table", "gaussian"))
        found["tf32"] = uniform(rows, width, width, tensor_cores, tf32=True)
        found["32 points"] = uniform(rows, width, width, (*methods, "gaussian"), points=32)
        for shape in _SWEEP:
            found[" x ".join(map(str, shape))] = uniform(*shape, (*methods, "gaussian"))
    return found


def special_function_peak(device: torch.device) -> float:
    """Measures log2 and exp2 instructions a second, in a loop of nothing else."""
    backend, steps = backend_for(device), 4096 if device.type == "cuda" else 1
    count = backend.special_function_loop(steps, device)
    times = (
        timing.seconds(lambda: backend.special_function_loop(steps, device), device)
        for _ in range(10)
    )
    return count / min(times)


def measured(case: Case, device: torch.device) -> dict[str, dict[str, Any]]:
    results = measure(case, device, rounds=5 if device.type == "cuda" else 1)
    print(f"\n{case.label}", table.HEADER, *map(table.table_line, results), sep="\n")
    found = {result.contender: dataclasses.asdict(result) for result in results}
    if exact := found.get("exact"):
        count = 2 * case.points * case.pairs
        exact["special_functions_per_second"] = 1e3 * count / exact["forward_ms"]
    return found


def compile_only(case: Case, device: torch.device) -> None:
    for name in case.contenders:
        runner = Runner(name, case, device)
        with torch_private.compiling_each_shape():
            runner.step()
        if not runner.contender.step_only:
            runner.forward()


def save(found: dict[str, Any], path: Path) -> None:
    """A process that is killed here leaves the earlier file whole."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(found))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["headline", "cuda", "triton", "compile"])
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compile-only", metavar="CASE", help="fills the compilers' caches")
    args = parser.parse_args()
    backend = args.route.partition("-")[0]
    device = torch.device("cuda" if args.route.endswith("-gpu") else "cpu")
    if args.part == "compile":
        backend = "reference"  # The formulas need no backend, only the device.

    planned = cases(args.part, device.type == "cuda")
    found: dict[str, Any] = {}
    failed = []
    with kg.use_backend(backend):
        if args.compile_only:
            return compile_only(planned[args.compile_only], device)
        if args.part == "cuda":
            found["special_functions_per_second"] = peak = special_function_peak(device)
            print(f"peak: {peak / 1e9:.4g} G special functions a second")
        for name, case in planned.items():
            try:
                found[name] = measured(case, device)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            save(found, args.folder / f"{args.part}.json")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    print(f"\nmeasured on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}")


if __name__ == "__main__":
    main()
