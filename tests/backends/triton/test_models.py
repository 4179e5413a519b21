"""Convolutions, frozen layers and torch.compile, on the Triton kernels."""

import pytest

import kstgp_fast as kg

from ...support.whole_models import MODELS, assert_step, compiled, problem

# The kernels of the output and of x's gradient.
EXACT, TIED = {"summed_forward", "summed_backward"}, {"features_forward", "features_backward"}
KERNELS = {
    "linear": EXACT,
    "tied": TIED,
    "activation": {"channels_forward", "channels_backward"},
    "convolution": EXACT,
    "grouped convolution": {"channels_forward", "channels_backward"},
    "tied convolution": TIED,
    "table convolution": {"series_forward", "series_input"},
}


def problem_on(route, launches, kind):
    model, x, want = problem(kind)
    launches.clear()  # A new layer may have run kernels to set itself up.
    return model.to(route.device), x.to(route.device), want


@pytest.mark.parametrize("kind", [kind for kind in MODELS if "convolution" in kind])
def test_convolution(triton_route, launches, kind):
    assert_step(*problem_on(triton_route, launches, kind))
    assert set(launches) >= KERNELS[kind] | {"features_finish" if "tied" in kind else "solve"}


@pytest.mark.parametrize("kind", MODELS)
def test_frozen(triton_route, launches, kind):
    model, x, want = problem_on(triton_route, launches, kind)
    frozen = kg.freeze(model)
    assert launches.pop("solve")
    assert_step(frozen, x, want[:2])
    assert set(launches) >= KERNELS[kind]
    assert "solve" not in launches


@pytest.mark.parametrize("kind", ["tied", "activation", "table convolution"])
def test_compiled(triton_route, launches, kind):
    model, x, want = problem_on(triton_route, launches, kind)
    assert_step(model, x, want, compiled(model))
    assert set(launches) >= KERNELS[kind] | {"features_finish" if "tied" in kind else "solve"}
