"""Loads the compiled extension, or keeps the reason why it cannot be loaded."""

import importlib
from typing import TYPE_CHECKING

import torch  # noqa: F401  Loaded first, so that the extension shares its OpenMP runtime.

__all__ = ["failure", "native"]

failure: str | None = None

if TYPE_CHECKING:
    from .. import _native as native
else:
    try:
        native = importlib.import_module("kstgp_fast._native")
    except ModuleNotFoundError:
        native = None
        failure = "the extension was not built; reinstall with a C++17 compiler on the PATH"
    except ImportError as error:
        native = None
        failure = f"the extension does not load ({error}); reinstall the package"
