"""The programs that stored models with release d56d63e open them today, with the same outputs."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kstgp_fast as kg

from ..support.layers import assert_all_close
from ..support.released import write_models as programs
from ..support.released.write_models import PROGRAMS, TOKENS, optimizer_of, train_step

FOLDER = Path(__file__).parents[1] / "support" / "released" / "d56d63e"
EXPECTED = torch.load(FOLDER / "expected.pt")
X = EXPECTED["x"]
each_program = pytest.mark.parametrize("name", PROGRAMS)


def assert_gives(model, name):
    assert_all_close([model(X)], [EXPECTED[name]], 2e-5)


def assert_trains_on(model, optimizer, name):
    assert_gives(model, name)
    train_step(model, optimizer, X)
    assert_gives(model, f"{name} after the next step")


@each_program
def test_a_state_dict_resumes_with_its_optimizer(name):
    stored, model = torch.load(FOLDER / f"{name}.pt"), PROGRAMS[name]()
    optimizer = optimizer_of(model)
    model.load_state_dict(stored["state"])
    optimizer.load_state_dict(stored["optimizer"])
    (saved_again := PROGRAMS[name]()).load_state_dict(model.state_dict())
    assert_gives(saved_again, name)
    assert_trains_on(model, optimizer, name)


@each_program
def test_safetensors_frozen_states_and_pickles(name):
    model, frozen = PROGRAMS[name](), kg.freeze(PROGRAMS[name]())
    model.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    frozen.load_state_dict(torch.load(FOLDER / f"{name}.pt")["frozen"])
    pickled = torch.load(FOLDER / f"{name}.pickle", weights_only=False)
    for each in (model, frozen, *pickled.values(), kg.freeze(pickled["model"])):
        assert_gives(each, name)
    pickled["model"].load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    (fresh := PROGRAMS[name]()).load_state_dict(pickled["model"].state_dict())
    assert_gives(fresh, name)


@pytest.mark.parametrize("name", ["plain", "swap"])
def test_a_distributed_checkpoint_resumes(name, tmp_path):
    optimizer = optimizer_of(model := PROGRAMS[name]())
    assert kg.distributed.load_checkpoint(FOLDER / f"{name}_checkpoint", model, optimizer) == 1
    kg.distributed.save_checkpoint(tmp_path, 1, model, optimizer)
    assert_trains_on(model, optimizer, name)
    optimizer = optimizer_of(model := PROGRAMS[name]())
    kg.distributed.load_checkpoint(tmp_path, model, optimizer)
    assert_trains_on(model, optimizer, name)


def test_files_and_an_exported_program():
    for name in programs.NETWORKS:
        assert_gives(kg.load(FOLDER / f"{name}.npz"), name)
    assert_gives(torch.export.load(FOLDER / "options.pt2").module(), "options")


def test_a_precise_fit_keeps_its_precision():
    stored, network = torch.load(FOLDER / "fit.pt"), programs.precise_network()
    network.load_state_dict(stored["state"])
    assert_all_close([network(X.double())], [EXPECTED["fit"]], 1e-7)
    (frozen := kg.freeze(programs.precise_network().float())).load_state_dict(stored["frozen"])
    assert_gives(frozen, "fit")
    assert_gives(torch.load(FOLDER / "fit.pickle", weights_only=False).float(), "fit")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("gpt", {}), ("gpt_with_base", {"base": "auto", "tied": True})]
)
def test_a_hugging_face_folder(name, options):
    import accelerate
    import transformers

    with accelerate.init_empty_weights():
        # This loader fills tensors in place, so it needs the earlier defaults named.
        empty = programs.small_gpt(**{"kernel": "fitted", "tied": False, **options})
    empty.tie_weights()
    resumed = programs.small_gpt(**options)
    resumed.load_state_dict(load_file(FOLDER / name / "model.safetensors"), strict=False)
    for model in (
        kg.from_pretrained(transformers.AutoModelForCausalLM, FOLDER / name),
        accelerate.load_checkpoint_and_dispatch(empty, str(FOLDER / name), {"": "cpu"}),
        resumed,
    ):
        assert_all_close([model.double()(TOKENS).logits], [EXPECTED[name]], 1e-8)
