"""Keeps the names of earlier releases loadable.

A pickle names the module of each class in it, and an exported program names its operators.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Where each module of an earlier release lies now, below kstgp_fast.
MOVED_MODULES = {
    "checks": "_core.checks",
    "curves": "_core.curves",
    "files": "io.files",
    "formulas": "_core.formulas",
    "statistics": "_core.statistics",
    "nn.blocks": "nn.network.blocks",
    "nn.config": "nn.network.config",
    "nn.editing": "edit.editing",
    "nn.export": "io.onnx",
    "nn.footprint": "nn.network.footprint",
    "nn.frozen": "io.freeze",
    "nn.growth": "nn.network.growth",
    "nn.levels": "nn.network.levels",
    "nn.memory": "_core.memory",
    "nn.points": "edit.refine",
    "nn.pruning": "edit.prune",
    "nn.storage": "io.storage",
    "nn.swapping": "edit.swap",
    "nn.units": "nn.network.units",
    "sklearn.base": "tabular.base",
    "sklearn.estimators": "tabular.estimators",
    "sklearn.training": "tabular.training",
}


class _MovedModules(MetaPathFinder, Loader):
    """Imports a moved module under its old name. It waits to be asked, since some are heavy."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "kstgp_fast" or name not in MOVED_MODULES:
            return None
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        present = MOVED_MODULES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"kstgp_fast.{present}")


def install() -> None:
    """Registers the old names. Importing kstgp_fast calls this."""
    sys.meta_path.append(_MovedModules())
