import copy
import io
import json
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core import memory
from kstgp_fast.io import storage
from kstgp_fast.nn.form import is_form_key

from ..support.layers import formula, roughened

FORMAT_1 = Path(__file__).parents[1] / "support" / "released" / "format_1"


def mixed_model():
    return nn.Sequential(
        kg.GPConv1d(2, 2, 2, num_points=3, tied=True),
        kg.GPActivation(2, 3, dim=1, init=lambda x: x.sin(), learn_kernel=True),
        kg.GPLinear(3, 2, 3),
    )


def reloaded(build, save, load, **options):
    def round_trip(model):
        fresh = build()
        fresh.load_state_dict(load(save(model.state_dict())), **options)
        return fresh

    return round_trip


def torch_bytes(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def weights_only(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize("frozen", [False, True])
def test_every_copy_gives_the_same_outputs(frozen):
    def build():
        return kg.freeze(roughened(mixed_model())) if frozen else roughened(mixed_model())

    model, x = build(), torch.randn(4, 2, 4)
    want = model(x)
    copies = [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        reloaded(build, torch_bytes, weights_only),
        reloaded(build, safetensors.torch.save, safetensors.torch.load),
    ]
    if not frozen:
        copies.append(reloaded(lambda: on_meta(build), torch_bytes, weights_only, assign=True))
    for duplicate in copies:
        assert torch.equal(duplicate(model)(x), want)


def test_a_newer_state_dict_is_refused_before_anything_is_copied():
    model, state = mixed_model(), mixed_model().state_dict()
    before = copy.deepcopy(model.state_dict())
    versions = [key.replace("control_y", "_extra_state") for key in state if "control_y" in key]
    assert len(versions) == 3
    with pytest.raises(ValueError, match="has format 2, but this kstgp_fast reads format 1"):
        model.load_state_dict(state | dict.fromkeys(versions, torch.tensor(2)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("weights", [(0.3, 0.7), (0.2, 0.2), (2, 1)])
def test_weighted_sums_of_state_dicts_load(weights):
    model, states = mixed_model(), [roughened(mixed_model()).state_dict() for _ in range(2)]
    total = {key: torch.zeros_like(value) for key, value in states[0].items()}
    for weight, state in zip(weights, states, strict=True):
        for key, value in state.items():
            total[key] += weight * value
    model.load_state_dict(total)
    torch.testing.assert_close(model.state_dict(), total, rtol=0, atol=0)


def test_files_of_format_1_still_load():
    """These files are never made again: later releases must read them as they are."""
    expected = json.loads((FORMAT_1 / "outputs.json").read_text())
    network, model = kg.load(FORMAT_1 / "network.npz"), mixed_model()
    frozen = kg.freeze(model)
    model.load_state_dict(safetensors.torch.load_file(FORMAT_1 / "layers.safetensors"))
    frozen.load_state_dict(safetensors.torch.load_file(FORMAT_1 / "frozen.safetensors"))
    assert network.inner.input_columns == (0, 2)
    for name, module in (("network", network), ("layers", model), ("layers", frozen)):
        x, y = (torch.tensor(expected[name][key]) for key in "xy")
        torch.testing.assert_close(module(x), y, rtol=1e-4, atol=1e-5)
    x = torch.tensor(expected["network"]["x"])
    torch.testing.assert_close(network(x), formula(network, x.double()).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"tied": True, "learn_kernel": True, "mean": "zero"}])
def test_save_and_load(options, dtype, tmp_path):
    network = roughened(kg.KSTNetwork(3, 2, repetitions=2, dtype=dtype, **options))
    x = torch.randn(5, 3, dtype=dtype)
    kg.save(network, tmp_path / "network")
    generator = torch.get_rng_state()
    loaded = kg.load(str(tmp_path / "network"))
    assert torch.equal(torch.get_rng_state(), generator)
    assert loaded.config() == network.config()
    assert torch.equal(loaded(x), network(x))
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert kg.load(tmp_path / "network", dtype=torch.float64).inner.spacing.dtype == torch.float64
    with np.load(tmp_path / "network", allow_pickle=False) as arrays:
        assert arrays["inner.control_y"].shape == (3, 3, 6)


@pytest.fixture
def saved(tmp_path):
    kg.save(kg.KSTNetwork(2, num_points=3), path := tmp_path / "network.npz")
    return path


@pytest.mark.parametrize("where", [(np.lib.format, "write_array"), (os, "fsync")])
def test_an_interrupted_save_leaves_the_old_file(where, saved, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(*where, interrupt)
    with pytest.raises(KeyboardInterrupt):
        kg.save(kg.KSTNetwork(4), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_the_permissions(saved):
    saved.chmod(0o600)
    (link := saved.with_name("latest")).symlink_to(saved)
    kg.save(kg.KSTNetwork(4), link)
    assert link.is_symlink()
    assert (kg.load(saved).in_features, saved.stat().st_mode & 0o777) == (4, 0o600)


def test_what_would_not_load_is_not_saved(saved):
    before, network = saved.read_bytes(), kg.KSTNetwork(2)
    with pytest.raises(TypeError, match="takes a KSTNetwork"):
        kg.save(kg.freeze(network), saved)
    with pytest.raises(ValueError, match="not a regular file"):
        kg.save(network, saved.parent)
    network.outer.double()
    with pytest.raises(TypeError, match="one floating dtype"):
        kg.save(network, saved)
    network.register_buffer("extra", torch.ones(1))
    with pytest.raises(ValueError, match="would not load"):
        kg.save(network, saved)
    assert saved.read_bytes() == before


def test_a_truncated_or_damaged_file_never_gives_other_values(saved):
    whole, want, refused = saved.read_bytes(), kg.load(saved).state_dict(), 0
    for size in range(0, len(whole), 97):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            kg.load(saved)
    for index in range(0, len(whole), 13):
        saved.write_bytes(whole[:index] + bytes([whole[index] ^ 0x55]) + whole[index + 1 :])
        try:
            torch.testing.assert_close(kg.load(saved).state_dict(), want, rtol=0, atol=0)
        except ValueError as error:
            refused += str(error).startswith("cannot load")
    assert refused > len(whole) // 26


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def in_header(change):
    def edit(members):
        change(header := json.loads(members["header.json"]))
        members["header.json"] = json.dumps(header)

    return edit


def enormous(members):
    """The header and the array agree on a size that the file does not hold."""
    in_header(lambda h: h["config"]["inner"].update(in_features=10**9))(members)
    description = {"descr": "<f4", "fortran_order": False, "shape": (2, 10**9, 3)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), description)
    members["inner.control_x.npy"] = buffer.getvalue()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (in_header(lambda h: h.update(format=5, config=None)), "format 5.*upgrade"),
        (in_header(lambda h: h.update(kind="other")), "not a file that kstgp_fast.save wrote"),
        (in_header(lambda h: h.update(network="Other")), "its network must be one of"),
        (in_header(lambda h: h.pop("dtype")), "lacks"),
        (in_header(lambda h: h.update(input_columns=[1])), "input_columns"),
        (in_header(lambda h: h["config"]["outer"].update(num_points=0)), "num_points"),
        (lambda members: members.pop("header.json"), "not a file that"),
        (lambda members: members.pop("outer.bias.npy"), "outer.bias"),
        (lambda m: m.update({"outer.bias.npy": npy(np.array([print]))}), "must be float32"),
        (lambda m: m.update({"outer.bias.npy": npy(np.ones(2, "f4"))}), r"of shape \(1,\)"),
        (enormous, "it has 0 bytes"),
    ],
)
def test_a_wrong_file_is_refused_before_memory_is_taken(edit, message, saved):
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit(members)
    with zipfile.ZipFile(saved, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot load .*{message}"):
            kg.load(saved)
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


def test_a_file_that_cannot_fit_is_refused_before_an_array_is_read(saved, monkeypatch):
    state = kg.load(saved).state_dict()
    size = sum(tensor.nbytes for name, tensor in state.items() if not is_form_key(name))
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda device: size)
    assert kg.load(saved).in_features == 2
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: pytest.fail("it was read"))
    with pytest.raises(ValueError, match=f"cannot load .* but {size} bytes is available"):
        kg.load(saved, dtype=torch.float64)
    size -= 1
    with pytest.raises(ValueError, match=f"cannot load .* needs {size + 1} bytes"):
        kg.load(saved)


def test_a_header_over_the_limit_is_neither_written_nor_read(saved, monkeypatch):
    monkeypatch.setattr(storage, "_HEADER_LIMIT", 100)
    for call in (kg.load, lambda path: kg.save(kg.KSTNetwork(2), path)):
        with pytest.raises(ValueError, match=r"header may have 100 bytes; got \d{3}"):
            call(saved)


def test_foreign_files_are_refused(saved):
    with zipfile.ZipFile(saved, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.npy", bytes(1 << 20))
    with pytest.raises(ValueError, match="is compressed"):
        kg.load(saved)
    torch.save(kg.KSTNetwork(2), saved)
    with pytest.raises(ValueError, match="not a file that"):
        kg.load(saved)
    with pytest.raises(FileNotFoundError):
        kg.load(saved.with_name("absent"))
