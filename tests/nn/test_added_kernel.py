"""A kernel that is added as docs/architecture.md says keeps its name through every store."""

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._core.kernels import KERNELS, Kernel
from kstgp_fast.nn import form

from ..support.layers import assert_all_close, formula, roughened

ADDED = [
    Kernel("wide", True, (2.0, 1.0, 0.02), False),
    Kernel("gaussian", False, (1.5, 100.0, 0.01), False),
]


@pytest.mark.parametrize("kernel", ADDED, ids=lambda kernel: kernel.name)
def test_it_runs_and_is_stored(kernel, monkeypatch, tmp_path):
    monkeypatch.setitem(KERNELS, kernel.name, kernel)
    monkeypatch.setitem(form._CHOICES, "kernel", tuple(KERNELS))
    network, x = roughened(kg.GPNetwork([2, 3, 1], kernel=kernel.name)), torch.rand(5, 2)
    assert network.layers[0].alpha.unique().tolist() == [kernel.start[1]]
    kg.save(network, tmp_path / "network.npz")
    (default := kg.GPNetwork([2, 3, 1])).load_state_dict(network.state_dict())
    frozen = kg.freeze(kg.GPNetwork([2, 3, 1], kernel=kernel.name))
    frozen.load_state_dict(kg.freeze(network).state_dict())
    for model in (network, kg.load(tmp_path / "network.npz"), default, frozen):
        assert model.kernel == kernel.name
        assert_all_close([model(x)], [formula(network, x.double())], 2e-5)
