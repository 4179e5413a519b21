"""The figures of docs/paper.md and docs/estimators.md.

python -m bench.estimators paper PATH [--figure FILE]   the case study on banknotes, seed by seed
python -m bench.estimators defaults PATH                the default classifier on them
python -m bench.estimators tradeoff PATH                their accuracy against R
python -m bench.estimators tables                       three tables, beside four other models
python -m bench.estimators ebm FOLDER                   the CSV tables of a folder, beside EBM
python -m bench.estimators seeds FOLDER                 German credit and horse colic, seed by seed
"""

import argparse
import importlib.util
import signal
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from threadpoolctl import threadpool_limits

from kstgp_fast import explain
from kstgp_fast.cli import demo, tables
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

TABLES = ("breast_cancer", "diabetes", "digits")
MODELS = ("KSTGP", "SVM", "MLP", "boosting", "EBM")


def banknotes(data: tables.Dataset, settings: dict[str, Any], seeds: int) -> None:
    print(
        "seed  train errors  test errors  perfect from epoch  noise  SVM test    CPU s  unit ranges"
    )
    perfect = 0
    for seed in range(seeds):
        split = demo.split_with_noise(data, seed)
        model = KSTGPClassifier(**settings, random_state=seed)
        start = time.process_time()
        model.fit(split.train_x, split.train_y, X_val=split.test_x, y_val=split.test_y)
        seconds = time.process_time() - start
        train = (model.predict(split.train_x) != split.train_y).sum()
        test = (model.predict(split.test_x) != split.test_y).sum()
        worst = np.minimum(model.history_["train_score"], model.history_["validation_score"])
        since = "-" if worst[-1] < 1 else 2 + max(np.flatnonzero(worst < 1), default=-1)
        svm = SVC().fit(model.scaling_.apply(split.train_x), split.train_y)
        svm_score = svm.score(model.scaling_.apply(split.test_x), split.test_y)
        ranges = explain.Explainer(model, split.train_x).unit_importance().values
        perfect += train == test == 0
        print(
            f"{seed:4}  {train:12}  {test:11}  {since:>18}  {model.feature_importances_[-1]:5.1%}  "
            f"{svm_score:8.2%}  {seconds:7.2f}  {np.sort(ranges)[::-1][:4].round(1)}",
            flush=True,
        )
    print(f"no error on {perfect} of {seeds} seeds")


def save_figure(data: tables.Dataset, path: Path) -> None:
    from PIL import Image

    split = demo.split_with_noise(data, 0)
    model = KSTGPClassifier(**demo.CASE_STUDY, random_state=0).fit(split.train_x, split.train_y)
    explainer = explain.Explainer(model, split.train_x, feature_names=[*data.names, "noise"])
    explainer.plot_network().savefig(path, dpi=110)
    palette = Image.open(path).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
    palette.save(path, optimize=True)


def tradeoff(data: tables.Dataset) -> None:
    noise = np.random.default_rng(0).uniform(-1, 1, len(data.labels))
    model = KSTGPClassifier(**demo.CASE_STUDY, random_state=0)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    print(explain.tradeoff(model, np.column_stack([data.features, noise]), data.labels, cv=folds))


def build(name: str, table: str) -> Any:
    """Each library's defaults, with standardised inputs and targets for the SVM and the MLP."""
    regression = table == "diabetes"
    if name == "KSTGP":
        return (KSTGPRegressor if regression else KSTGPClassifier)(random_state=0)
    if name == "boosting":
        kind = HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier
        return kind(random_state=0)
    if name == "EBM":
        from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

        # With its 14 bags and 50,000 rounds it would take far longer than all the others together.
        limits = {"outer_bags": 2, "max_rounds": 300, "learning_rate": 0.05}
        limits["interactions"] = 0 if table == "digits" else 10
        kind = ExplainableBoostingRegressor if regression else ExplainableBoostingClassifier
        return kind(**limits, n_jobs=1, random_state=0)
    if name == "SVM":
        model = SVR() if regression else SVC()
    else:
        model = (MLPRegressor if regression else MLPClassifier)(random_state=0)
    model = make_pipeline(StandardScaler(), model)
    return TransformedTargetRegressor(model, transformer=StandardScaler()) if regression else model


def cross_validate(names: list[str], models: list[str]) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("5 folds; accuracy or R² x 100, its standard error, and CPU seconds a fold")
    for table in names:
        X, y = getattr(datasets, f"load_{table}")(return_X_y=True)
        folds = (KFold if table == "diabetes" else StratifiedKFold)(5, shuffle=True, random_state=0)
        for name in models:
            if name == "EBM" and not importlib.util.find_spec("interpret"):
                print(f"{table:14} EBM       not run: pip install interpret-core")
                continue
            model, start = build(name, table), time.process_time()
            scores = 100 * cross_val_score(model, X, y, cv=folds, error_score="raise")
            seconds, error = (time.process_time() - start) / 5, scores.std(ddof=1) / 5**0.5
            print(
                f"{table:14} {name:9} {scores.mean():.2f} ± {error:.1f} {seconds:7.2f}", flush=True
            )


def held_out_score(
    model: Any, X: pd.DataFrame, y: pd.Series, seed: int, limit: float = 0
) -> tuple[float, float]:
    """Returns the AUC or R² on 30% of the rows, and the fit's CPU seconds.

    A fit is stopped after `limit` seconds, if that is not 0, and then has no score.
    """

    def stop(*_: Any) -> None:
        raise TimeoutError

    classes = y if y.nunique() == 2 else None
    train_x, test_x, train_y, test_y = train_test_split(
        X, y, test_size=0.3, random_state=seed, stratify=classes
    )
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, limit)
    start = time.process_time()
    try:
        model.fit(train_x, train_y)
    except TimeoutError:
        return np.nan, time.process_time() - start
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.process_time() - start
    if classes is None:
        return r2_score(test_y, model.predict(test_x)), seconds
    return roc_auc_score(test_y, model.predict_proba(test_x)[:, 1]), seconds


def beside_ebm(folder: Path, patience: float, only: list[str]) -> None:
    has_ebm = importlib.util.find_spec("interpret") is not None
    if has_ebm:
        from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
    else:
        print("EBM is not run: pip install interpret-core")
    print("table            rows  units   score  CPU s      EBM  CPU s")
    scores = []
    for path in sorted(folder.glob("*.csv")):
        if only and path.stem not in only:
            continue
        X = pd.read_csv(path)
        y, results = X.pop("target"), []
        binary = y.nunique() == 2
        # One split of a small table says little.
        for seed in range(5 if len(X) <= 1000 else 1):
            ours = (KSTGPClassifier if binary else KSTGPRegressor)(random_state=0)
            score, seconds = held_out_score(ours, X, y, seed)
            others = np.nan, np.nan
            if has_ebm:
                kind = ExplainableBoostingClassifier if binary else ExplainableBoostingRegressor
                ebm = kind(n_jobs=1, random_state=0)
                others = held_out_score(ebm, X, y, seed, patience * seconds)
            results.append([ours.network_.repetitions + 1, score, seconds, *others])
        units, score, seconds, other, other_seconds = np.mean(results, 0)
        scores.append([score, other])
        shown = "stopped" if has_ebm and np.isnan(other) else f"{other:.4f}"
        print(
            f"{path.stem:14} {len(X):6} {units:6.0f}  {score:.4f} {seconds:6.1f}  {shown:>7} "
            f"{other_seconds:6.1f}",
            flush=True,
        )
    print("mean {:.4f}, EBM {:.4f}".format(*np.mean(scores, 0)))


def raw_tables(folder: Path) -> dict[str, tuple[pd.DataFrame, pd.Series]]:
    """Reads UCI's files with pandas' defaults, so text and "?" stay as they are."""
    german = pd.read_csv(folder / "german.csv", header=None)
    horses = pd.read_csv(folder / "horse-colic.csv", header=None)
    # Column 2 is an identifier, and those from 22 on are outcomes.
    signs = horses.drop(columns=[2, *range(22, 28)])
    return {"german": (german.drop(columns=20), german[20]), "horse-colic": (signs, horses[23])}


def seed_by_seed(folder: Path, seeds: int) -> None:
    for name, (X, y) in raw_tables(folder).items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runs = [held_out_score(KSTGPClassifier(random_state=s), X, y, s) for s in range(seeds)]
        scores, seconds = np.transpose(runs)
        constant = sum("than a constant" in str(each.message) for each in caught)
        print(
            f"{name}: AUC {scores.mean():.3f} ({scores.min():.3f} to {scores.max():.3f}), "
            f"{seconds.mean():.1f} CPU s a fit, {constant} of {seeds} no better than a constant",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "study", choices=("paper", "defaults", "tradeoff", "tables", "ebm", "seeds")
    )
    parser.add_argument("data", nargs="?", default="banknote", help="a local copy; default: OpenML")
    parser.add_argument("--repetitions", type=int, help="for `defaults`; by default validation's")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--figure", type=Path, help="draw the network of seed 0 instead")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--patience", type=float, default=0, help="stop EBM after this many times our CPU time"
    )
    parser.add_argument("--only", nargs="+", default=[], help="for `ebm`: these files' names")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if args.study == "tables":
            cross_validate(args.tables, args.models)
        elif args.study == "ebm":
            beside_ebm(Path(args.data), args.patience, args.only)
        elif args.study == "seeds":
            seed_by_seed(Path(args.data), args.seeds)
        elif args.study == "tradeoff":
            tradeoff(tables.load(args.data))
        elif args.figure:
            save_figure(tables.load(args.data), args.figure)
        else:
            chosen = {} if args.repetitions is None else {"repetitions": args.repetitions}
            settings = demo.CASE_STUDY if args.study == "paper" else chosen
            banknotes(tables.load(args.data), settings, args.seeds)


if __name__ == "__main__":
    main()
