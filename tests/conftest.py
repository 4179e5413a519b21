import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from kstgp_fast._ops import dispatch
from kstgp_fast.backends import backend_for
from kstgp_fast.backends.gpu import backend as gpu

from .support.layers import without_remembered_passes
from .support.routes import USABLE_ROUTES

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KSTGP_FAST_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated_torch():
    """A seed and one thread for each test."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # An earlier test's choices would outlast this one's patches.
    dispatch._calls.clear()
    for cached in (gpu._features, gpu._product):
        cached.cache_clear()


@pytest.fixture
def _visible_passes():
    with without_remembered_passes():
        yield


@pytest.fixture
def _poisoned_buffers():
    """torch.empty() gives NaN, so an element that a kernel forgets to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


_SKIPPED = pytest.StashKey[bool]()


def pytest_runtest_makereport(item, call):
    if call.excinfo and call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[_SKIPPED] = True


def _activated(request, monkeypatch):
    route, ran = request.param, []

    def spy_on(kind):
        for name in ("whole_pass", "forward", "apply", "solve"):
            own = getattr(kind, name)
            monkeypatch.setattr(kind, name, lambda *a, own=own: ran.append(a[0]) or own(*a))

    with route.activate():
        backend = backend_for(torch.device(route.device))
        spy_on(type(backend))
        yield route
    assert backend in ran or _SKIPPED in request.node.stash, f"the test never reached {route.name}"


@pytest.fixture(params=USABLE_ROUTES, ids=lambda route: route.name)
def route(request, monkeypatch, _poisoned_buffers):
    """Runs a test on each backend and instruction set, and checks that it really ran there."""
    yield from _activated(request, monkeypatch)


@pytest.fixture(params=[r for r in USABLE_ROUTES if r.name.startswith("cpu")], ids=lambda r: r.name)
def cpu_route(request, monkeypatch, _poisoned_buffers):
    """As `route`, for the CPU kernels alone."""
    yield from _activated(request, monkeypatch)


@pytest.fixture
def banknote_path():
    path = os.environ.get("KSTGP_FAST_BANKNOTE")
    if not path or not Path(path).is_file():
        pytest.skip("set KSTGP_FAST_BANKNOTE to a copy of the UCI banknote authentication data")
    return Path(path)
