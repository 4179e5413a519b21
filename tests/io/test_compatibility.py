"""What users stored with a release opens whole, and gives that release's numbers."""

import gzip
import pickle
from pathlib import Path

import pytest
import torch
from sklearn.base import clone

import kstgp_fast as kg
from kstgp_fast.io.compatibility import MOVED

from ..support.layers import assert_all_close
from ..support.released.write_fixtures import every_layer, small_network, train_step

FOLDER = Path(__file__).parents[1] / "support" / "released" / "e04bfbc"
EXPECTED = torch.load(FOLDER / "expected.pt")


def with_state(model, name):
    model.load_state_dict(torch.load(FOLDER / "states.pt")[name])
    return model


MODELS = {
    "pickled layers": lambda: torch.load(FOLDER / "layers.pt", weights_only=False),
    "pickled frozen model": lambda: torch.load(FOLDER / "frozen.pt", weights_only=False),
    "state dict": lambda: with_state(every_layer(), "layers"),
    "frozen state dict": lambda: with_state(kg.freeze(every_layer()), "frozen"),
    "exported program": lambda: torch.export.load(FOLDER / "layers.pt2").module(),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_outputs_and_gradients(name):
    model, want = MODELS[name](), EXPECTED["models"]
    y = model(want["x"])
    assert_all_close([y, model(want["x"][1:])], [want["y"], want["y"][1:]], 2e-5)
    if "frozen" not in name:
        # An exported program lists its parameters in an order of its own.
        parameters = [model.get_parameter(key) for key, _ in every_layer().named_parameters()]
        assert_all_close(torch.autograd.grad(y.sin().sum(), parameters), want["grads"], 2e-4)


def test_a_program_that_takes_gradients_inside():
    program, (x, want) = torch.export.load(FOLDER / "slopes.pt2"), torch.load(FOLDER / "slopes.pt")
    for name in ("layer", "evaluate", "solve"):
        assert f"kstgp_fast.{name}_backward" in str(program.graph)
    assert_all_close(program.module()(x), want, 2e-4)


def test_unpickled_layers_are_whole():
    model, want = MODELS["pickled layers"](), EXPECTED["models"]
    (loaded := every_layer()).load_state_dict(model.state_dict())
    assert repr(model) == repr(loaded)
    model.load_state_dict(model.state_dict())
    assert_all_close([kg.freeze(pickle.loads(pickle.dumps(model)))(want["x"])], [want["y"]], 2e-5)
    assert kg.refine(model, want["x"], 6).change < 0.05


def test_a_distributed_checkpoint_resumes():
    network, want = small_network(), EXPECTED["checkpoint"]
    optimizer = torch.optim.Adam(kg.parameter_groups(network, lr=0.05))
    assert kg.distributed.load_checkpoint(FOLDER / "checkpoint", network, optimizer) == 1
    train_step(network, optimizer, want["x"])
    assert_all_close([network(want["x"])], [want["y after the next step"]], 2e-5)


def test_pickles_from_before_the_kernel_argument_have_the_fitted_kernel():
    frozen = MODELS["pickled frozen model"]()
    (loaded := kg.freeze(every_layer())).load_state_dict(frozen.state_dict())
    assert repr(frozen) == repr(loaded)
    frozen.load_state_dict(frozen.state_dict())
    modules = [*frozen.modules(), *MODELS["pickled layers"]().modules()]
    assert {module.kernel for module in modules if hasattr(module, "kernel")} == {"fitted"}

    regressor = pickle.loads((FOLDER / "analyses.pickle").read_bytes())["regressor"]
    assert "kernel" not in vars(regressor)
    assert "kernel" not in repr(regressor)
    assert clone(regressor).get_params()["kernel"] == "auto"
    assert regressor.network_.kernel == "fitted"
    rows = EXPECTED["analyses"]["rows"].numpy()
    assert regressor.set_params(epochs=1).fit(rows, rows[:, 0]).network_.kernel == "cauchy"


def test_estimators_explainers_and_their_results():
    stored, want = pickle.loads((FOLDER / "analyses.pickle").read_bytes()), EXPECTED["analyses"]
    rows = want["rows"].numpy()
    got = [stored["classifier"].predict_proba(rows), stored["regressor"].predict(rows)]
    assert_all_close([*map(torch.tensor, got)], [want["probabilities"], want["predictions"]], 1e-9)
    with pytest.raises(ValueError, match="column 0 has missing values"):
        stored["regressor"].predict(rows * float("nan"))
    assert stored["explainer"].effect(0).mean.any()
    assert str(stored["explainer"].feature_importance()) == want["importance"]
    assert stored["explainer"].counterfactuals(rows[0], "high")
    assert [type(result).__name__ for result in stored["results"]] == want["results"]
    assert all(map(str, stored["results"]))
    formula = next(result for result in stored["results"] if type(result).__name__ == "Formula")
    assert formula.evaluate(rows) == pytest.approx(stored["explainer"].formula().evaluate(rows))


def test_the_second_releases_reports_and_deep_curves():
    stored = pickle.loads((FOLDER.with_name("d56d63e") / "reports.pickle").read_bytes())
    (curves, values), (report, text, stages) = pickle.loads(pickle.dumps(stored)).values()
    assert [layer.y.tolist() for layer in curves] == values
    assert curves.outer is curves[2]
    assert (str(report), [tuple(stage) for stage in report.stages]) == (text, stages)


def test_an_unpickled_activation_returns_to_its_start():
    layers = [m for m in MODELS["pickled layers"]().modules() if isinstance(m, kg.GPActivation)]
    layer = next(m for m in layers if m.init_error is not None)
    new = next(m for m in every_layer().modules() if getattr(m, "init_error", None) is not None)
    for each in (layer, new):
        each.reset_parameters()
    assert layer.init_error == pytest.approx(new.init_error, abs=1e-6)
    assert_all_close(layer.curve_parameters(), new.curve_parameters(), 1e-5)


def test_every_old_name_has_a_fixture():
    files = [path for path in FOLDER.parent.glob("*/*") if path.suffix in (".pickle", ".pt", ".gz")]
    contents = [
        gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files
    ]
    wanted = [(module, name) for module, (names, _) in MOVED.items() for name in names.split()]
    assert len(wanted) > 20
    assert [
        (module, name)
        for module, name in wanted
        if not any(f"kstgp_fast.{module}".encode() in c and name.encode() in c for c in contents)
    ] == []
