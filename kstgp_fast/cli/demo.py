"""``kstgp-fast demo`` runs the paper's case study."""

import argparse
import copy
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import explain
from .._core import checks
from .._core.extras import require
from ..backends import backend_for
from ..data.text import printable
from ..io import files
from ..nn.linear import GPLinear
from . import speed, tables

_BATCH = 64
_WIDE_ROWS, _WIDE = 256, 32

# The paper gives the network and the epochs. The rest is our choice (docs/paper.md).
CASE_STUDY: dict[str, Any] = {
    "network": "paper",
    "repetitions": 1,
    "num_points": 6,
    "epochs": 120,
    "batch_size": _BATCH,
    "learning_rate": 0.03,
    "sparsity": 0.01,
    "smoothness": 0.0,
    "weight_decay": 0.0,
}


class Split(NamedTuple):
    train_x: Any
    test_x: Any
    train_y: Any
    test_y: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="banknote|PATH",
        help="the paper's data, from OpenML or a local copy (default: four columns of "
        "scikit-learn's wine table, offline)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the noise, split and network")
    parser.add_argument("--epochs", type=int, default=CASE_STUDY["epochs"], help="default: 120")
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("kstgp-report.html"),
        metavar="PATH",
        help="where the explanations go (default: %(default)s)",
    )
    parser.add_argument(
        "--tradeoff",
        action="store_true",
        help="also cross-validate R = 0, 1, 2 and 4 (20 more fits)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        require("the demo", "sklearn", "matplotlib", "tqdm")
    except ModuleNotFoundError as error:
        raise OSError(str(error)) from None  # The command prints these as one line.
    seed = checks.integer("--seed", args.seed, 0, 2**32 - 1)
    settings: dict[str, Any] = CASE_STUDY | {"epochs": checks.integer("--epochs", args.epochs)}
    data = tables.load(args.data)
    report = args.report.expanduser()
    _check_report_path(report, args.data)

    from sklearn.svm import SVC

    from ..sklearn import KSTGPClassifier

    split = split_with_noise(data, seed)
    title = printable(data.title)  # A file's name may hold any bytes.
    print(f"data: {title}, {len(split.train_y)} training and {len(split.test_y)} test rows")
    print(f"features: {', '.join(data.names)}, and one of uniform noise", flush=True)
    model = KSTGPClassifier(**settings, verbose=True, random_state=seed)
    start = time.perf_counter()
    model.fit(split.train_x, split.train_y, X_val=split.test_x, y_val=split.test_y)
    seconds = time.perf_counter() - start

    train_x, test_x = model.scaling_.apply(split.train_x), model.scaling_.apply(split.test_x)
    svm = SVC().fit(train_x, split.train_y)
    print(f"\n{'accuracy':<20}{'train':>8}{'test':>8}")
    for name, fitted, train, test in (
        ("KST network, R = 1", model, split.train_x, split.test_x),
        ("SVM, RBF kernel", svm, train_x, test_x),
    ):
        train_score = fitted.score(train, split.train_y)
        test_score = fitted.score(test, split.test_y)
        print(f"{name:<20}{train_score:>8.1%}{test_score:>8.1%}")
    print(f"\nnoise feature: {model.feature_importances_[-1]:.1%} of the importance")
    print(f"backend: {backend_for(torch.device('cpu')).describe()}")
    print(f"training: {model.n_iter_} epochs in {seconds:.1f} s", flush=True)
    _print_speed_ups(model, train_x[:_BATCH])

    tradeoff = None
    if args.tradeoff:
        model.set_params(verbose=False)
        tradeoff = explain.tradeoff(model, split.train_x, split.train_y)
        print(f"\n5-fold cross-validation on the training rows:\n{tradeoff}\n")
    noise = "added noise" if "noise" in data.names else "noise"
    explainer = explain.Explainer(model, split.train_x, feature_names=[*data.names, noise])
    explainer.report(report, title=f"Case study: {title}", tradeoff=tradeoff)
    print(f"report: {printable(str(report.resolve()))}")
    return 0


def _check_report_path(report: Path, source: str | None) -> None:
    if report.is_dir() or not report.parent.is_dir():
        raise ValueError(f"--report must name a file in a folder that exists; got {report}")
    data = Path(source or "").expanduser()
    if report.exists() and data.is_file() and report.samefile(data):
        raise ValueError(f"--report would overwrite the data, {report}")
    if not files.is_stream(report):
        files.check_replaceable(report)


def split_with_noise(data: tables.Dataset, seed: int) -> Split:
    """Adds the paper's noise feature as the last column, and splits 70/30 within each class."""
    from sklearn.model_selection import train_test_split

    noise = np.random.default_rng(seed).uniform(-1, 1, len(data.labels))
    features = np.column_stack([data.features, noise])
    return Split(
        *train_test_split(
            features, data.labels, test_size=0.3, stratify=data.labels, random_state=seed
        )
    )


def _print_speed_ups(model: Any, batch: Any) -> None:
    network = copy.deepcopy(model.network_).float()
    cases = {
        f"this network, {len(batch)} rows": (
            [network.inner, network.outer],
            torch.from_numpy(batch).float(),
        ),
        f"GPLinear({_WIDE}, {_WIDE}), {_WIDE_ROWS} rows": (
            [GPLinear(_WIDE, _WIDE)],
            torch.empty(_WIDE_ROWS, _WIDE).uniform_(-1, 1),
        ),
    }
    print("speed-up over plain torch, forward + backward:")
    for name, (layers, x) in cases.items():
        fused, plain = speed.time_step(layers, x)
        print(f"  {name}: {plain / fused:.1f}x ({1e3 * fused:.2f} ms against {1e3 * plain:.2f} ms)")
