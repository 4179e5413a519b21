"""Convolutions, frozen layers and torch.compile, on the CUDA kernels' own source."""

import pytest

import kstgp_fast as kg

from ...support.cuda import host
from ...support.whole_models import MODELS, assert_step, compiled, problem

KINDS = [kind for kind in MODELS if "table" not in kind]
EVALUATE = {"evaluate forward", "evaluate backward"}
SOLVE = {"solve forward", "solve backward"}
FEATURES = {f"{a} {b}" for a in ("features", "feature_ends") for b in ("forward", "backward")}


@pytest.fixture
def launched(monkeypatch, _poisoned_buffers):
    """The extension's entry points that launched a kernel, with their direction."""
    found, controls = set(), host.controls()

    def spy_on(name):
        entry = getattr(host.kernels(), name)

        def spy(*args):
            *_, backward, _context = args
            before = controls.launches
            entry(*args)
            if controls.launches > before:
                found.add(f"{name} {'backward' if backward else 'forward'}")

        monkeypatch.setattr(host.kernels(), name, spy)

    for name in ("solve", "evaluate", "features", "feature_ends"):
        spy_on(name)
    return found


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "convolution" in kind])
def test_convolution(launched, kind):
    model, x, want = problem(kind)
    with host.activate():
        assert_step(model, x, want)
    assert launched == (FEATURES if "tied" in kind else SOLVE | EVALUATE)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen(launched, kind):
    model, x, want = problem(kind)
    with host.activate():
        frozen = kg.freeze(model)
        assert launched == {"solve forward"}
        launched.clear()
        assert_step(frozen, x, want[:2])
    assert launched == (FEATURES - {"feature_ends backward"} if "tied" in kind else EVALUATE)


@pytest.mark.parametrize("kind", ["tied", "activation", "convolution"])
def test_compiled(launched, kind):
    model, x, want = problem(kind)
    with host.activate():
        assert_step(model, x, want, compiled(model))
    assert launched == (FEATURES if "tied" in kind else SOLVE | EVALUATE)
