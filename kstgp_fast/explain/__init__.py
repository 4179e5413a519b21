"""Explains a network's neurons (docs/explain.md), and finds formulas (docs/formulas.md)."""

from .explainer import Explainer
from .formulas import find_formula
from .repetitions import tradeoff

__all__ = ["Explainer", "find_formula", "tradeoff"]
