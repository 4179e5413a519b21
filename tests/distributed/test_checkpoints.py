"""One process is enough for the folder's rules. test_distributed.py has many."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import kstgp_fast as kg
from kstgp_fast import distributed as kd

from ..support.networks import network
from ..support.ranks import Run, batch


def save(folder, step, run, **options):
    kd.save_checkpoint(folder, step, run.model, run.optimizer, extra=run.extra, **options)


def load(folder, run):
    return kd.load_checkpoint(folder, run.model, run.optimizer, extra=run.extra)


@pytest.mark.parametrize("steps", [0, 2])
def test_saving_disturbs_nothing_and_loading_replaces_everything(steps, tmp_path):
    want, run = Run(network()).train(range(4)), Run(network()).train(range(steps))
    save(tmp_path, steps, run)
    run.train(range(steps, 4)).assert_matches(want)
    with_gradients = Run(network(seed=1))
    with_gradients.model(batch(0)[0]).sum().backward()
    for other in (with_gradients, Run(network(seed=2)).train(range(3))):
        assert load(tmp_path, other) == steps
        other.train(range(steps, 4)).assert_matches(want)


def test_old_checkpoints_go_only_after_a_new_one_is_whole(tmp_path, monkeypatch):
    run = Run(network()).train(range(1))
    assert load(tmp_path / "absent", run) is None
    for step in (1, 2, 3):
        save(tmp_path, step, run)
    assert sorted(os.listdir(tmp_path)) == ["step-000000002", "step-000000003"]

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(dcp.FileSystemWriter, "finish", full_disk)
        with pytest.raises(OSError, match=r"cannot write a checkpoint.*No space left"):
            save(tmp_path, 4, run, keep=1)
    assert load(tmp_path, run) == 3
    with pytest.raises(ValueError, match="step must be above 3"):
        save(tmp_path, 3, run)
    save(tmp_path, 4, run, keep=1)
    assert os.listdir(tmp_path) == ["step-000000004"]


def test_a_grown_network_resumes_from_its_saved_config(tmp_path):
    run = Run(network(units=3)).train(range(2))
    run.model.grow(6, run.optimizer)
    save(tmp_path, 2, run)
    load(tmp_path, of_that_size := Run(network(units=7)))
    of_that_size.assert_matches(run)
    resumed = Run(kg.KSTNetwork.from_config(kd.saved_config(tmp_path), dtype=torch.float64))
    load(tmp_path, resumed)
    resumed.train(range(2, 4)).assert_matches(run.train(range(2, 4)))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("__0_0.distcp", "cut", "missing or cut short"),
        (".metadata", "", "missing or cut short"),
        ("manifest.json", "{", "no readable manifest"),
        ("manifest.json", '{"format": 2}', "has format 2"),
        ("manifest.json", '{"format": 1}', r"manifest.json lacks \['files'"),
    ],
)
def test_a_damaged_checkpoint_leaves_the_model_alone(file, text, message, tmp_path):
    save(tmp_path, 1, Run(network(seed=1)))
    (tmp_path / "step-000000001" / file).write_text(text)
    run = Run(network())
    with pytest.raises(ValueError, match=message):
        load(tmp_path, run)
    run.assert_matches(Run(network()))


def test_what_does_not_fit_is_refused(tmp_path):
    kd.save_checkpoint(tmp_path, 1, network(seed=1))
    run = Run(network())
    for call, message in [
        (lambda: load(tmp_path, run), "does not fit this model and optimizer"),
        (lambda: kd.load_checkpoint(tmp_path, network(units=2)), "out_features = 7"),
        (lambda: kd.load_checkpoint(tmp_path, network(device="meta")), "meta device"),
        (lambda: kd.save_checkpoint(tmp_path, 2, run.model, extra={"epoch": 3}), "state_dict"),
        (lambda: kd.saved_config(tmp_path / "absent"), "has no checkpoint"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    run.assert_matches(Run(network()))
