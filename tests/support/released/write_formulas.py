"""Writes results of `find_formula` as a user may have stored them, with the installed release.

    PYTHONPATH=<a built checkout of the release> python write_formulas.py <folder>

A release's fixtures are written once and never again: later releases must read them as they are.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import kstgp_fast as kg

NAMES = ["length", "gravity", "theta_0"]


def search():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.uniform(1, 3, (80, 3)), columns=NAMES)
    period = 2 * np.pi * np.sqrt(table.length / table.gravity)
    noise = generator.normal(size=len(table))

    def find(X, y, **options):
        return kg.explain.find_formula(X, y, random_state=0, max_steps=0, **options)

    return {
        "exact": find(table, period),
        "exact, from an array": find(table.to_numpy(), 1.37 * table.length * np.sin(table.theta_0)),
        "noisy": find(table, period * (1 + 0.01 * noise)),
        "approximate": find(table, special.erf(table.length - 2), approximate=True, tolerance=0.05),
        "not found": find(table, noise),
    }


def outputs(result):
    """Returns the texts and the numbers that a user can read from a result."""
    rows = np.linspace([1, 3, 0.5], [4, 1, 2], 5)
    candidates = [result.best, *result.candidates]
    texts = {
        "verdict": [result.found, result.exact, result.timed_out],
        "summary": str(result),
        "expression": str(result.expression),
        "symbols": [symbol.name for symbol in result.symbols],
        "latex": [each.latex() for each in candidates],
        "lengths": [each.length for each in candidates],
    }
    numbers = [[each.error, each.relative_error, *each.predict(rows)] for each in candidates]
    if result.found:
        table = pd.DataFrame(rows, columns=texts["symbols"]).iloc[:, ::-1]
        numbers.append([result.error, result.best.relative_error, *result.predict(table)])
    return {"texts": texts, "numbers": numbers}


if __name__ == "__main__":
    target, results = Path(sys.argv[1]), search()
    (target / "formulas.pickle").write_bytes(pickle.dumps(results))
    expected = {name: outputs(result) for name, result in results.items()}
    (target / "formulas.json").write_text(json.dumps(expected) + "\n")
