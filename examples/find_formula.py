"""From a table to a formula and a picture: how long does a pendulum's swing take?

The table has 1% noise, and the bob's mass plays no part. It writes formula.png and curves.png.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import kstgp_fast as kg

NAMES = ["length", "gravity", "mass"]


def main(folder: Path = Path(), steps: int = 32) -> str:
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    X = generator.uniform([0.2, 1.6, 0.1], [2.0, 25.0, 5.0], (500, 3))
    period = 2 * np.pi * np.sqrt(X[:, 0] / X[:, 1]) * generator.normal(1, 0.01, len(X))

    result = kg.explain.find_formula(
        X, period, feature_names=NAMES, random_state=0, max_steps=steps, progress=True
    )
    print(result)
    result.plot().savefig(folder / "formula.png")

    # One unit shows the same law as curves: the exponential of a sum of logarithms.
    network = kg.GPNetwork([3, 1, 1], dtype=torch.float64)
    print(kg.fit(network, X, period))
    explainer = kg.explain.Explainer(network, X, feature_names=NAMES, output_names=["period"])
    print(explainer.named_curves())
    explainer.plot_network().savefig(folder / "curves.png")
    return str(result.expression)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the pictures go")
    main(parser.parse_args().folder)
