"""Runs a module as a script inside one of the suite's routes, such as the host shim.

python -m tests.support.run_on_route ROUTE MODULE [ARGUMENT...]
"""

import runpy
import sys

from .routes import ROUTES

if __name__ == "__main__":
    _, name, *sys.argv = sys.argv
    route = {route.name: route for route in ROUTES}[name]
    if route.missing:
        sys.exit(f"{name} cannot run: {route.missing}")
    with route.activate():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
