"""Checks for the optional packages of the [explain] extra before they are imported."""

import importlib.util

_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def require(purpose: str, *modules: str) -> None:
    missing = [_DISTRIBUTIONS.get(m, m) for m in modules if not importlib.util.find_spec(m)]
    if missing:
        raise ModuleNotFoundError(
            f"{purpose} needs {', '.join(missing)}: pip install 'kstgp_fast[explain]'"
        )
