import copy

import numpy as np
import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core import memory
from kstgp_fast.edit.fitting import stages, starts, steps

from ..support import oracle
from ..support.networks import oracle_output


def wave(x):
    return torch.exp(torch.sin(torch.pi * x[:, 0]) + x[:, 1] ** 2)


def uniform(rows, low=-1.0, high=1.0, columns=2, dtype=torch.float64):
    return low + (high - low) * torch.rand(rows, columns, dtype=dtype)


def rmse(model, x, y):
    return (model(x).reshape(y.shape) - y).square().mean().sqrt().item()


def network(*widths, **options):
    return kg.GPNetwork(widths, **{"dtype": torch.float64, **options})


def test_a_restart_finds_an_outer_curve_that_rises_and_falls():
    model, x = network(2, 1, 1), uniform(400)
    report = kg.fit(model, x, torch.sin(3 * x[:, 0] + 2 * x[:, 1]), tolerance=1e-5, max_steps=20)
    assert report.reached_tolerance


def test_ten_rows_of_a_plane_give_that_plane():
    model, x, unseen = network(2, 3, 1), uniform(10), uniform(50, -3, 3)
    kg.fit(model, x.numpy().astype(object), x.sum(1))
    assert rmse(model, unseen, unseen.sum(1)) < 1e-9


def test_a_large_level_is_not_taken_for_a_constant():
    model, x = network(1, 1), uniform(200, columns=1)
    assert kg.fit(model, x, 1e7 + torch.sin(3 * x)).held_out_error < 1e-6


def test_a_curve_stays_calm_between_the_rows_of_a_thin_tail():
    torch.manual_seed(1)
    model, x = network(1, 1), torch.randn(1000, 1, dtype=torch.float64).exp()
    report = kg.fit(model, x, x.log())
    tail = torch.linspace(3, x.max(), 200, dtype=torch.float64)[:, None]
    assert rmse(model, tail, tail.log()) < 0.05
    assert "tails of the columns [0]" in str(report)


@pytest.mark.parametrize(
    ("function", "low", "high", "widths"),
    [(wave, -1, 1, [2, 1, 1]), (lambda x: x[:, 0] * x[:, 1], 1, 3, [2, 4, 3, 1])],
)
def test_one_unit_reaches_1e_7_and_reloads(function, low, high, widths, tmp_path):
    model, x, unseen = (
        network(*widths),
        uniform(1000, low, high),
        uniform(500, low + 0.1, high - 0.1),
    )
    report = kg.fit(model, x, function(x), tolerance=1e-7)
    assert rmse(model, unseen, function(unseen)) < 1e-7
    assert report.reached_tolerance
    assert model.widths == widths
    assert (report.kernel_changed, report.kernel, model.kernel) == (True, "fitted", "fitted")
    assert "The kernel is now 'fitted'" in str(report)
    squares = 800 * report.train_error**2 + 200 * report.held_out_error**2
    assert rmse(model, x, function(x)) == pytest.approx((squares / 1000) ** 0.5, rel=0.01)
    kg.save(model, tmp_path / "model.npz")
    assert torch.equal(kg.load(tmp_path / "model.npz")(unseen), model(unseen))
    assert rmse(kg.freeze(model), unseen, function(unseen)) < 1e-7
    frozen, state = kg.freeze(model).float(), kg.freeze(model).state_dict()
    assert rmse(frozen, unseen.float(), function(unseen)) < 1e-5
    with pytest.raises(ValueError, match="need float64, but were rounded"):
        frozen.load_state_dict({name: tensor.float() for name, tensor in state.items()})
    assert rmse(model.float(), unseen.float(), function(unseen)) < 1e-3
    narrow = kg.freeze(model)
    assert rmse(narrow, unseen.float(), function(unseen)) < 1e-3
    narrow.load_state_dict(state)
    assert rmse(narrow, unseen.float(), function(unseen)) < 1e-5


def test_the_error_holds_in_the_corners_of_the_rows_box():
    model, x, unseen = network(2, 1, 1), uniform(2000, 1, 3), uniform(2000, 1, 3)
    assert kg.fit(model, x, x.prod(1)).num_points == 24
    assert rmse(model, unseen, unseen.prod(1)) < 1e-7


def test_the_normal_equations_are_those_of_the_oracles_jacobian(monkeypatch):
    monkeypatch.setattr(steps, "_CHUNK_ELEMENTS", 500)
    x, y = uniform(30), uniform(30)
    task = stages.Task(stages.Rows(x, y), stages.Rows(x, y))
    layers = starts.stretched_curves(task, network(2, 3, 2, 2).layers, 5)

    def residuals(*values):
        hidden = x
        for layer, control_y in zip(layers, values, strict=True):
            control_x, _, *kernel = layer.curves
            hidden = oracle.gp_linear(hidden, control_x, control_y, *kernel, mean=layer.mean)
        return (hidden - y).flatten()

    values = tuple(layer.values for layer in layers)
    parts = torch.autograd.functional.jacobian(residuals, values, vectorize=True)
    jacobian = torch.cat([part.flatten(1) for part in parts], 1)
    gram, gradient = steps.normal_equations(layers, x, y)
    torch.testing.assert_close(gram, jacobian.T @ jacobian)
    torch.testing.assert_close(gradient, jacobian.T @ residuals(*values))


def test_noise_is_not_fitted():
    model, x, unseen = network(2, 2, 1), uniform(600), uniform(500, -0.9, 0.9)
    report = kg.fit(model, x, wave(x) + 0.1 * torch.randn(600), tolerance=1e-6, max_steps=25)
    assert rmse(model, unseen, wave(unseen)) < 0.04
    assert report.train_error > 0.085
    assert (report.num_points <= 12, report.kernel) == (True, "cauchy")
    assert not report.reached_tolerance
    assert "stopped improving above the tolerance" in str(report)


def test_a_kink_does_not_leave_curves_that_rounding_moves():
    model, x = network(2, 1), uniform(250)
    kg.fit(model, x, torch.sin(10 * x[:, 0]).abs() + x[:, 1])
    torch.testing.assert_close(model(x), oracle_output(model, x), rtol=0, atol=1e-8)


def test_several_units_and_outputs_in_any_units():
    def function(x):
        a, b = (x[:, 0] - 1000) / 50, 1e4 * x[:, 1]
        return 1e6 + 1e3 * torch.stack([a * b, torch.sin(a + b)], 1)

    x, unseen = (
        uniform(500, -edge, edge) * torch.tensor([50, 1e-4]) + torch.tensor([1000, 0])
        for edge in (1, 0.8)
    )
    model = network(2, 4, 2)
    report = kg.fit(model, x.numpy(), function(x).numpy(), tolerance=3.0, max_steps=40)
    assert {stage.start for stage in report.stages} == {"all units"}
    assert rmse(model, unseen, function(unseen)) < 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: kg.KSTNetwork(2, tied=True, learn_kernel=True),
        lambda: kg.KSTNetwork.paper(2),
        lambda: kg.GPNetwork([2, 2, 1], bias=False, learn_kernel=True),
        lambda: nn.Sequential(kg.GPLinear(2, 1, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_kind_of_stack_is_fitted_and_trains_on(build, dtype):
    model, x = build().to(dtype), uniform(200, dtype=dtype)
    kinds, y = repr(model).count("learn_kernel"), 3 + torch.sin(3 * x[:, 0]) + x[:, 1] ** 2
    with torch.inference_mode():
        report = kg.fit(model, x, y, tolerance=3e-3, max_steps=15)
    assert rmse(model, x, y) < 3e-3
    if dtype == torch.float32:
        assert not report.kernel_changed
        assert repr(model).count("learn_kernel") == kinds
    model(x).sum().backward()
    assert all(p.dtype == dtype and p.grad.isfinite().all() for p in model.parameters())


def test_a_fit_is_repeatable_leaves_the_global_generator_and_never_makes_a_model_worse():
    first, x = network(2, 1, 1), uniform(200)
    second, state = copy.deepcopy(first), torch.get_rng_state()
    reports = [kg.fit(model, x, wave(x), max_points=12) for model in (first, second)]
    assert reports[0] == reports[1]
    assert torch.equal(torch.get_rng_state(), state)
    report = kg.fit(first, x, wave(x), max_points=4)
    assert "which is unchanged" in str(report)
    assert torch.equal(first(x), second(x))


def test_a_constant_target_and_a_constant_column():
    model, x = network(2, 2, 1), uniform(20)
    x[:, 1] = 4
    kg.fit(model, x, np.full(20, 2.5))
    assert rmse(model, x, torch.full((20,), 2.5)) < 1e-8


def test_progress_is_shown(capsys):
    x = uniform(50)
    report = kg.fit(network(2, 1), x, wave(x), max_points=6, progress=True)
    assert f"fitting: {report.stages[0].steps}step" in capsys.readouterr().err


def with_nan(tensor):
    return tensor.index_fill(0, torch.tensor(3), torch.nan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: kg.fit(m, with_nan(x), y), r"x\[3, 0\] is nan"),
        (lambda m, x, y: kg.fit(m, x, with_nan(y)), r"y\[3\] is nan"),
        (lambda m, x, y: kg.fit(m, x[:, :1], y), r"shape \(rows, 2\); got \(40, 1\)"),
        (lambda m, x, y: kg.fit(m, x, y[:7]), r"y must have shape \(40, 1\); got \(7,\)"),
        (lambda m, x, y: kg.fit(m, x[:4], y[:4]), "at least 5 rows"),
        (lambda m, x, y: kg.fit(m, x, ["a"] * 40), "array of numbers"),
        (lambda m, x, y: kg.fit(m, x, y, held_out=1), "between 0 and 1"),
        (lambda m, x, y: kg.fit(m, x, y, tolerance=-1), "tolerance must be"),
        (lambda m, x, y: kg.fit(m, x, 1e50 * y.double(), max_steps=2), "overflow"),
        (lambda m, x, y: kg.fit(nn.Sequential(m, nn.ReLU()), x, y), "fit takes a GPLinear"),
        (lambda m, x, y: kg.fit(kg.GPNetwork([2, 1]).half(), x, y), "float32 or float64 model"),
        (lambda m, x, y: kg.fit(kg.GPNetwork([2, 30, 30, 1]), x, y), "990 curves .*Adam"),
    ],
)
def test_a_refused_fit_names_the_cause_and_leaves_the_model(call, message):
    model, x = kg.GPNetwork([2, 2, 1]), uniform(40, dtype=torch.float32)
    original = copy.deepcopy(model)
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, x, wave(x))
    assert model.config() == original.config()
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_an_interrupt_while_the_kernel_changes_leaves_the_model(monkeypatch):
    model, x = network(2, 1, 1, learn_kernel=True), uniform(200)
    original, parameters = copy.deepcopy(model), list(model.parameters())

    def interrupt(*_):
        assert model.kernel == "fitted"
        raise KeyboardInterrupt

    monkeypatch.setattr(model.layers[1], "set_kernel", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kg.fit(model, x, wave(x), max_points=12)
    assert model.config() == original.config()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_fit_that_memory_cannot_hold_is_refused(monkeypatch):
    model, x = network(2, 9, 1), uniform(40)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 10**8)
    with pytest.raises(ValueError, match=r"but 100 MB is available.*Adam"):
        kg.fit(model, x, wave(x))
