import json
import zipfile

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._core import memory

from ...support.layers import roughened
from ...support.networks import oracle_output


@pytest.fixture(params=[[3, 2], [3, 4, 2], [3, 4, 5, 2]], ids=str)
def network(request):
    return roughened(kg.GPNetwork(request.param))


def test_it_applies_its_layers_in_turn(network):
    x = torch.randn(7, 3)
    assert [layer.kernel for layer in network.layers] == ["cauchy"] * (len(network.widths) - 1)
    torch.testing.assert_close(network(x).double(), oracle_output(network, x), rtol=1e-4, atol=1e-4)
    assert network(torch.randn(2, 0, 3)).shape == (2, 0, 2)


def test_it_is_edited_saved_and_frozen(network, tmp_path):
    x = 2 * torch.rand(200, 3) - 1
    x[:, 1] = 0.5
    before = network(x)
    assert kg.refine(network, x, 12).change < 0.01
    assert kg.prune(network, x, 1e-4).kept_inputs == [0, 2]
    kg.save(network, tmp_path / "network.npz")
    loaded = kg.load(tmp_path / "network.npz")
    assert type(loaded) is kg.GPNetwork
    assert loaded.config() == network.config()
    assert loaded.layers[0].input_columns == (0, 2)
    assert torch.equal(loaded(x[:, [0, 2]]), network(x[:, [0, 2]]))
    torch.testing.assert_close(kg.freeze(loaded)(x[:, [0, 2]]), before, rtol=0, atol=0.03)
    assert kg.freeze(loaded).widths == loaded.widths


def test_a_file_names_its_format_and_its_network(tmp_path):
    for network in (kg.KSTNetwork(2, kernel="fitted"), kg.GPNetwork([2, 1])):
        kg.save(network, tmp_path / "network.npz")
        with zipfile.ZipFile(tmp_path / "network.npz") as archive:
            header = json.loads(archive.read("header.json"))
        assert (header["format"], header["network"]) == (4, type(network).__name__)


def mismatched():
    config = kg.GPNetwork([3, 4, 1]).config()
    config["layers"][1]["in_features"] = 5
    return config


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kg.GPNetwork(3), "widths must be a list"),
        (lambda: kg.GPNetwork([3]), "at least the inputs and the outputs"),
        (lambda: kg.GPNetwork([3, 0, 1]), r"widths\[1\] must be at least 1"),
        (lambda: kg.GPNetwork([3, 1], kernel="rbf"), "kernel must be one of"),
        (lambda: kg.GPNetwork.from_config(mismatched()), "4 outputs, but the next one 5 inputs"),
        (lambda: kg.GPNetwork.from_config({"layers": []}), "at least one layer"),
    ],
)
def test_bad_arguments_name_the_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_layers_that_fit_one_by_one_but_not_together_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 30 * 10**6)
    with pytest.raises(ValueError, match=r"building 900,000 neurons .* narrower or fewer layers"):
        kg.GPNetwork([300] * 11)
