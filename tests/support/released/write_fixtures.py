"""Writes one of everything that a user may have stored, with the release that is installed.

    PYTHONPATH=<a built checkout of the release> python write_fixtures.py <folder>

A release's fixtures are written once and never again: later releases must read them as they are.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import kstgp_fast as kg


def every_layer():
    """It takes images of (batch, 2, 3, 3)."""
    return nn.Sequential(
        kg.GPConv2d(2, 4, 2, groups=2, num_points=3, learn_kernel=True),
        kg.GPActivation(4, 3, dim=1, groups=2, init="gelu"),
        nn.Flatten(2),
        kg.GPConv1d(4, 2, 2, padding=1, num_points=3, tied=True),
        kg.GPLinear(5, 3, 3, tied=True, learn_kernel=True),
        kg.GPActivation(1, 3),
        kg.KSTNetwork(3, 2, num_points=3, init=kg.CurveInit(points="random")),
    )


def small_network():
    return kg.KSTNetwork(3, 2, repetitions=2, num_points=3)


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    optimizer.step()


def write_models(folder):
    model, x = every_layer(), torch.randn(4, 2, 3, 3)
    train_step(model, torch.optim.Adam(model.parameters(), lr=0.1), x)
    model.zero_grad()
    frozen = kg.freeze(model)
    torch.save(model, folder / "layers.pt")
    torch.save(frozen, folder / "frozen.pt")
    torch.save({"layers": model.state_dict(), "frozen": frozen.state_dict()}, folder / "states.pt")
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x,), dynamic_shapes=batch)
    for node in program.graph.nodes:  # A stack trace holds the paths of the machine.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "layers.pt2")
    y = model(x)
    grads = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
    return {"x": x, "y": y.detach(), "grads": grads}


def write_checkpoint(folder):
    network, x = small_network(), torch.randn(8, 3)
    optimizer = torch.optim.Adam(kg.parameter_groups(network, lr=0.05))
    train_step(network, optimizer, x)
    kg.distributed.save_checkpoint(folder / "checkpoint", 1, network, optimizer)
    train_step(network, optimizer, x)
    return {"x": x, "y after the next step": network(x).detach()}


def write_analyses(folder):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    target = rows[:, 0] + rows[:, 1] ** 2
    classifier = kg.sklearn.KSTGPClassifier(epochs=10, random_state=0)
    classifier.fit(rows, np.where(target > 1, "high", "low"))
    regressor = kg.sklearn.KSTGPRegressor(epochs=10, random_state=0).fit(rows, target)
    explainer = kg.explain.Explainer(classifier, rows)
    network, x = small_network(), torch.tensor(rows).float()
    stored = {
        "classifier": classifier,
        "regressor": regressor,
        "explainer": explainer,
        "results": [
            explainer.feature_importance(),
            explainer.counterfactuals(rows[0], "high"),
            explainer.curves(5),
            explainer.formula(),
            explainer.trace(rows[0]),
            network.estimate(),
            network.inner.choose_method(x),
            kg.refine(network, x, 4),
            kg.move_points(network, x),
            kg.prune(network, x),
        ],
    }
    (folder / "analyses.pickle").write_bytes(pickle.dumps(stored))
    return {
        "rows": torch.tensor(rows),
        "probabilities": torch.tensor(classifier.predict_proba(rows)),
        "predictions": torch.tensor(regressor.predict(rows)),
        "results": [type(result).__name__ for result in stored["results"]],
        "importance": str(explainer.feature_importance()),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    target = Path(sys.argv[1])
    writers = {"models": write_models, "checkpoint": write_checkpoint, "analyses": write_analyses}
    torch.save({name: write(target) for name, write in writers.items()}, target / "expected.pt")
