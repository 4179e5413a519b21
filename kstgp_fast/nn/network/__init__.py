"""The networks: a stack of any depth, and the paper's, which can work on its units in blocks."""

from .stack import GPNetwork, Network
from .topology import KSTNetwork

__all__ = ["GPNetwork", "KSTNetwork", "Network"]
