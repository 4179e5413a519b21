"""Writes every kind of estimator and explanation that a user may have stored.

    PYTHONPATH=<a built checkout of the release> python write_tables.py <folder>

A release's fixtures are written once and never again: later releases must read them as they are.
"""

import gzip
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import kstgp_fast as kg

NUMBERS = ["income", "age", "far"]


def table():
    """Every kind of column. Its values come from arithmetic, which no release of NumPy changes."""
    row = np.arange(120)
    spread = (row * 37 % 120 + 0.5) / 120
    return pd.DataFrame(
        {
            "hue": np.array(["red", "green", "blue", None], object)[row % 4],
            "dose": np.where(row % 7 == 0, np.nan, 50 * spread),
            "smoker": row % 3 == 0,
            "income": np.exp(8 * (row * 11 % 120) / 120),
            "age": np.where(row % 10 == 1, -1000, 20 + row * 13 % 50),
            "far": np.where(row % 30 == 2, 500.0 + row, np.sin(row)),
            "person": [f"P-{k:03}" for k in row],
            "constant": 7.0,
            "postcode": [f"{10001 + 700 * (k % 20)}" for k in row],
            "weight": [f"{k % 15},5" for k in row],
            "typed": ["?" if k % 11 == 0 else f"{np.cos(k):.3f}" for k in row],
            "day": pd.Categorical(pd.to_datetime(["2020-01-01", "2021-06-30"]).take(row // 7 % 2)),
        }
    )


def target(X):
    dose = np.sin(X["dose"] / 8).fillna(2)
    return (dose + (X["hue"] == "red") + X["smoker"] + np.log(X["income"]) / 4).to_numpy()


def inputs():
    """The rows that each estimator takes."""
    X = table()
    frame = X[[*NUMBERS, "smoker"]]
    return {
        **dict.fromkeys(["regressor", "two classes", "three classes", "monotonic"], X),
        "two outputs": X[NUMBERS].to_numpy(),
        "linear": X[["hue", "dose"]],
        "paper": X[["hue", "dose"]],
        "named": X[["age", "income"]],
        "polars": pl.DataFrame({name: frame[name].to_numpy() for name in frame}),
        "pipeline": X[["smoker", "income", "person"]],
    }


def estimators():
    X, y, rows = table(), target(table()), inputs()
    small = {"repetitions": 1, "num_points": 3, "epochs": 5, "random_state": 0}
    free = small | {"smoothness": 0, "weight_decay": 0}  # These give curves and no linear fit.
    regressor, classifier = kg.sklearn.KSTGPRegressor, kg.sklearn.KSTGPClassifier
    steps = make_column_transformer((StandardScaler(), ["income"]), (OneHotEncoder(), ["smoker"]))
    unfitted = {
        "regressor": (regressor(**free), y),
        "two classes": (classifier(**free), y > np.median(y)),
        "three classes": (classifier(**free), np.array([*"abc"])[np.digitize(y, [1.5, 2.5])]),
        "monotonic": (regressor(monotonic_cst={"income": 1}, **free), y),
        "two outputs": (regressor(kernel="cauchy", **free), np.column_stack([y, y**2])),
        "linear": (regressor(**small), X["dose"].fillna(9) + (X["hue"] == "red")),
        "paper": (regressor(network="paper", **free), y),
        "named": (regressor(categorical_features=["age"], **free), y),
        "polars": (regressor(**free), y),
        "pipeline": (make_pipeline(steps, regressor(**free)), y),
    }
    return {name: model.fit(rows[name], wanted) for name, (model, wanted) in unfitted.items()}


def outputs(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def write(folder):
    models, rows = estimators(), inputs()
    explainers = {
        name: kg.explain.Explainer(models[name], rows[name]) for name in ("regressor", "pipeline")
    }
    explainer, first = explainers["regressor"], table()[1:2]
    results = [
        explainer.feature_importance(),
        explainer.effect("hue"),
        explainer.effect("dose"),
        explainer.trace(first),
        explainer.counterfactuals(first, score=2.0, tries=2),
        kg.explain.Explainer(models["paper"], rows["paper"]).named_curves(),
        kg.explain.tradeoff(models["polars"], table()[NUMBERS], target(table()), [0], cv=2),
    ]
    stored = {
        "models": models,
        "explainers": explainers,
        "results": [(result, str(result)) for result in results],
        "curves": explainer.curves(4),
        "formula": explainer.formula(),
    }
    (folder / "tables.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
    kg.save(models["regressor"].network_, folder / "tables_network.npz")
    expected = {name: outputs(model, rows[name]) for name, model in models.items()}
    np.savez_compressed(folder / "tables_expected.npz", **expected)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]))
