"""Tied layers beside own points, after equal CPU time: ``python -m bench.ties FOLDER``.

The folder holds CSV tables of the Penn Machine Learning Benchmarks, each with a column `target`.
"""

import argparse
import itertools
import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import QuantileTransformer
from torch import Tensor, nn

import kstgp_fast as kg

TABLES = ("537_houses", "197_cpu_act", "225_puma8NH", "magic")
HIDDEN, BATCH, RATES = (32, 32), 256, (0.01, 0.05)
Rows = tuple[Tensor, Tensor]


def _tasks(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    u = np.random.default_rng(0).uniform(size=(12000, 8))
    # Four angles and four lengths give the distance of the arm's end.
    arm = abs((u[:, 4:] * np.exp(2j * np.pi * u[:, :4].cumsum(1))).sum(1))
    smooth = np.exp(np.sin(np.pi * (u[:, :2] ** 2).sum(1)) + np.sin(np.pi * u[:, 2] * u[:, 3]))
    tasks = {"robot arm": (u, arm), "smooth function": (u[:, :4], smooth)}
    for name in TABLES:
        table = pd.read_csv(folder / f"{name}.csv")
        tasks[name] = table.drop(columns="target").to_numpy(float), table.target.to_numpy(float)
    return tasks


def _split(X: np.ndarray, y: np.ndarray, seed: int) -> list[Rows]:
    """Training, validation and test rows, in the shares 70, 10 and 20."""
    order = np.random.default_rng(seed).permutation(len(X))
    parts = np.split(order, [len(X) * 7 // 10, len(X) * 8 // 10])
    x = 2 * QuantileTransformer(random_state=0).fit(X[parts[0]]).transform(X) - 1
    y = (y - y[parts[0]].mean()) / y[parts[0]].std()
    return [(torch.tensor(x[p]).float(), torch.tensor(y[p]).float()[:, None]) for p in parts]


def _errors(tied: bool, rate: float, data: list[Rows], seconds: float) -> list[float]:
    """The validation and test RMSE, at the one of ten moments where the former was lowest."""
    (x, y), found = data[0], []
    widths = itertools.pairwise([x.shape[1], *HIDDEN, 1])
    model = nn.Sequential(*(kg.GPLinear(*pair, tied=tied) for pair in widths))
    optimizer = torch.optim.AdamW(kg.parameter_groups(model, rate, weight_decay=0.01), fused=True)
    peaks, spent = [group["lr"] for group in optimizer.param_groups], 0.0
    while (share := spent / seconds) < 1:
        start = time.thread_time()
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, 20 * share + 0.01) * (1 + math.cos(math.pi * share)) / 2
        rows = torch.randint(len(x), (BATCH,))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        spent += time.thread_time() - start
        if 10 * spent / seconds >= len(found) + 1:
            with torch.no_grad():
                found.append([float((model(a) - b).square().mean().sqrt()) for a, b in data[1:]])
    return min(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=2.0, help="of CPU time for each training")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("test RMSE over the target's sd: the mean and range of the seeds")
    for name, task in _tasks(args.folder).items():
        errors: dict[bool, list[float]] = {True: [], False: []}
        for seed, tied in itertools.product(range(args.seeds), errors):
            torch.manual_seed(seed)
            data = _split(*task, seed)
            errors[tied].append(min(_errors(tied, rate, data, args.seconds) for rate in RATES)[1])
        cells = (f"{np.mean(e):.3f} ({min(e):.3f} to {max(e):.3f})" for e in errors.values())
        print("{:16} tied {}   own points {}".format(name, *cells), flush=True)


if __name__ == "__main__":
    main()
