"""scikit-learn estimators around a KSTNetwork. docs/estimators.md is the manual."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "kstgp_fast.sklearn needs scikit-learn: pip install 'kstgp_fast[explain]'", name="sklearn"
    )

from .estimators import KSTGPClassifier, KSTGPRegressor

__all__ = ["KSTGPClassifier", "KSTGPRegressor"]
