"""MPS has no float64, so a tensor is cast to it after leaving and from it before arriving."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPRegressor, members


class LikeMps(TorchFunctionMode):
    """Refuses a move and a cast of float64 in one call, and float64 made of a `placed` tensor."""

    def __init__(self):
        super().__init__()
        self.storages = {}  # Kept alive, so that no other tensor gets their addresses.

    def placed(self, value):
        for tensor in [value] if torch.is_tensor(value) else value.state_dict().values():
            if (storage := tensor.untyped_storage()).nbytes():  # All empty ones have one address.
                self.storages[storage.data_ptr()] = storage
        return value

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (args and torch.is_tensor(source := args[0]) and torch.is_tensor(result)):
            return result
        options = (*args[1:], *(kwargs or {}).values())
        moved = function is torch.Tensor.cpu or (
            function is torch.Tensor.to
            and any(isinstance(option, str | torch.device | torch.Tensor) for option in options)
        )
        placed = source.untyped_storage().data_ptr() in self.storages
        dtypes = {source.dtype, result.dtype}
        if (moved or placed) and len(dtypes) == 2 and torch.float64 in dtypes:
            raise TypeError("MPS has no float64")
        if not placed:
            return result
        return result.clone() if moved else self.placed(result)


@pytest.mark.parametrize("cast", [lambda x: x.to("cpu", torch.float64), lambda x: x.double().cpu()])
def test_the_stand_in_refuses_what_mps_does(cast):
    with LikeMps() as mps, pytest.raises(TypeError, match="no float64"):
        cast(mps.placed(torch.ones(2)).detach())


def test_a_network_and_its_rows_are_explained():
    network, x = kg.KSTNetwork(2), torch.rand(5, 2)
    want = Explainer(network, x).trace(x[0]).score
    with LikeMps() as mps:
        explainer = Explainer(mps.placed(network), mps.placed(x))
    assert np.array_equal(explainer.trace(x[0]).score, want)


def test_an_estimator_is_fitted(monkeypatch):
    x, export, mps = np.linspace(0, 1, 20)[:, None], members.Members.network, LikeMps()
    model = KSTGPRegressor(epochs=3, smoothness=0, weight_decay=0, random_state=0)
    y = np.sin(9 * x[:, 0])
    want = model.fit(x, y).predict(x)

    def export_from_mps(self, shares):
        mps.placed(self.parts.bias)
        return export(self, mps.placed(shares))

    monkeypatch.setattr(members.Members, "network", export_from_mps)
    with mps:
        model.fit(x, y)
    assert mps.storages
    assert np.array_equal(model.predict(x), want)


def test_a_float64_file_is_loaded_as_float32(tmp_path):
    network = kg.KSTNetwork(2, dtype=torch.float64)
    kg.save(network, tmp_path / "network.npz")
    with LikeMps():
        loaded = kg.load(tmp_path / "network.npz", device="cpu", dtype=torch.float32)
    assert torch.equal(loaded.inner.control_y, network.inner.control_y.float())


@pytest.mark.parametrize("init", [None, "gelu"])
def test_a_learned_kernel_is_set_from_the_cpus_float64(init):
    layer = kg.GPActivation(3, init=init, learn_kernel=True)
    settings = [torch.tensor(value, dtype=torch.float64) for value in (1.5, 2.0, 0.02)]
    with LikeMps() as mps:
        mps.placed(layer).set_kernel(*settings)
    assert layer.lengthscale.tolist() == pytest.approx([1.5] * 3)
