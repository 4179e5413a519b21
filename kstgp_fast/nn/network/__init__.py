"""The network of the paper: its topology, and working on its units in blocks."""

from .topology import KSTNetwork

__all__ = ["KSTNetwork"]
