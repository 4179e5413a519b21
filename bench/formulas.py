"""The figures of docs/formulas.md, on one core.

python -m bench.formulas precision               kg.fit on two functions, seed by seed, beside pykan
python -m bench.formulas equations PATH          find_formula on each equation of a file
    [--noise 0.01 [--relative]] [--useless 2] [--time-limit 60] [--only NAME ...]
    [--record FILE]                              keeps each outcome there, and resumes from it
python -m bench.formulas laws FOLDER             the same on CSV tables whose last column is y
python -m bench.formulas calibration             pure noise, and how often standard errors hold

The file has the columns name, formula and variables, with each variable as name:low:high,
which FastSRB's file follows with :uni, :log or :int, and :pos or :pos_neg.
bench/equations.csv is one. The docs' main figures are for the AI Feynman equations in this form.
All times, and the search's time limit, are CPU time, so a busy machine changes no outcome.
"""

import argparse
import contextlib
import csv
import importlib.util
import io
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sympy
import torch
from scipy import optimize
from threadpoolctl import threadpool_limits
from torch import Tensor

import kstgp_fast as kg
from kstgp_fast.symbolic.expressions import evaluated, node_count
from kstgp_fast.symbolic.symbols import column_symbol

ROWS, MATCH, GOAL = 1000, 1e-6, 1e-7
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


def mismatch(found: Any, truth: Any, symbols: list[Any], x: np.ndarray) -> float:
    """Returns the largest error where the truth is defined, relative to it or to its median."""
    got, want = (evaluated(expression, symbols, x) for expression in (found, truth))
    got, want = got[np.isfinite(want)], want[np.isfinite(want)]
    errors = abs(got - want) / np.maximum(abs(want), np.median(abs(want)))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def with_true_constants(found: Any, truth: Any, symbols: list[Any], x: np.ndarray) -> Any:
    """Refits the constants that were left as decimals, on rows without noise."""
    constants = sorted(n for n in found.atoms(sympy.Number) if n.is_Float or abs(n) > 1000)
    if not constants:
        return found
    unknowns = [sympy.Dummy() for _ in constants]
    free = found.xreplace(dict(zip(constants, unknowns, strict=True)))
    function, want = sympy.lambdify([unknowns, symbols], free), evaluated(truth, symbols, x)
    start, sizes = np.array(constants, float), np.maximum(abs(want), np.median(abs(want)))
    with np.errstate(all="ignore"):
        values = (
            start
            * optimize.leastsq(
                lambda c: np.nan_to_num((function(c * start, x) - want) / sizes),
                np.ones_like(start),
                full_output=True,
            )[0]
        )
    return free.xreplace(dict(zip(unknowns, map(sympy.Float, values), strict=True)))


def drawn(
    variables: list[list[str]],
    generator: np.random.Generator,
    truth: Any,
    symbols: list[Any],
    wider: int,
) -> np.ndarray:
    """Draws rows where the truth is defined. `wider` ones reach half a range beyond each end.

    A positive variable stays positive, and a logarithmic one's range counts in its logarithm.
    """
    bounds = np.array([v[1:3] for v in variables], dtype=float)
    draws, signs = np.array([(v[3:] or ["uni", "pos"]) for v in variables]).T
    bounds[draws == "log"] = np.log(bounds[draws == "log"])
    (low, high), found = bounds.T, np.empty((0, len(variables)))
    reach = wider * (high - low) / 2
    least = np.where((low >= 0) & (draws != "log"), low / (1 + wider), -np.inf)
    while len(found) < ROWS:
        x = generator.uniform(np.maximum(low - reach, least), high + reach, (ROWS, len(low)))
        x[:, draws == "log"] = np.exp(x[:, draws == "log"])
        x[:, draws == "int"] = x[:, draws == "int"].round()
        x[:, signs != "pos"] *= generator.choice([-1, 1], (ROWS, (signs != "pos").sum()))
        found = np.vstack([found, x[np.isfinite(evaluated(truth, symbols, x.T))]])
    return found[:ROWS]


def judge(equation: dict[str, str], args: argparse.Namespace) -> dict[str, Any]:
    """Searches for one equation, and says whether the result is that equation."""
    variables = [variable.split(":") for variable in equation["variables"].split()]
    variables += [[f"useless{index}", "1", "5"] for index in range(args.useless)]
    names, symbols = [v[0] for v in variables], [column_symbol(v[0]) for v in variables]
    known = {"arcsin": sympy.asin, "ln": sympy.log, **dict(zip(names, symbols, strict=True))}
    truth = sympy.sympify(equation["formula"], known)
    generator = np.random.default_rng(args.seed)
    x, inside, outside = (drawn(variables, generator, truth, symbols, w) for w in (0, 0, 1))
    new, y = np.vstack([inside, outside]).T, evaluated(truth, symbols, x.T)
    y += args.noise * (y if args.relative else y.std()) * generator.normal(size=ROWS)

    if not 1e-60 < abs(y).max() < 1e60:
        return {"outcome": "refused", "exact": False, "seconds": 0.0, "result": "y is too extreme"}
    began = time.process_time()
    with mock.patch("time.monotonic", time.process_time):
        result = kg.explain.find_formula(
            x, y, feature_names=names, random_state=args.seed, time_limit=args.time_limit
        )
    seconds, found = time.process_time() - began, result.expression
    if not result.found:
        outcome = "out of time" if result.timed_out else "not found"
    elif mismatch(found, truth, symbols, new) < MATCH:
        outcome = "recovered" if node_count(found) <= 2 * node_count(truth) else "right but long"
    elif (
        args.noise
        and mismatch(with_true_constants(found, truth, symbols, x.T), truth, symbols, new) < MATCH
    ):
        outcome = "right form"
    else:
        outcome = "WRONG"
    shown = found if result.found else f"{result.message} Best: {result.best.expression}"
    return {"outcome": outcome, "exact": result.exact, "seconds": seconds, "result": str(shown)}


def recorded_or_judged(equation: dict[str, str], args: argparse.Namespace) -> dict[str, Any]:
    """Reuses an outcome of the record only if the equation and all the settings are the same."""
    case = equation | {
        key: vars(args)[key] for key in ("noise", "relative", "useless", "seed", "time_limit")
    }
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


def laws(folder: Path, time_limit: float) -> None:
    for path in sorted(folder.glob("*.csv")):
        table = np.genfromtxt(path, delimiter=",", skip_header=1)
        result = kg.explain.find_formula(
            table[:, :-1], table[:, -1], random_state=0, time_limit=time_limit
        )
        print(f"{path.stem}, {len(table)} rows: {result.message}", flush=True)


def calibration(seeds: int) -> None:
    """Counts the formulas that pure noise gives, and the standard errors that hold the truth."""
    for rows in (5, 10, 30):
        found, held = 0, []
        for seed in range(seeds):
            generator = np.random.default_rng(seed)
            x, noise = generator.uniform(1, 5, (rows, 1 + seed % 2)), generator.normal(size=rows)
            found += kg.explain.find_formula(x, noise + seed % 3, random_state=0).found
            true, shape = np.exp(generator.uniform(0, 8)), x[:, 0] ** 1.5 / x[:, 1:].prod(1)
            law = kg.explain.find_formula(
                x, true * shape * (1 + 0.02 * noise), random_state=0, max_steps=1
            )
            if (
                law.found
                and len(law.constants) == 1
                and np.ptp(law.predict(x) / shape) < 1e-9 * true
            ):
                held.append(abs(law.predict(x)[0] / shape[0] - true) <= 1.96 * law.constants[0][1])
        print(
            f"{rows} rows: pure noise gave {found} formulas in {seeds} seeds. A power law with 2% "
            f"noise was found {len(held)} times, and 1.96 standard errors held its constant "
            f"{sum(held)} times",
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
    parser.add_argument("--only", nargs="+", help="the names of the equations to run")
    parser.add_argument("--record", type=Path, help="a file of outcomes, to resume a run")
    parser.add_argument("--time-limit", type=float, default=60.0, help="seconds an equation")
    parser.add_argument("--seed", type=int, default=0, help="of the equations' rows and search")
    parser.add_argument("--rows", type=int, default=2 * ROWS, help="that kg.fit and pykan get")
    parser.add_argument("--seeds", type=int, default=10, help="for kg.fit and calibration")
    parser.add_argument("--peer-seeds", type=int, default=3, help="for pykan")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if args.study == "precision":
            precision(args.rows, args.seeds, args.peer_seeds)
        elif args.study == "laws":
            laws(args.path, args.time_limit)
        elif args.study == "calibration":
            calibration(args.seeds)
        else:
            equations(args)


if __name__ == "__main__":
    main()
