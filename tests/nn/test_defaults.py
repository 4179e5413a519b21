"""What a layer is when no option is named, and how it then meets what earlier releases stored."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import kstgp_fast as kg
from kstgp_fast.nn.form import is_form_key

from ..support.layers import ByFormula, assert_all_close, only_on_kernels, roughened


def swapped(module, **options):
    kg.swap(model := nn.Sequential(module), type(module), **options)
    return model[0]


@pytest.mark.parametrize(
    ("build", "kernel", "tied"),
    [
        (lambda: kg.GPLinear(3, 2), "cauchy", True),
        (lambda: kg.GPConv1d(3, 2, 2), "cauchy", True),
        (lambda: kg.GPConv3d(3, 2, 2), "cauchy", True),
        (lambda: swapped(nn.Linear(3, 2)), "cauchy", True),
        (lambda: swapped(nn.Conv2d(3, 2, 1), method="exact"), "cauchy", False),
        (lambda: kg.GPLinear(3, 2, method="auto"), "cauchy", False),
        (lambda: kg.GPLinear(3, 2, method="exact", tied=True), "cauchy", True),
        (lambda: kg.GPLinear(3, 2, learn_kernel=True), "fitted", True),
        (lambda: kg.GPLinear(3, 2, learn_kernel=True, kernel="cauchy"), "cauchy", True),
        (lambda: kg.GPNetwork([3, 2, 2]).layers[1], "cauchy", False),
        (lambda: kg.KSTNetwork(3).inner, "cauchy", False),
        (lambda: kg.KSTNetwork(3, tied=True).inner, "cauchy", True),
        (lambda: kg.KSTNetwork.paper(3).inner, "fitted", False),
        (lambda: kg.GPActivation(3), "cauchy", False),
        (lambda: kg.GPActivation(3, base="gelu"), "cauchy", False),
        (lambda: swapped(nn.GELU()), "cauchy", False),
        (lambda: kg.GPActivation(3, init="gelu"), "fitted", False),
        (lambda: kg.GPActivation(3, init=torch.sin), "fitted", False),
    ],
)
def test_defaults(build, kernel, tied):
    layer = build()
    assert (layer.kernel, layer.tied) == (kernel, tied)


@pytest.mark.parametrize(("network", "kernel"), [("default", "cauchy"), ("paper", "fitted")])
def test_an_estimators_defaults(network, kernel):
    x = torch.randn(20, 2).numpy()
    model = kg.sklearn.KSTGPRegressor(network=network, repetitions=1, epochs=1).fit(x, x[:, 0])
    assert (model.network_.kernel, model.network_.inner.tied) == (kernel, False)


WRITES = {
    "fill": lambda layer: layer.alpha.fill_(3),
    "copy": lambda layer: layer.alpha.copy_(torch.tensor(3.0)),
    "items": lambda layer: layer.alpha.__setitem__(..., 3),
    "view": lambda layer: layer.alpha[0].mul_(3),
    "data": lambda layer: layer.alpha.data.add_(2),
    "new data": lambda layer: setattr(layer.alpha, "data", torch.full((1, 3), 3.0)),
    "init": lambda layer: nn.init.constant_(layer.alpha, 3),
    "out": lambda layer: torch.full((1, 3), 3.0, out=layer.alpha),
    "operator": lambda layer: layer.alpha.__imul__(3),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_into_alpha_is_not_lost(name):
    layer, x = roughened(kg.GPLinear(3, 2)), torch.randn(9, 3)
    WRITES[name](layer)
    assert layer.kernel == "fitted"
    assert layer.state_dict()["alpha"].tolist() == [[3, 3, 3]]
    assert_all_close([layer(x)], [ByFormula(layer)(x.double())], 2e-5)
    with pytest.raises(ValueError, match="must be 1 in a layer with kernel='cauchy'"):
        WRITES[name](kg.GPLinear(3, 2, kernel="cauchy"))


def test_reading_alpha_changes_nothing():
    layer = kg.GPLinear(3, 2)
    copies = [
        layer.alpha.clone(),
        copy.deepcopy(layer.alpha),
        pickle.loads(pickle.dumps(layer.alpha)),
    ]
    assert {type(each.mul_(2)) for each in copies} == {torch.Tensor}
    assert repr(layer.alpha) == "tensor([[1., 1., 1.]])"
    parameters = layer.control_x, layer.control_y, layer.lengthscale, layer.alpha, layer.noise
    with only_on_kernels():
        torch.func.jacrev(kg.functional.gp_linear)(torch.randn(4, 3), *parameters)
    assert layer.kernel == "cauchy"


def unrecorded(model):
    return {key: value for key, value in model.state_dict().items() if not is_form_key(key)}


@pytest.mark.slow
@pytest.mark.parametrize("empty", [False, True])
def test_a_loader_that_drops_an_old_alpha_is_caught(tmp_path, empty):
    import accelerate

    old, x = roughened(kg.KSTNetwork(3, kernel="fitted")), torch.randn(9, 3)
    save_file(unrecorded(old), path := str(tmp_path / "old.safetensors"))

    def loaded(**options):
        with torch.device("meta" if empty else "cpu"):
            model = kg.KSTNetwork(3, **options)
        accelerate.load_checkpoint_in_model(model, path, {"": "cpu"})
        return model(x)

    with pytest.raises(
        RuntimeError, match=r"older than version 0\.2.*kernel='fitted' and tied=False"
    ):
        loaded()
    assert torch.equal(loaded(kernel="fitted"), old(x))
    save_file(unrecorded(kg.freeze(old)), path)
    accelerate.load_checkpoint_in_model(frozen := kg.freeze(kg.KSTNetwork(3)), path, {"": "cpu"})
    assert_all_close([frozen(x)], [old(x)], 2e-5)


@pytest.mark.slow
def test_an_old_folder_whose_class_builds_its_layers(tmp_path):
    import transformers

    class Classifier(transformers.GPT2ForSequenceClassification):
        options: dict = {}  # noqa: RUF012

        def __init__(self, config):
            super().__init__(config)
            self.score = kg.GPLinear(config.n_embd, config.num_labels, **self.options)

    class Released(Classifier):
        options = {"kernel": "fitted", "tied": False}  # noqa: RUF012

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    old, tokens = roughened(Released(config)).eval(), torch.arange(4)[None]
    config.save_pretrained(tmp_path)
    save_file(unrecorded(old), tmp_path / "model.safetensors", {"format": "pt"})
    assert torch.equal(kg.from_pretrained(Classifier, tmp_path)(tokens).logits, old(tokens).logits)


def test_a_layer_in_ddp_names_the_upgrade_step(tmp_path):
    old = unrecorded(kg.GPLinear(3, 2, tied=False))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        kg.GPLinear(3, 2).load_state_dict(old)
        wrapped = nn.parallel.DistributedDataParallel(kg.GPLinear(3, 2))
        with pytest.raises(RuntimeError, match=r"before you wrap.*tied=False"):
            wrapped.module.load_state_dict(old)
    finally:
        torch.distributed.destroy_process_group()


def test_the_compact_arrays_broadcast_to_the_full_ones():
    frozen = kg.freeze(roughened(kg.GPLinear(3, 4)))
    compact, full = frozen.arrays(compact=True), frozen.arrays()
    assert (compact["centres"].shape, compact["alpha"].shape) == ((1, 3, 6), (1, 3))
    assert all(torch.equal(compact[name].expand_as(full[name]), full[name]) for name in full)
    with pytest.raises(ValueError, match="only a tied layer"):
        kg.freeze(kg.GPLinear(3, 4, tied=False)).arrays(compact=True)


@pytest.mark.parametrize("edit", ["refine", "move_points", "prune", "fit"])
def test_edits_and_explanations_keep_the_ties(edit):
    model, x = kg.GPNetwork([3, 2, 2], tied=True), 2 * torch.rand(200, 3) - 1
    x[:, 1] = 0.5
    target = x[:, ::2].sin() if edit == "fit" else model(x).detach()
    arguments = {"refine": (12,), "move_points": (12,), "prune": (1e-4,), "fit": (target,)}[edit]
    report = getattr(kg, edit)(model, x, *arguments, **({"max_steps": 5} if edit == "fit" else {}))
    x = x[:, report.kept_inputs] if edit == "prune" else x
    assert all(layer.tied and len(layer.control_x) == 1 for layer in model.layers)
    assert_all_close([model(x)], [target], 0.02)
    assert kg.explain.Explainer(model, x).effect(0, output=0).mean.std() > 0
