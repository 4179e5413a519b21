"""Shows what each neuron of a KSTNetwork does. docs/explain.md is the manual."""

from .explainer import Explainer
from .repetitions import tradeoff

__all__ = ["Explainer", "tradeoff"]
