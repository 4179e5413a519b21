"""Loads the compiled extensions, or keeps the reason why one cannot be loaded."""

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  Loaded first, so that the extension shares its OpenMP runtime.

__all__ = ["failure", "load", "native"]

_TOOLS = "Python's headers and a C++17 compiler, GCC or Clang (on Windows, under WSL),"


def load(module: str, description: str, needs: str) -> tuple[Any, str | None]:
    """The module and None, or None and the reason."""
    try:
        return importlib.import_module(f"kstgp_fast.{module}"), None
    except ModuleNotFoundError:
        return None, f"{description} was not built; reinstall with {needs} on the PATH"
    except ImportError as error:
        return None, f"{description} does not load ({error}); reinstall the package"


failure: str | None = None

if TYPE_CHECKING:
    from .. import _native as native
else:
    # pip hides a build's warnings, so this message must name every cause.
    native, failure = load("_native", "the extension", _TOOLS)
