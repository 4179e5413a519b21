"""Writes reports and curves as a user may have stored them, with the installed release.

    PYTHONPATH=<a checkout of the release> python write_reports.py <folder>

A release's fixtures are written once and never again: later releases must read them as they are.
"""

import pickle
import sys
from pathlib import Path

import torch

import kstgp_fast as kg

if __name__ == "__main__":
    torch.manual_seed(0)
    x, network = torch.rand(200, 2), kg.GPNetwork([2, 2, 2, 1])
    curves = kg.explain.Explainer(network, x).curves(3)
    report = kg.fit(kg.GPNetwork([2, 1]), x, x.sin().sum(1), max_points=6)
    stored = {
        "curves": (curves, [layer.y.tolist() for layer in curves]),
        "report": (report, str(report), [tuple(stage) for stage in report.stages]),
    }
    Path(sys.argv[1], "reports.pickle").write_bytes(pickle.dumps(stored))
