"""How often error bars hold the truth, and what explanations cost.

python -m bench.error_bars intervals FOLDER   90% intervals on the regression tables of a folder
python -m bench.error_bars effects            95% bands of effects, on made-up tables
python -m bench.error_bars posterior          95% bands of kg.posterior, on made-up functions
python -m bench.error_bars counts             the Poisson loss, beside histogram boosting's
python -m bench.error_bars cost               large tables, many categories, and contributions
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingRegressor as Boosting
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

Function = Callable[[np.ndarray], np.ndarray]
# Each takes the columns, which are uniform on [-1, 1], and has effects on the first three.
TABLES: dict[str, Function] = {
    "linear": lambda x: x[0] - 0.5 * x[1] + 0.3 * x[2],
    "additive": lambda x: np.sin(3 * x[0]) + x[1] ** 2 + 0.5 * x[2],
    "kinked": lambda x: 2 * abs(x[0]) + np.tanh(5 * x[1]) + np.exp(x[2]) / 2,
    "ten periods": lambda x: np.sin(10 * np.pi * x[0]) + x[1] ** 2 + 0.5 * x[2],
    "with a product": lambda x: np.sin(3 * x[0]) + x[1] ** 2 + 0.5 * x[2] + 2 * x[1] * x[3],
}
FUNCTIONS: dict[str, tuple[list[int], Function]] = {
    "sin(3 a)": ([1, 1], lambda x: np.sin(3 * x[0])),
    "exp(sin(pi a) + b^2)": ([2, 1, 1], lambda x: np.exp(np.sin(np.pi * x[0]) + x[1] ** 2)),
    "a b + sin(3 c)": ([3, 3, 1], lambda x: x[0] * x[1] + np.sin(3 * x[2])),
}


def intervals(folder: Path) -> None:
    print("table          held-out rows in 90% intervals   widths, 10% to 90%")
    for path in sorted(folder.glob("*.csv")):
        X = pd.read_csv(path)
        if (y := X.pop("target")).nunique() > 2:
            train_x, test_x, train_y, test_y = train_test_split(X, y, test_size=0.3, random_state=0)
            model = KSTGPRegressor(random_state=0).fit(train_x, train_y)
            low, high = model.predict_interval(test_x).T
            narrow, wide = np.quantile(high - low, [0.1, 0.9])
            inside = np.mean((low <= test_y) & (test_y <= high))
            print(f"{path.stem:14} {inside:30.1%}   {narrow:.3g} to {wide:.3g}", flush=True)


def effect_errors(truth: Function, X: np.ndarray, model: KSTGPRegressor) -> np.ndarray:
    """Returns the first three effects' errors and standard errors, ``(2, points)``."""
    explainer, found = Explainer(model, X), []
    for feature in range(3):
        effect = explainer.effect(feature, resolution=30)
        rows = np.repeat(X.T[:, None], len(effect.values), 1)
        rows[feature] = effect.values[:, None]
        wanted = truth(rows).mean(1)
        found.append([effect.mean - (wanted - effect.shares @ wanted), effect.sd])
    return np.concatenate(found, 1)


def effects(seeds: int) -> None:
    print("table           rows noise  in 95% bands  sd over error    error  units and points")
    for name, truth in TABLES.items():
        for rows, noise in ((400, 0.5), (2000, 0.5), (2000, 0.1)):
            found, sizes = [], []
            for seed in range(seeds):
                generator = np.random.default_rng(seed)
                X = generator.uniform(-1, 1, (rows, 5))
                y = truth(X.T) + noise * generator.normal(size=rows)
                model = KSTGPRegressor(random_state=seed).fit(X, y)
                found.append(effect_errors(truth, X, model))
                sizes.append(
                    f"{model.network_.inner.out_features}x{model.network_.inner.num_points}"
                )
            errors, sds = np.concatenate(found, 1)
            error, inside = np.sqrt(np.mean(errors**2)), np.mean(abs(errors) <= 1.96 * sds)
            ratio = np.sqrt(np.mean(sds**2)) / error
            print(
                f"{name:15} {rows:4} {noise:5} {inside:13.1%} {ratio:14.2f} {error:8.4f} ",
                *sizes,
                flush=True,
            )


def counts(seeds: int) -> None:
    """Counts have a mean of about 0.3, and each row has its own exposure."""
    found = []
    for seed in range(seeds):
        generator = np.random.default_rng(seed)
        X, exposure = generator.uniform(-1, 1, (20_000, 5)), generator.uniform(0.2, 1.8, 20_000)
        rate = 0.17 * np.exp(TABLES["additive"](X.T) * 0.8)
        y, kinds = generator.poisson(rate * exposure) / exposure, (KSTGPRegressor, Boosting)
        models = (
            k(loss="poisson", random_state=0).fit(X[:5000], y[:5000], exposure[:5000])
            for k in kinds
        )
        predictions = [*(model.predict(X) for model in models), rate]
        found.append(
            [
                mean_poisson_deviance(y[5000:], p[5000:], sample_weight=exposure[5000:])
                for p in predictions
            ]
        )
    print(
        "held-out deviance: ours {:.4f}, boosting {:.4f}, the true rate {:.4f}".format(
            *np.mean(found, 0)
        )
    )


def _by_adam(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer = torch.optim.Adam(kg.parameter_groups(model, lr=0.05))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        optimizer.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        optimizer.step()
        schedule.step()


def posterior(seeds: int) -> None:
    """500 rows have a noise of 0.1. Outside them, the first input lies in [1.1, 1.5]."""
    print("function             trained by  in 95% bands  outside     sd  outside  noise")
    for name, (widths, truth) in FUNCTIONS.items():
        for method, train in (("kg.fit", kg.fit), ("Adam", _by_adam)):
            found = []
            for seed in range(seeds):
                torch.manual_seed(seed)
                x, inside, outside = 2 * torch.rand(3, 500, widths[0], dtype=torch.float64) - 1
                outside[:, 0] = 1.3 + 0.2 * outside[:, 0]
                y = torch.from_numpy(truth(x.T.numpy())) + 0.1 * torch.randn(500)
                train(model := kg.GPNetwork(widths, dtype=torch.float64), x, y)
                fitted, rows = kg.posterior(model, x, y), torch.cat([inside, outside])
                errors = abs(model(rows)[:, 0].detach().numpy() - truth(rows.T.numpy()))
                sds = fitted.std(rows).numpy()
                held = (errors <= 1.96 * sds).reshape(2, -1).mean(1)
                found.append([*held, *np.median(sds.reshape(2, -1), 1), fitted.noise])
            line = "{:13.1%} {:8.1%} {:6.3f} {:8.3f} {:6.3f}".format(*np.mean(found, 0))
            print(f"{name:20} {method:11}{line}", flush=True)


def _one_cost(case: str) -> str:
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    kind, count = case.split(" ", 1)[1], int(case.split()[0])
    generator, model = np.random.default_rng(0), KSTGPRegressor(random_state=0)
    rows = {"rows": count, "categories": 100_000, "classes": 10_000, "features": 3000}[kind]
    X = generator.uniform(-1, 1, (rows + 5000, count if kind == "features" else 10))
    y = TABLES["with a product"](X.T) + X[:, 4:].sum(1) / 2 + 0.3 * generator.normal(size=len(X))
    if kind == "categories":
        labels = generator.permutation(count)[((X + 1) / 2 * count).astype(int)]
        X = pd.DataFrame(labels).astype("category")
    elif kind == "classes":
        centres, y = generator.normal(size=(count, 10)), np.arange(len(X)) % count
        X, model = centres[y] + 0.5 * X, KSTGPClassifier(random_state=0)
    start = time.process_time()
    model.fit(X[:rows], y[:rows])
    if kind == "features":
        start = time.process_time()
        Explainer(model, X[:rows]).contributions(X[-1000:])
    seconds, score = time.process_time() - start, model.score(X[rows:], y[rows:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    units = model.network_.inner.out_features
    return f"{case:16} {seconds:6.1f} {peak:8.0f} {score:6.3f} {units:6}"


def cost(cases: list[str]) -> None:
    """The last case times the contributions of 1,000 rows, and the others a fit."""
    print("case              CPU s  peak MB  score  units")
    for case in cases:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            print(fresh.submit(_one_cost, case).result(), flush=True)


def main() -> None:
    cases = ["300000 rows", "100 categories", "1000 categories", "1000 classes", "20 features"]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("study", choices=("intervals", "effects", "posterior", "counts", "cost"))
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--cases", nargs="+", default=cases, help="for `cost`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if args.study == "intervals":
            intervals(args.folder)
        elif args.study == "cost":
            cost(args.cases)
        else:
            {"effects": effects, "posterior": posterior, "counts": counts}[args.study](args.seeds)


if __name__ == "__main__":
    main()
