"""Swapping, editing, training and reloading models of Hugging Face's transformers."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import kstgp_fast as kg

from ..support import oracle
from ..support.layers import roughened
from ..support.processes import run_python

pytestmark = pytest.mark.slow
TOKENS = torch.arange(24).view(2, 12) * 7 % 30
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


@pytest.fixture
def hf():
    import transformers

    return transformers


def small_gpt(hf, **options):
    sizes = {"vocab_size": 30, "n_positions": 12, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = hf.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5, **options
    )
    return hf.GPT2LMHeadModel(config).eval()


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.mark.filterwarnings("ignore:no fused base")
@pytest.mark.parametrize("activation", ["gelu_new", "gelu", "quick_gelu"])
def test_a_swapped_and_refined_model_comes_back(hf, activation, tmp_path):
    model = small_gpt(hf, activation_function=activation)
    want = model(**BATCH).logits
    kg.swap(model, ["*.mlp.act", "*.c_fc", "*.c_attn"], example=BATCH)
    assert oracle.error(model(**BATCH).logits, want) < 1e-5
    assert len(kg.coverage(roughened(model), BATCH)) == 6
    assert 0 < kg.refine(model, BATCH, 9).change < 0.2
    assert kg.move_points(model, BATCH, 12).change > 0

    model.save_pretrained(tmp_path)
    for kind in (hf.AutoModel, hf.GPT2LMHeadModel):
        with pytest.raises(ValueError, match=r"load it with kstgp_fast\.from_pretrained"):
            kind.from_pretrained(tmp_path)
    assert len(kg.record_layers(model)) == 6
    loaded = kg.from_pretrained(hf.AutoModelForCausalLM, tmp_path)
    assert type(loaded) is hf.GPT2LMHeadModel
    assert torch.equal(loaded(**BATCH).logits, model(**BATCH).logits)
    body = kg.from_pretrained(hf.AutoModel, tmp_path, device_map="cpu")
    assert torch.equal(body(TOKENS).last_hidden_state, model.transformer(TOKENS).last_hidden_state)

    config = json.loads((tmp_path / "config.json").read_text())
    config["kstgp_fast"]["format"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has format 2"):
        kg.from_pretrained(hf.GPT2LMHeadModel, tmp_path)


def swap_in_a_block(model):
    kg.swap(model.transformer.h[1].mlp, ["act", "c_fc"])


def swap_in_the_body(model):
    kg.swap(model.transformer, "*.act")
    kg.refine(model.transformer, TOKENS, 9)


def place_by_hand_and_edit(model):
    model.transformer.h[0].mlp.c_proj = network = kg.KSTNetwork(32, 8)
    network.grow(4)
    kg.prune(network, torch.randn(50, 32), 0.3, inputs=False)


@pytest.mark.parametrize("change", [swap_in_a_block, swap_in_the_body, place_by_hand_and_edit])
def test_a_change_to_any_part_is_recorded(hf, change, tmp_path):
    change(model := small_gpt(hf))
    want = roughened(model)(**BATCH).logits
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    with pytest.raises(ValueError, match="has layers of curves"):
        hf.AutoModel.from_pretrained(tmp_path)
    configs = (tmp_path, str(tmp_path / "config.json"), hf.AutoConfig.from_pretrained(tmp_path))
    for kind in (hf.AutoModelForCausalLM, hf.GPT2LMHeadModel):
        for options in ({"dtype": "auto"}, *({"config": config} for config in configs)):
            assert torch.equal(kg.from_pretrained(kind, tmp_path, **options)(**BATCH).logits, want)

    sibling = hf.GPT2LMHeadModel(model.config).eval()  # It shares the config, and has no curves.
    sibling.save_pretrained(tmp_path / "sibling")
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "sibling")
    assert torch.equal(again(**BATCH).logits, sibling(**BATCH).logits)


def test_a_shared_activation_comes_back_shared_and_a_frozen_one_is_refused(hf, tmp_path):
    model = small_gpt(hf)
    model.transformer.h[1].mlp.act = model.transformer.h[0].mlp.act
    kg.swap(model, "*.mlp.act", base="auto", example=BATCH)
    loaded = roughened(model)
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder)
        loaded = kg.from_pretrained(hf.GPT2LMHeadModel, folder)
        assert loaded.transformer.h[1].mlp.act is loaded.transformer.h[0].mlp.act
        assert torch.equal(loaded(**BATCH).logits, model(**BATCH).logits)

    kg.swap(model := small_gpt(hf), "*.mlp.act", base="auto")
    with pytest.raises(TypeError, match="which is frozen"):
        kg.record_layers(frozen := kg.freeze(model))
    frozen.save_pretrained(tmp_path / "frozen")
    with pytest.raises(ValueError, match="curves for which the model has no layer"):
        kg.from_pretrained(hf.GPT2LMHeadModel, tmp_path / "frozen")


@pytest.mark.parametrize("tied", [False, True])
def test_a_new_head_is_initialised_or_refuses_to_run(hf, tied, tmp_path):
    class Classifier(hf.GPT2ForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.score = kg.GPLinear(config.n_embd, config.num_labels, tied=tied)

    small_gpt(hf).save_pretrained(tmp_path / "plain")
    model = Classifier.from_pretrained(tmp_path / "plain")
    with pytest.raises(RuntimeError, match="GPLinear is uninitialised"):
        model(TOKENS[:1])
    assert kg.initialize_missing(model) == ["score"]
    model.save_pretrained(tmp_path / "tuned")
    again = Classifier.from_pretrained(tmp_path / "tuned")
    assert torch.equal(again(TOKENS[:1]).logits, model(TOKENS[:1]).logits)

    wider = {"num_labels": 5, "ignore_mismatched_sizes": True}
    with pytest.raises(RuntimeError, match="GPLinear is uninitialised"):
        Classifier.from_pretrained(tmp_path / "tuned", **wider)(TOKENS[:1])
    logits = kg.from_pretrained(Classifier, tmp_path / "tuned", **wider)(TOKENS[:1]).logits
    assert logits.shape == (1, 5)
    assert logits.isfinite().all()


def test_the_trainer_trains_saves_and_resumes(hf, tmp_path):
    def trainer():
        torch.manual_seed(0)
        model = small_gpt(hf).requires_grad_(False)
        kg.swap(model, "*.mlp.act", base="auto", kernel="cauchy", example=BATCH)
        settings = {"max_steps": 8, "save_steps": 4, "use_cpu": True, "disable_tqdm": True}
        return hf.Trainer(
            model,
            hf.TrainingArguments(tmp_path, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
            optimizers=(torch.optim.AdamW(kg.parameter_groups(model, lr=0.05)), None),
        )

    whole, resumed = trainer(), trainer()
    before = whole.model(**BATCH).loss
    whole.train()
    want = whole.model.eval()(**BATCH)
    assert want.loss < before
    saved = kg.from_pretrained(hf.AutoModelForCausalLM, tmp_path / "checkpoint-8")
    assert torch.equal(saved(**BATCH).logits, want.logits)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(resumed.model.eval()(**BATCH).logits, want.logits)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    ],
)
def test_a_pretrained_model_keeps_its_outputs_through_a_swap_and_a_file(hf, kind, name, tmp_path):
    model = pretrained(getattr(hf, kind), name).requires_grad_(False)
    batch = BATCH if "gpt" in name else {"pixel_values": torch.randn(1, 3, 224, 224)}
    want = model(**batch).logits
    linears = [n for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")]
    kg.swap(model, linears[:2], tied=True, kernel="cauchy")
    kg.swap(model, lambda _, m: "GELU" in type(m).__name__, base="auto", example=batch)
    with torch.no_grad():
        assert oracle.error(model(**batch).logits, want) < 1e-5
        for layer in filter(lambda m: isinstance(m, kg.GPActivation), model.modules()):
            nn.init.normal_(layer.control_y, std=0.02)
        changed = model(**batch).logits
    assert oracle.error(changed, want) > 1e-3
    model.save_pretrained(tmp_path)
    if "gpt" not in name:
        loaded = kg.from_pretrained(getattr(hf, kind), tmp_path)
        torch.testing.assert_close(loaded(**batch).logits, changed)
        return
    torch.save((batch, changed), tmp_path / "check.pt")
    run_python(f"""
        import torch, transformers, kstgp_fast as kg
        torch.set_num_threads(1)
        batch, want = torch.load({str(tmp_path / "check.pt")!r})
        model = kg.from_pretrained(transformers.{kind}, {str(tmp_path)!r})
        torch.testing.assert_close(model(**batch).logits, want)
    """)


def test_the_example_lowers_the_held_out_loss(hf, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pretrained_curves.py"))
    pretrained(hf.AutoConfig, example["MODEL"])
    before, after = example["main"](tmp_path, steps=2)
    assert after < before
    assert (tmp_path / "activations.png").stat().st_size
