"""The Cauchy kernel in the layers and functions, and in everything that is done with a layer."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import sympy
import torch
from torch import nn
from torch.nn.utils import parametrize

import kstgp_fast as kg
from kstgp_fast import functional as F
from kstgp_fast.nn.form import is_form_key

from ..support import oracle, own_points
from ..support.layers import ByFormula, assert_all_close, formula, kernels_seen, roughened, step

LAYERS = {
    "linear": (lambda **o: own_points.GPLinear(3, 2, **o), (9, 3)),
    "tied": (lambda **o: own_points.GPLinear(3, 2, tied=True, **o), (9, 3)),
    "activation": (lambda **o: own_points.GPActivation(4, dim=1, **o), (5, 4, 2)),
    "grouped gelu": (lambda **o: own_points.GPActivation(4, groups=2, init="gelu", **o), (5, 4)),
    "conv1d": (lambda **o: own_points.GPConv1d(2, 3, 2, tied=True, **o), (5, 2, 4)),
    "conv2d": (lambda **o: own_points.GPConv2d(2, 4, 2, padding=1, **o), (5, 2, 3, 2)),
    "network": (lambda **o: kg.KSTNetwork(3, 2, repetitions=2, **o), (9, 3)),
    "paper in blocks": (
        lambda **o: kg.KSTNetwork.paper(3, repetitions=4, block_size=2, **o),
        (9, 3),
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
learned_or_not = pytest.mark.parametrize("learn_kernel", [False, True], ids=["fixed", "learned"])


def problem(name, **options):
    build, shape = LAYERS[name]
    model = roughened(build(kernel="cauchy", dtype=torch.float64, **options))
    return model, torch.randn(shape, dtype=torch.float64)


def curve_layers(model):
    return [module for module in model.modules() if hasattr(module, "control_y")]


def assert_is_cauchy(model, x):
    """It stores no alpha, runs as the Cauchy kernel, and gives the oracle's numbers at alpha 1."""
    assert not [key for key in model.state_dict() if "alpha" in key]
    assert all((layer.alpha == 1).all() for layer in curve_layers(model))
    with kernels_seen() as seen:
        got = step(model, x)
    assert seen == {"cauchy"}
    assert_all_close(got, step(ByFormula(model), x), 1e-8)


@each_layer
@learned_or_not
def test_outputs_and_gradients(name, learn_kernel):
    model, x = problem(name, learn_kernel=learn_kernel)
    assert_all_close(step(model, x), step(ByFormula(model), x), 1e-8)
    assert_all_close(step(copy.deepcopy(model).float(), x.float()), step(model, x), 2e-4)
    assert "kernel='cauchy'" in repr(model)


@pytest.mark.parametrize("name", ["linear", "tied", "activation", "conv2d"])
@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_a_row_that_is_not_finite_shows_in_the_gradients(cpu_route, name, bad):
    build, shape = LAYERS[name]
    layer, x = build(kernel="cauchy", mean="zero"), torch.rand(shape)
    x.view(-1)[0] = float(bad)
    layer(x.requires_grad_()).sum().backward()
    assert not layer.control_y.grad.isfinite().all()
    assert bad == "inf" or x.grad.view(-1)[0].isnan()


@pytest.mark.parametrize("name", LAYERS)
def test_the_backend_is_told_the_kernel_also_after_pickling(name):
    model, x = problem(name)
    assert_is_cauchy(pickle.loads(pickle.dumps(model)), x)


@each_layer
@learned_or_not
def test_it_starts_from_fixed_settings(name, learn_kernel):
    for layer in curve_layers(LAYERS[name][0](kernel="cauchy", learn_kernel=learn_kernel)):
        control_x, _, lengthscale, alpha, noise = layer.curve_parameters()
        ones = torch.ones(control_x.shape[:-1])
        assert torch.equal(alpha, ones)
        torch.testing.assert_close(lengthscale, 1.25 * layer.spacing * ones)
        torch.testing.assert_close(noise, 0.01 * ones)


@each_layer
def test_the_parameters_alone_carry_the_function(name):
    (source, x), (target, _) = problem(name), problem(name)
    assert not torch.equal(target(x), source(x))
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(source.parameters()), target.parameters()
    )
    assert torch.equal(target(x), source(x))


@learned_or_not
def test_fit_kernel_moves_the_lengthscale_and_noise_to_likelier_values(learn_kernel):
    layer, x = problem("linear", learn_kernel=learn_kernel)

    def state():
        likelihood = F.log_marginal_likelihood(
            *layer.curve_parameters(), mean="linear", profile=True
        )
        return likelihood.sum(), layer.lengthscale.clone(), layer.noise.clone()

    before = state()
    layer.fit_kernel()
    after = state()
    assert after[0] > before[0]
    assert (after[1] != before[1]).all()
    assert (after[2] != before[2]).all()
    assert_is_cauchy(layer, x)


@learned_or_not
def test_no_other_alpha_can_be_set(learn_kernel):
    layer, x = problem("linear", learn_kernel=learn_kernel)
    before, other = layer(x), layer.alpha.clone()
    other[1, 2] = 2
    with pytest.raises(ValueError, match=r"alpha must be 1 in a layer with kernel='cauchy'.* to 2"):
        layer.set_kernel(2 * layer.lengthscale, other, layer.noise)
    with pytest.raises(ValueError, match="alpha must be 1"):
        layer.alpha = other
    with pytest.raises(TypeError, match="The only number that it takes is 1"):
        layer.alpha = 2
    with pytest.raises(KeyError, match="alpha"):
        layer.alpha = nn.Parameter(other)
    with pytest.raises(AttributeError):
        layer.kernel = "fitted"
    layer.alpha = torch.ones(2, 3)
    assert torch.equal(layer(x), before)
    layer.set_kernel(torch.tensor(0.7), 1, layer.noise)
    assert layer.lengthscale.flatten().tolist() == pytest.approx([0.7] * 6)
    assert_is_cauchy(layer, x)


@learned_or_not
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
@pytest.mark.parametrize("strict", [True, False], ids=["strict", "lenient"])
def test_only_a_state_whose_alpha_is_one_loads(learn_kernel, frozen, strict):
    layer, x = problem("linear", learn_kernel=learn_kernel)
    fitted = own_points.GPLinear(3, 2, learn_kernel=learn_kernel, dtype=torch.float64)

    def wrapped(module):
        return nn.Sequential(kg.freeze(module) if frozen else module)

    target = wrapped(layer)
    before = target(x)
    with pytest.raises(ValueError, match=r"state.* 0.* with kernel='cauchy'"):
        target.load_state_dict(wrapped(fitted).state_dict(), strict=strict)
    assert torch.equal(target(x), before)

    fitted.set_kernel(fitted.lengthscale, torch.ones_like(fitted.alpha), fitted.noise)
    state = wrapped(fitted).state_dict()
    keys = list(state)
    assert target.load_state_dict(state, strict=strict) == ([], [])
    assert list(state) == keys
    assert_all_close([target(x)], [formula(fitted, x)], 1e-9)


@pytest.mark.parametrize("one", [1, 1.0])
def test_the_number_one_selects_it_in_the_functions(one):
    layer, x = problem("linear")
    control_x, control_y, lengthscale, ones, noise = layer.curve_parameters()
    spelled, short = ((control_x, control_y, lengthscale, alpha, noise) for alpha in (ones, one))
    channels = [t if t is one else t[0] for t in short]
    with kernels_seen() as seen:
        got = [F.gp_linear(x, *short), F.gp_activation(x, *channels)]
        got.append(torch.compile(F.gp_linear, backend="aot_eager", fullgraph=True)(x, *short))
    assert seen == {"cauchy"}
    want = oracle.gp_linear(x, *spelled)
    assert_all_close(got, [want, oracle.gp_activation(x, *(t[0] for t in spelled)), want], 1e-9)
    assert F.choose_method(x, *short) == layer.choose_method(x)
    assert torch.equal(F.log_marginal_likelihood(*short), F.log_marginal_likelihood(*spelled))
    variances = [F.posterior_variance(x[:, None], control_x, *p[2:]) for p in (short, spelled)]
    assert torch.equal(*variances)
    with pytest.raises(TypeError, match="alpha must be a tensor; got NoneType"):
        F.posterior_variance(x[:, None], control_x, lengthscale, None, noise)


@pytest.mark.parametrize("name", ["control_x", "control_y", "bias"])
def test_a_parametrization_reaches_the_forward_pass(name):
    layer, x = problem("linear")
    plain = copy.deepcopy(layer)
    getattr(plain, name).data.tanh_()
    parametrize.register_parametrization(layer, name, nn.Tanh())
    assert_all_close([layer(x)], [formula(plain, x)], 1e-9)


@learned_or_not
@pytest.mark.parametrize(
    "edit",
    [
        lambda network, x: kg.refine(network, x, 12, max_change=0.01),
        lambda network, x: kg.move_points(network, x, 24, max_change=0.05),
        lambda network, x: kg.prune(network, x, 1e-4, max_change=1e-6),
        lambda network, x: network.grow(5),
    ],
    ids=["refine", "move_points", "prune", "grow"],
)
def test_an_edit_keeps_the_kernel(edit, learn_kernel):
    network, x = problem("network", learn_kernel=learn_kernel)[0], torch.rand(60, 3).double()
    x[:, 1] = 0.5
    config, before = network.config(), network(x)
    with kernels_seen() as seen:
        report = edit(network, x)
        x = x[:, getattr(report, "kept_inputs", slice(None))]
        assert oracle.error(network(x), before) < 0.01
    assert seen == {"cauchy"}
    assert network.config() != config
    assert_is_cauchy(network, x)


def test_swap():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.GELU()).double(), torch.randn(9, 3).double()
    before = model(x)
    kg.swap(model, [nn.Linear, nn.GELU], example=x, base=None, kernel="cauchy", num_points=12)
    assert (model(x) - before).abs().max() <= 1.01 * model[1].init_error < 0.04
    assert_is_cauchy(roughened(model[0]), x)
    assert_is_cauchy(model[1], before.detach())


@each_layer
def test_freeze(name):
    model, x = problem(name)
    frozen = pickle.loads(pickle.dumps(kg.freeze(model)))
    with kernels_seen() as seen:
        got = step(frozen, x)
    assert seen == {"cauchy"}
    assert_all_close(got, step(ByFormula(model), x)[:2], 1e-8)


@pytest.mark.slow
def test_onnx(tmp_path):
    network, x = problem("network")
    kg.export_onnx(copy.deepcopy(network).float(), x.float(), tmp_path / "network.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "network.onnx")
    (y,) = session.run(None, {"x": x.float().numpy()})
    assert_all_close([torch.from_numpy(y)], [formula(network, x)], 1e-5)


def test_a_file_keeps_the_kernel(tmp_path):
    kg.save(kg.KSTNetwork(3, kernel="fitted"), tmp_path / "network.npz")
    assert kg.load(tmp_path / "network.npz").kernel == "fitted"
    network, x = problem("network")
    kg.save(network, tmp_path / "network.npz")
    loaded = kg.load(tmp_path / "network.npz")
    assert torch.equal(loaded(x), network(x))
    assert_is_cauchy(loaded, x)


@pytest.mark.parametrize("name", ["linear", "network"])
def test_a_checkpoint_changes_only_a_kernel_that_was_not_named(name, tmp_path):
    (model, x), (resumed, _) = problem(name), problem(name)
    fitted = (kg.GPLinear(3, 2) if name == "linear" else LAYERS[name][0]()).double()
    next(m for m in fitted.modules() if isinstance(m, kg.GPLinear)).alpha = torch.tensor(2.0)
    kg.distributed.save_checkpoint(tmp_path / "cauchy", 1, model)
    kg.distributed.save_checkpoint(tmp_path / "fitted", 1, fitted)
    kg.distributed.load_checkpoint(tmp_path / "cauchy", resumed)
    with pytest.raises(ValueError, match=r"kernel='fitted', but .* built with kernel='cauchy'"):
        kg.distributed.load_checkpoint(tmp_path / "fitted", resumed)
    kg.distributed.load_checkpoint(tmp_path / "cauchy", fitted)
    assert torch.equal(fitted(x), model(x))
    assert torch.equal(resumed(x), model(x))


def test_the_estimate_counts_no_alpha():
    network = problem("network")[0]
    held = [buffer for name, buffer in network.named_buffers() if not is_form_key(name)]
    assert network.estimate().buffer_bytes == sum(buffer.nbytes for buffer in held)


def test_an_estimator_and_its_explanations():
    X = np.random.default_rng(0).normal(size=(120, 3))
    y = np.sin(X[:, 1])
    with kernels_seen() as seen:
        model = kg.sklearn.KSTGPRegressor(kernel="cauchy", repetitions=3, epochs=15, random_state=0)
        model.fit(X, y)
        explainer = kg.explain.Explainer(model, X)
        assert explainer.feature_importance().order[0] == 1
        assert explainer.curves().inner.band[:, 1].min() > 0
        closed = explainer.formula()
    assert seen == {"cauchy"}
    assert model.score(X, y) > 0.95
    want = formula(model.network_, torch.from_numpy(model.scaling_.apply(X)))
    assert_all_close([torch.from_numpy(closed.evaluate(X))], [want], 1e-9)
    powers = {power.exp for power in closed.expression().atoms(sympy.Pow)}
    assert powers == {2, -1}
    latex = closed.latex().replace("10^{", "")  # A tiny weight has a power of ten.
    assert latex.count("^{") == latex.count("^{2}") > 0
    with pytest.raises(ValueError, match="kernel must be one of"):
        kg.sklearn.KSTGPClassifier(kernel="rbf").fit(X, y > 0)
