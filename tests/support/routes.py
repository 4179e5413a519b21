"""Every way in which this machine can run the kernels. The numerical suite takes them all."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import kstgp_fast as kg
from kstgp_fast.backends import cpu


@dataclass(frozen=True)
class Route:
    name: str
    activate: Callable[[], AbstractContextManager]
    device: str = "cpu"
    missing: str | None = None  # why the route is skipped here


def cpu_routes():
    # The baseline is never skipped, so a build without the extension fails the suite.
    usable = {"baseline", *cpu.instruction_sets()}
    return [
        Route(
            f"cpu-{name}",
            functools.partial(kg.use_backend, "cpu", instruction_set=name),
            missing=None if name in usable else f"this CPU or build has no {name}",
        )
        for name in ("avx512", "avx2", "baseline", "generic512")
    ]


ROUTES = [Route("reference", functools.partial(kg.use_backend, "reference")), *cpu_routes()]
for _path in sorted(Path(__file__).parent.glob("*/routes.py")):
    ROUTES += importlib.import_module(f".{_path.parent.name}.routes", __package__).routes(Route)
USABLE_ROUTES = [route for route in ROUTES if not route.missing]
