"""Layers that were built on the meta device never run on leftover memory."""

import copy
import pickle

import pytest
import torch
from torch import nn

import kstgp_fast as kg

LAYERS = {
    "linear": lambda **options: kg.GPLinear(3, 2, **options),
    "learned": lambda **options: kg.GPLinear(3, 2, tied=True, learn_kernel=True, **options),
    "activation": lambda **options: kg.GPActivation(3, base="gelu", kernel="cauchy", **options),
    "network": lambda **options: kg.KSTNetwork(3, repetitions=3, block_size=2, **options),
}


@pytest.mark.parametrize(
    "detour",
    [lambda layer: layer, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)).double()],
    ids=["direct", "copied", "pickled"],
)
@pytest.mark.parametrize("name", LAYERS)
def test_it_raises_until_it_is_initialised_or_loaded(name, detour):
    def empty():
        return detour(LAYERS[name](device="meta")).to_empty(device="cpu").float()

    layer, x = empty(), torch.randn(4, 3)
    for use in (lambda: layer(x), lambda: kg.freeze(layer)):
        with pytest.raises(RuntimeError, match=r"uninitialised.*initialize_missing"):
            use()
    assert kg.initialize_missing(layer)
    assert kg.initialize_missing(layer) == []
    loaded = empty()
    loaded.load_state_dict(layer.state_dict())
    assert {type(parameter) for parameter in loaded.parameters()} == {nn.Parameter}
    assert torch.equal(loaded(x), layer(x))


def test_a_layer_that_was_loaded_in_part_is_not_overwritten():
    source = kg.GPLinear(3, 2, bias=False)
    layer = kg.GPLinear(3, 2, device="meta").to_empty(device="cpu")
    part = {key: value for key, value in source.state_dict().items() if key != "noise"}
    layer.load_state_dict(part, strict=False)
    with pytest.raises(ValueError, match="loaded without its bias, noise"):
        kg.initialize_missing(layer)
    layer.noise.copy_(source.noise)
    assert kg.initialize_missing(layer) == [""]
    x = torch.randn(4, 3)
    torch.testing.assert_close(layer(x), source(x))
