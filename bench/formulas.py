"""The figures of docs/formulas.md, on one core.

python -m bench.formulas precision               kg.fit on two functions, seed by seed, beside pykan
python -m bench.formulas equations PATH          find_formula on each equation of a file
    [--rows 20] [--noise 0.01 [--relative]] [--useless 2] [--time-limit 60] [--only NAME ...]
    [--operon]                                   runs pyoperon instead, on the same rows
    [--record FILE]                              keeps each outcome there, and resumes from it
python -m bench.formulas laws FOLDER             the same on CSV tables whose last column is y
    [--operon]
python -m bench.formulas calibration             pure noise, and how often standard errors hold

The file has the columns name, formula and variables, with each variable as name:low:high,
which FastSRB's file follows with :uni, :log or :int, and :pos or :pos_neg.
bench/equations.csv and bench/laboratory.csv are two.
All times, and the search's time limit, are CPU time, so a busy machine changes no outcome.
Only Operon's limit reads the wall clock.
"""

import argparse
import contextlib
import csv
import importlib.util
import io
import json
import math
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import kstgp_fast as kg
from kstgp_fast.symbolic.expressions import node_count
from kstgp_fast.symbolic.symbols import column_symbol

from .formula_cases import ROWS, Case
from .formula_peer import operon_front

GOAL = 1e-7
PEER_STARTS = 5  # Most of pykan's single starts end in a local minimum, with an error near 0.5.
FUNCTIONS = {
    "exp(sin(pi a) + b^2)": (lambda a, b: torch.exp(torch.sin(torch.pi * a) + b**2), -1, 1),
    "a b": (lambda a, b: a * b, 1, 3),
}
Model = Callable[[Tensor], Tensor]


def fit_ours(x: Tensor, y: Tensor, seed: int) -> Model:
    network = kg.GPNetwork([2, 1, 1], dtype=torch.float64)
    kg.fit(network, x, y)
    return network


def fit_pykan(x: Tensor, y: Tensor, seed: int) -> Model:
    """Trains pykan's network of the same widths by L-BFGS, on finer and finer grids."""
    from kan import KAN

    torch.set_default_dtype(torch.float64)
    rows = {"train_input": x, "train_label": y[:, None]}
    rows |= {"test_input": x[:10], "test_label": y[:10, None]}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        starts = [
            KAN([2, 1, 1], grid=3, seed=draw, auto_save=False, symbolic_enabled=False)
            for draw in range(PEER_STARTS * seed, PEER_STARTS * (seed + 1))
        ]
        model = min(starts, key=lambda start: start.fit(rows, steps=10)["train_loss"][-1])
        for grid in (5, 10, 20, 50):
            model(x)  # refine lays the new grid over the last input, which was the test rows.
            model = model.refine(grid)
            model.auto_save = False  # refine turns it on again.
            model.fit(rows, opt="LBFGS", steps=30)
    torch.set_default_dtype(torch.float32)
    return model


def precision(rows: int, seeds: int, peer_seeds: int) -> None:
    """Tests on new rows of the same box, and on inner rows that keep 5% from each of its sides."""
    contenders = {"kg.fit": (fit_ours, seeds), "pykan": (fit_pykan, peer_seeds)}
    if not importlib.util.find_spec("kan"):
        print("pykan is not run: pip install 'kstgp_fast[bench]'")
        del contenders["pykan"]
    for name, (function, low, high) in FUNCTIONS.items():
        for label, (train, count) in contenders.items():
            records = []
            for seed in range(count):
                torch.manual_seed(seed)
                draws = torch.rand(3, max(rows, 2 * ROWS), 2, dtype=torch.float64)
                draws[1] = 0.05 + 0.9 * draws[1]
                x, *tests = low + (high - low) * draws
                start = time.process_time()
                model = train(x[:rows], function(*x[:rows].T), seed)
                seconds = time.process_time() - start
                with torch.no_grad():
                    errors = [(model(t)[:, 0] - function(*t.T)).square().mean() for t in tests]
                records.append([*(float(error.sqrt()) for error in errors), seconds])
            if records:
                inner, box, times = np.transpose(records)
                summaries = [
                    f"median {np.median(e):.0e}, worst {e.max():.0e}, "
                    f"{sum(e < GOAL)} under {GOAL:g}"
                    for e in (inner, box)
                ]
                print(
                    f"{name}, {label}, {count} seeds. Inner rows: {summaries[0]}. Whole box: "
                    f"{summaries[1]}. CPU s: median {np.median(times):.1f}, most {times.max():.1f}",
                    flush=True,
                )


def ours(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    """Searches for one equation, and says whether the result is that equation."""
    if not 1e-60 < abs(case.y).max() < 1e60:
        return {"outcome": "refused", "exact": False, "seconds": 0.0, "result": "y is too extreme"}
    began = time.process_time()
    with mock.patch("time.monotonic", time.process_time):
        result = kg.explain.find_formula(
            case.x,
            case.y,
            feature_names=case.names,
            random_state=args.seed,
            time_limit=args.time_limit,
        )
    seconds, found = time.process_time() - began, result.expression
    if not result.found:
        outcome = "out of time" if result.timed_out else "not found"
    elif case.matches(found):
        is_short = node_count(found) <= 2 * node_count(case.truth)
        outcome = "recovered" if is_short else "right but long"
    elif args.noise and case.has_form(found):
        outcome = "right form"
    else:
        outcome = "WRONG, hidden" if case.hides(found) else "WRONG"
    shown = found if result.found else f"{result.message} Best: {result.best.expression}"
    return {"outcome": outcome, "exact": result.exact, "seconds": seconds, "result": str(shown)}


def operon(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    """Operon gives no verdict, so any formula of its front counts, whatever its length.

    It always uses up its time. A short first run spares the benchmark that on easy equations.
    """
    for seconds in (math.ceil(args.time_limit / 10), math.ceil(args.time_limit)):
        try:
            front = operon_front(case.x, case.y, case.symbols, seconds, args.seed)
        except ValueError as error:  # A target of hundreds of decades overflows its float32.
            return {"outcome": "failed", "exact": False, "seconds": seconds, "result": str(error)}
        if (found := next(filter(case.has_form, front), None)) is not None:
            break
    outcome, shown = ("not found", front[0]) if found is None else ("right form", found)
    return {"outcome": outcome, "exact": False, "seconds": seconds, "result": str(shown.n(4))}


def judge(equation: dict[str, str], args: argparse.Namespace) -> dict[str, Any]:
    case = Case(equation, args.rows or ROWS, args.noise, args.relative, args.useless, args.seed)
    return (operon if args.operon else ours)(case, args)


def recorded_or_judged(equation: dict[str, str], args: argparse.Namespace) -> dict[str, Any]:
    """Reuses an outcome of the record only if the equation and all the settings are the same."""
    settings = "rows", "noise", "relative", "useless", "seed", "time_limit", "operon"
    case = equation | {key: vars(args)[key] for key in settings}
    if args.record is None:
        return judge(equation, args)
    with args.record.open("a+") as file:
        file.seek(0)
        for record in map(json.loads, file):
            if case.items() <= record.items():
                return dict(record)
        print(json.dumps(record := case | judge(equation, args)), file=file)
    return record


def equations(args: argparse.Namespace) -> None:
    with args.path.open() as file:
        listed = {row["name"]: row for row in csv.DictReader(file)}
    if unknown := set(args.only or ()) - listed.keys():
        raise SystemExit(f"{args.path} has no equation named {', '.join(sorted(unknown))}")
    chosen, outcomes, times, exact = args.only or listed, [], [], Counter[str]()
    for name in chosen:
        record = recorded_or_judged(listed[name], args)
        outcomes.append(record["outcome"])
        if record["exact"]:
            exact[record["outcome"]] += 1
        times.append(record["seconds"])
        verdict = f"{outcomes[-1]:14} {'exact' if record['exact'] else '':5}"
        print(f"{name:14} {verdict} {times[-1]:5.1f} s  {record['result']}", flush=True)
    counts = Counter({"recovered": 0, "WRONG": 0})
    counts.update(outcomes)
    print(f"Of {len(chosen)}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
    print("Called exact:", ", ".join(f"{n} {outcome}" for outcome, n in exact.items()) or "none")
    print(f"CPU s: median {np.median(times):.1f}, most {max(times):.1f}, in all {sum(times):.0f}")


def laws(args: argparse.Namespace) -> None:
    for path in sorted(args.path.glob("*.csv")):
        table = np.genfromtxt(path, delimiter=",", skip_header=1)
        x, y = table[:, :-1], table[:, -1]
        if args.operon:
            symbols = [column_symbol(f"x{index}") for index in range(x.shape[1])]
            front = operon_front(x, y, symbols, math.ceil(args.time_limit), args.seed)
            shortest = (str(each.n(4)) for each in sorted(front, key=node_count)[:6])
            text = "\n    ".join([f"It chooses {front[0].n(4)}. The shortest are:", *shortest])
        else:
            limit = args.time_limit
            text = kg.explain.find_formula(x, y, random_state=args.seed, time_limit=limit).message
        print(f"{path.stem}, {len(table)} rows: {text}", flush=True)


def _noise_gives_formula(rows: int, seed: int) -> bool:
    generator = np.random.default_rng(seed)
    x, noise = generator.uniform(1, 5, (rows, 1 + seed % 2)), generator.normal(size=rows)
    return kg.explain.find_formula(x, noise + seed % 3, random_state=0).found


def _standard_error_holds(rows: int, seed: int) -> bool | None:
    """Returns None unless a power law is found in its true form. One in four has absolute noise."""
    generator = np.random.default_rng(seed)
    x, noise = generator.uniform(1, 5, (rows, 1 + seed % 2)), generator.normal(size=rows)
    true, shape = np.exp(generator.uniform(0, 8)), x[:, 0] ** 1.5 / x[:, 1:].prod(1)
    y = true * (shape + 0.02 * noise * (shape.mean() if seed % 8 < 2 else shape))
    law = kg.explain.find_formula(x, y, random_state=0, max_steps=0)
    if not law.found or len(law.constants) != 1 or np.ptp(law.predict(x) / shape) > 1e-9 * true:
        return None
    return bool(abs(law.predict(x)[0] / shape[0] - true) <= 1.96 * law.constants[0][1])


def calibration(seeds: int) -> None:
    """Counts the formulas that pure noise gives, and the standard errors that hold the truth.

    The second count gets four times the seeds, since a share of 100 is itself off by 4 points.
    """
    for rows in (5, 10, 30):
        found = sum(_noise_gives_formula(rows, seed) for seed in range(seeds))
        held = Counter(_standard_error_holds(rows, seed) for seed in range(4 * seeds))
        print(
            f"{rows} rows: pure noise gave {found} formulas in {seeds} seeds. In {4 * seeds} "
            f"seeds, a power law with 2% noise was found {held[True] + held[False]} times, and "
            f"1.96 standard errors held its constant {held[True]} times",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("study", choices=("precision", "equations", "laws", "calibration"))
    parser.add_argument(
        "path", nargs="?", type=Path, default=Path(__file__).parent / "equations.csv"
    )
    parser.add_argument("--noise", type=float, default=0.0, help="its sd, as a share of y's")
    parser.add_argument("--relative", action="store_true", help="a share of each y instead")
    parser.add_argument("--useless", type=int, default=0, help="columns of random numbers to add")
    parser.add_argument("--operon", action="store_true", help="run pyoperon in our place")
    parser.add_argument("--only", nargs="+", help="the names of the equations to run")
    parser.add_argument("--record", type=Path, help="a file of outcomes, to resume a run")
    parser.add_argument("--time-limit", type=float, default=60.0, help="seconds an equation")
    parser.add_argument("--seed", type=int, default=0, help="of the equations' rows and search")
    parser.add_argument("--rows", type=int, help="at most 1,000 of an equation, or any for kg.fit")
    parser.add_argument("--seeds", type=int, default=10, help="for kg.fit and calibration")
    parser.add_argument("--peer-seeds", type=int, default=3, help="for pykan")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if args.study == "precision":
            precision(args.rows or 2 * ROWS, args.seeds, args.peer_seeds)
        elif args.study == "laws":
            laws(args)
        elif args.study == "calibration":
            calibration(args.seeds)
        else:
            equations(args)


if __name__ == "__main__":
    main()
