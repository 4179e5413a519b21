"""Tests that need a real GPU. Each runs on both GPU backends."""

import pytest
import torch

from ..support.routes import ROUTES


def pytest_generate_tests(metafunc):
    routes = [
        pytest.param(
            route,
            id=route.name,
            marks=pytest.mark.skipif(bool(route.missing), reason=f"{route.name}: {route.missing}"),
        )
        for route in ROUTES
        if route.device == "cuda"
    ]
    metafunc.parametrize("gpu", routes, indirect=True)


@pytest.fixture
def gpu(request):
    with request.param.activate():
        yield request.param
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
