"""Builds, tests, sanitizes and times both GPU backends, with no network and within 9 minutes.

The default layer is timed first, so that even a run that is cut short gives that figure. A part
that fails or runs out of time does not stop the others. The folder gets summary.json and one log
for each kind of part. The exit status is 1 unless every part passed.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
PYTEST += ["--slow"]  # A GPU runs the slow sweeps too.
GPU_ROUTES = {"cuda": "cuda-gpu", "triton": "triton-gpu"}
REHEARSAL_ROUTES = {"cuda": "cuda-on-host", "triton": "triton-interpreter"}
# These are timeout(1)'s exit codes.
STATUSES = {0: "passed", 126: "could not start", 127: "could not start"}
# Each of many processes would otherwise start a thread for every core.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
COMPILED_AHEAD = (
    "layer",
    "activation",
    "cauchy",
    "cauchy activation",
    "cauchy narrow",
    "cauchy wide",
    "autocast",
    "fewer rows",
    "few rows",
    "narrow",
    "tf32",
    "32 points",
    "8192 x 128 x 128",
    "262144 x 32 x 32",
    "1048576 x 16 x 16",
)
HEADLINE = ("default", "default under autocast", "default wide", "default narrow")
MODELS = ("gelu", "GPActivation", "GPLinear")  # These name the feed-forward parts of gpu_model.
# These tests reach every kernel, with ragged tiles, in few enough launches for a sanitizer.
SANITIZED = (
    "(test_linear or test_tied or test_activation) and linear-f32"
    " or (test_other_methods and table) or test_half_types or (test_point_counts and 13)"
    " or (test_cauchy_kernel and f32) or (test_chunks_add_up and 16000)"
)
_SANITIZED_FILES = ("tests/backends/test_contract.py", "tests/backends/test_gpu_product.py")
# Each has a case of gpu_speed, our contenders in it, and the rival of the best of them.
_CAUCHY_RIVALS = [
    ("cauchy", ("cauchy-exact", "cauchy-table"), "gaussian"),
    *((case, ("cauchy",), "gaussian") for case in ("autocast", "cauchy wide", "cauchy narrow")),
    ("cauchy activation", ("activation",), "gelu"),
]


@dataclass(frozen=True)
class Part:
    name: str
    log: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """The parts of a stage run side by side."""

    seconds: float
    parts: list[Part]


def stages(folder: Path, rehearse: bool) -> list[Stage]:
    """`folder` takes the measurements. A timed part has a stage, and so the GPU, to itself."""
    routes = REHEARSAL_ROUTES if rehearse else GPU_ROUTES
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    info = [sys.executable, "-m", "kstgp_fast", "info", *["--no-check"] * rehearse]
    tests = [Part("info", "build", info)]
    for backend, route in routes.items():
        chosen = f"{route} and test_activation and shape0" if rehearse else route
        # Triton's tests spend their time compiling.
        share = max((os.cpu_count() or 1) * (6 if backend == "triton" else 1) // 8, 1)
        workers = [] if rehearse else ["-n", str(share)]
        suite = [*PYTEST, "tests", "--ignore=tests/gpu", *workers, "-k", chosen]
        tests.append(Part(f"{backend} suite", "tests", suite, ONE_THREAD))
        # One at a time, because the largest take 17 GB each.
        large = [*PYTEST, "tests/gpu", "-k", GPU_ROUTES[backend]]
        tests.append(Part(f"{backend} GPU tests", "tests", large))
        tests.append(_sanitizer("memcheck", backend, route))
    tests += [_sanitizer(tool, "cuda", routes["cuda"]) for tool in ("racecheck", "synccheck")]

    def speed(name: str) -> list[str]:
        route = routes.get(name, routes["triton" if name == "headline" else "cuda"])
        stand_in = ["tests.support.run_on_route", route] if rehearse else []
        return [sys.executable, "-m", *stand_in, "bench.gpu_speed", name, route, str(folder)]

    model = [sys.executable, "-m", "bench.gpu_model", str(folder), *["--device=cpu"] * rehearse]

    # Compiling takes far longer than timing, so it happens side by side, among the tests.
    ahead = [("compile", "fewer rows"), *(("triton", case) for case in COMPILED_AHEAD)]
    compiling = [
        Part(f"{name}: {case}", "build", [*speed(name), "--compile-only", case], ONE_THREAD)
        for name, case in ([] if rehearse else ahead)
    ]
    compiling += [
        Part(f"model: {name}", "build", [*model, "--compile-only", name], ONE_THREAD)
        for name in ([] if rehearse else MODELS)
    ]
    # Triton's kernels need no build, so nothing has to come before the headline.
    for_headline = [
        Part(case, "build", [*speed("headline"), "--compile-only", case], ONE_THREAD)
        for case in ([] if rehearse else HEADLINE)
    ]
    planned = [
        Stage(45, for_headline),
        Stage(30, [Part("headline", "speed", speed("headline"))]),
        Stage(90, [Part("build", "build", build)]),
        Stage(200, [*tests, *compiling]),
        Stage(35, [Part("cuda speed", "speed", speed("cuda"))]),
        Stage(70, [Part("triton speed", "speed", speed("triton"))]),
        Stage(45, [Part("model speed", "speed", model)]),
        Stage(20, [Part("compile speed", "speed", speed("compile"))]),
    ]
    # The limits suit a GPU's host, with 16 cores or so.
    return [Stage(stage.seconds * (5 if rehearse else 1), stage.parts) for stage in planned]


def _sanitizer(tool: str, backend: str, route: str) -> Part:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    command = [program, "--tool", tool, "--error-exitcode", "9"]
    if tool != "memcheck":
        command += ["--kernel-name", "kns=kstgp"]
    command += [*PYTEST, *_SANITIZED_FILES, "-k", f"{route} and ({SANITIZED})"]
    # Inside one of torch's cached blocks, an overrun would not show.
    return Part(f"{backend} {tool}", "sanitizer", command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def run_part(part: Part, deadline: float) -> tuple[dict[str, Any], str]:
    """Runs a part, and returns its outcome and its output."""
    start = time.monotonic()
    # timeout(1) kills the whole process group, so no compiler or worker disturbs later timings.
    limit = ["timeout", "--signal=KILL", f"{max(deadline - start, 0.01):f}"]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        code = subprocess.call(
            [*limit, *part.command],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **part.environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        output.seek(0)
        text = output.read()
    status = STATUSES.get(code, "out of time" if time.monotonic() >= deadline else "failed")
    if status == "passed" and "pytest" in part.command and not re.search(r"\d+ passed", text):
        status = "all skipped"
    last_line = text.strip().rpartition("\n")[2][:200]
    spent = round(time.monotonic() - start)
    return {"status": status, "seconds": spent, "last_line": last_line}, text


def run_stages(planned: list[Stage], out: Path, summary: dict[str, Any]) -> None:
    """Time that a stage leaves goes to the next, so the total never exceeds the stages' sum."""
    for name in {part.log for stage in planned for part in stage.parts}:
        (out / f"{name}.log").write_text("")
    deadline = time.monotonic()
    for stage in planned:
        deadline += stage.seconds
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            outcomes = pool.map(run_part, stage.parts, [deadline] * len(stage.parts))
            for part, (outcome, text) in zip(stage.parts, outcomes, strict=True):
                with (out / f"{part.log}.log").open("a") as log:
                    log.write(f"===== {part.name}: {shlex.join(part.command)}\n{text}\n")
                summary["parts"][part.name] = outcome
                print(f"{part.name:28}{outcome['status']:16}{outcome['seconds']:4} s", end="  ")
                print(outcome["last_line"], flush=True)
                _save(summary, out)
                if part.name == "headline":
                    print(text, flush=True)


def _save(summary: dict[str, Any], out: Path) -> None:
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")


def ratios(speed: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Compares each backend's timings with its rivals', where both were measured."""

    def measured(part: str, case: str, contender: str, key: str = "step_ms") -> float | None:
        return speed.get(part, {}).get(case, {}).get(contender, {}).get(key)

    def best(part: str, case: str) -> float | None:
        return min(
            filter(None, (measured(part, case, m) for m in ("exact", "table"))), default=None
        )

    found = {}
    for name in GPU_ROUTES:
        part, pairs = "headline" if name == "triton" else name, {}
        for case, peer in itertools.product(HEADLINE, ("gaussian", "gaussian-compiled")):
            for key, label in (("step_ms", "speed"), ("peak_mb", "saving of memory")):
                both = measured(part, case, peer, key), measured(part, case, "default", key)
                pairs[f"{case}: {label} over {peer}"] = both
        pairs |= {
            "exact forward over the special-function peak": (
                measured(name, "layer", "exact", "special_functions_per_second"),
                speed.get("cuda", {}).get("special_functions_per_second"),
            ),
            "speed over torch.compile": (
                measured("compile", "fewer rows", "compile"),
                best(name, "fewer rows"),
            ),
            "speed over the Gaussian basis": (
                measured(name, "layer", "gaussian"),
                best(name, "layer"),
            ),
            "activation's time over GELU's": (
                measured(name, "activation", "fitted-activation"),
                measured(name, "activation", "gelu"),
            ),
            "table's speed over exact": (
                measured(name, "layer", "exact"),
                measured(name, "layer", "table"),
            ),
            "best step in ms": (best(name, "layer"), 1),
        }
        for case, ours, rival in _CAUCHY_RIVALS:
            pairs[f"{case}: speed over {rival}"] = (
                measured(name, case, rival),
                min(filter(None, (measured(name, case, own) for own in ours)), default=None),
            )
        pairs["autocast: memory over gaussian's"] = (
            measured(name, "autocast", "cauchy", "peak_mb"),
            measured(name, "autocast", "gaussian", "peak_mb"),
        )
        found[name] = {label: a / b for label, (a, b) in pairs.items() if a and b}
    found["model"] = {
        f"{name}, {mode}: {key} over GELU's": own[key] / models["gelu"][key]
        for mode, models in speed.get("model", {}).items()
        for name, own in models.items()
        for key in ("tokens_per_second", "peak_mb")
        if name != "gelu" and "gelu" in models and own[key]
    }
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-output/gpu"))
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="no GPU: a few tests and tiny shapes on the host shim and Triton's interpreter",
    )
    parser.add_argument("--headline", action="store_true", help="stop after the default layer")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    summary: dict[str, Any] = {"rehearsal": args.rehearse, "parts": {}}
    with tempfile.TemporaryDirectory() as folder:
        planned = stages(Path(folder), args.rehearse)
        run_stages(planned[:2] if args.headline else planned, args.out, summary)
        speed = {file.stem: json.loads(file.read_text()) for file in Path(folder).glob("*.json")}
    summary.update(ratios=ratios(speed), speed=speed)
    _save(summary, args.out)
    if args.rehearse:
        print("\nThis was a rehearsal: its figures say nothing about a GPU.")
    for backend, figures in summary["ratios"].items():
        for label, figure in figures.items():
            print(f"{backend}: {label}: {figure:.3g}")
    print(f"wrote {args.out}")
    return int(any(part["status"] != "passed" for part in summary["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
