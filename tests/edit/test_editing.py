import copy
import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core import memory
from kstgp_fast.edit import ablation, refine

from ..support import oracle
from ..support.layers import roughened


def data(rows=400):
    """Two useful columns, then a constant, a binary one and noise."""
    x = 2 * torch.rand(rows, 5) - 1
    x[:, 2], x[:, 3] = 0.7, x[:, 3] > 0
    return x, (torch.sin(3 * x[:, 0]) + x[:, 1] ** 2 + 0.5 * x[:, 3])[:, None]


def train(model, x, y, steps=150, lr=0.05, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(kg.parameter_groups(model, lr))
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return nn.functional.mse_loss(model(x), y).item()


def moved(before, after):
    return ((after - before).square().mean().sqrt() / before.std(correction=0)).item()


def assert_unchanged(model, original, parameters):
    assert repr(model) == repr(original)
    assert model.config() == original.config()
    assert model.inner.input_columns == original.inner.input_columns
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


NETWORKS = {
    "default": lambda: kg.KSTNetwork(5, repetitions=3),
    "blocks": lambda: kg.KSTNetwork(5, repetitions=3, block_size=3, method="exact"),
    "paper": lambda: kg.KSTNetwork.paper(5, repetitions=3),
    "tied": lambda: kg.KSTNetwork(5, repetitions=3, tied=True, learn_kernel=True),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_refining_keeps_the_function_and_training_goes_on(kind):
    model, (x, y), (unseen, _) = NETWORKS[kind](), data(), data()
    loss = train(model, x, y)
    for count in (12, 24):
        before = model(x), model(unseen)
        report = kg.refine(model, x, count)
        assert model.inner.control_y.shape[-1] == model.outer.num_points == count
        assert report.change == pytest.approx(moved(before[0], model(x)), rel=1e-2)
        assert report.change < 0.01
        assert moved(before[1], model(unseen)) < 0.01
    assert model.training
    assert train(model, x, y, 60, 0.002) < 0.8 * loss


def test_refining_any_model_and_resetting_it():
    model = nn.Sequential(
        kg.GPConv2d(4, 6, 2, padding=1, groups=2),
        kg.GPActivation(6, dim=1, groups=3, init="gelu"),
        nn.BatchNorm2d(6),
        kg.GPActivation(1),
    )
    x = torch.randn(8, 4, 5, 5)
    assert kg.refine(roughened(model), x, 12).change < 0.01
    assert model[2].num_batches_tracked == 0
    model[1].reset_parameters()
    x = torch.linspace(-3, 3, 6)[None]
    torch.testing.assert_close(model[1](x), nn.functional.gelu(x), atol=0.08, rtol=0)


def test_coverage_counts_what_lies_outside():
    layer = kg.GPLinear(2, 3)
    x = torch.tensor([[-0.5, -3.0], [0.0, 0.0], [0.25, 0.5], [0.5, 2.0]])
    (found,) = kg.coverage(layer, x).values()
    assert (found.low.tolist(), found.high.tolist()) == ([-0.5, -3], [0.5, 2])
    assert (found.outside.tolist(), found.used.tolist()) == ([0, 0.5], [0.5, 1])
    assert "25.0% of it is outside" in str(found)


@pytest.mark.parametrize("kind", NETWORKS)
def test_moving_the_points_covers_the_data_and_keeps_the_optimizer(kind):
    model, (x, y) = NETWORKS[kind](), data()
    x = x * torch.tensor([0.3, 2.0, 4.0, 1.0, 1.0])
    optimizer = torch.optim.Adam(kg.parameter_groups(model, 0.02))
    loss, before = train(model, x, y, optimizer=optimizer), model(x)
    assert kg.move_points(copy.deepcopy(model), x, 16).change < 0.01
    report = kg.move_points(model, x)
    assert report.change == pytest.approx(moved(before, model(x)), rel=1e-2)
    assert report.before["inner"].outside[1:3].min() > 0.3
    assert report.after["inner"].outside[1:3].max() < 0.01
    assert report.before["inner"].used[0] < 0.5 < 0.99 < report.after["inner"].used[0]
    assert train(model, x, y, optimizer=optimizer) < 0.8 * loss


@pytest.mark.parametrize("kind", NETWORKS)
def test_pruning_removes_the_useless_inputs(kind):
    model, (x, y), (unseen, truth) = NETWORKS[kind](), data(), data()
    train(model, x, y, 300)
    before, error = model(x), moved(truth, model(unseen))
    report = kg.prune(model, x, 0.04, units=False)
    assert report.kept_inputs == [0, 1, 3] == list(model.inner.input_columns)
    assert report.change == pytest.approx(moved(before, model(x[:, [0, 1, 3]])), rel=1e-2)
    assert moved(truth, model(unseen[:, [0, 1, 3]])) < error + 0.01


@pytest.mark.parametrize("kind", NETWORKS)
def test_pruning_keeps_the_constant_of_a_flat_unit(kind):
    model, (x, _) = NETWORKS[kind]().double(), data()
    x = x.double()
    model.inner.control_y.data[1] = 0
    before = model(x)
    report = kg.prune(model, x, 1e-9)
    assert report.kept == ((0, 1, 3, 4), (0, 2, 3))
    assert str(report).startswith("widths 5 -> 4, 4 -> 3")
    torch.testing.assert_close(model(x[:, report.kept_inputs]), before)
    rebuilt = kg.KSTNetwork.from_config(model.config(), dtype=torch.float64)
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(x[:, report.kept_inputs]), before)


def test_a_stack_pruned_twice_remembers_its_first_columns():
    model, (x, _) = nn.Sequential(kg.GPLinear(5, 4), kg.GPLinear(4, 4), kg.GPLinear(4, 2)), data()
    x = x[:, kg.prune(model, x, 1e-4).kept_inputs]
    model[0].control_y.data[:, 0] = 1
    kg.prune(model, x, 1e-4)
    assert model[0].input_columns == (1, 3, 4)
    assert model[0].gain == kg.GPLinear(3, 4).gain


def test_a_pruned_and_refined_network_reloads_in_a_new_process(tmp_path):
    model, (x, _) = NETWORKS["default"](), data()
    kg.refine(model, x, 9)
    kg.prune(model, x, 1e-4)
    kg.save(model, tmp_path / "model.npz")
    torch.save(x, tmp_path / "x.pt")
    script = (
        "import os, sys, torch, kstgp_fast as kg; os.chdir(sys.argv[1]); m = kg.load('model.npz');"
        "torch.save(m(torch.load('x.pt')[:, m.inner.input_columns]), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "y.pt"), model(x[:, [0, 1, 3, 4]]))


def test_a_network_with_another_kind_of_layer_is_not_pruned():
    model = kg.KSTNetwork(5)
    model.outer = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="prune takes"):
        kg.prune(model, data()[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, x: kg.prune(m, x, 50), "would remove every input"),
        (lambda m, x: kg.prune(m, x, 50, inputs=False), "would remove every unit"),
        (lambda m, x: kg.prune(m, x, 0.4, max_change=1e-6), "over max_change"),
        (lambda m, x: kg.refine(m, x, 8, max_change=0), "over max_change"),
        (lambda m, x: kg.move_points(m, x, max_change=0), "over max_change"),
        (lambda m, x: kg.refine(m, x, 6), "must be more than"),
        (lambda m, x: kg.refine(m, x, 65), "from 2 to 64"),
        (lambda m, x: kg.refine(m, x[:0], 8), "at least one row"),
        (lambda m, x: kg.move_points(m, x / 0), "must be finite"),
        (lambda m, x: kg.move_points(m, x, tail=0.5), "under 0.5"),
        (lambda m, x: kg.prune(m, x[:, :2]), "must have 5 features"),
        (lambda m, x: kg.prune(nn.Sequential(m.inner, nn.ReLU(), m.outer), x), "prune takes"),
        (lambda m, x: kg.coverage(nn.ReLU(), x), "no layer of curves"),
    ],
)
def test_a_refused_edit_leaves_the_model_as_it_was(edit, message):
    model, (x, _) = NETWORKS["paper"](), data()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        edit(model, x)
    assert_unchanged(model, original, parameters)


def stack(*widths, **options):
    return nn.Sequential(*(kg.GPLinear(*pair, **options) for pair in itertools.pairwise(widths)))


@pytest.mark.parametrize("batch_rows", [1, 100, 10_000])
def test_a_score_is_the_change_when_its_curves_give_way_to_their_mean(batch_rows, monkeypatch):
    monkeypatch.setattr(ablation, "_BATCH_ROWS", batch_rows)
    model, x = roughened(stack(5, 4, 3, 2)).double(), data(40)[0].double()
    before, want = model(x), []
    for depth, layer in enumerate(model):
        hidden = model[:depth](x)
        terms = layer.gain * oracle.curves(hidden[:, None], *layer.curve_parameters(), layer.mean)
        for shift in (terms - terms.mean(0)).unbind(2):
            move = model[depth + 1 :](layer(hidden) - shift) - before
            want.append((move.square().mean() / before.var(0, correction=0).mean()).sqrt().item())
    scores = kg.prune(model, x, 0).scores
    assert list(itertools.chain(*scores)) == pytest.approx(want, rel=1e-9, abs=1e-12)


def test_an_input_with_no_curves_scores_zero_under_the_table_method():
    model, (x, _) = roughened(stack(5, 16, 16, method="table")), data()
    model[0].control_y.data[:, 1] = 0
    assert kg.prune(model, x, 0).scores[0][1] == 0


@pytest.fixture
def small_budget(monkeypatch):
    """Small stacks are then treated as wide ones are."""
    monkeypatch.setattr(ablation, "_BUDGET_CURVE_VALUES", 0)
    monkeypatch.setattr(ablation, "_BUDGET_PASSES", 2)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("outputs", [2, 40])
def test_linearised_scores_are_near_the_exact_ones_in_a_wide_stack(outputs):
    model, x = stack(40, 40, 40, outputs), 2 * torch.rand(200, 40) - 1
    exact, linear = (kg.prune(model, x, 0, exact=flag).scores for flag in (True, False))
    assert linear != exact
    assert list(itertools.chain(*linear)) == pytest.approx(list(itertools.chain(*exact)), rel=0.1)


@pytest.mark.usefixtures("small_budget")
def test_the_scores_nearest_the_threshold_are_exact():
    model, x = stack(20, 20, 20).double(), 2 * torch.rand(50, 20).double() - 1
    exact = torch.tensor(kg.prune(model, x, 0, exact=True).scores[0], dtype=torch.float64)
    threshold = exact.quantile(0.5).item()
    found = exact.new_tensor(kg.prune(model, x, threshold, units=False).scores[0])
    rescored = (found - exact).abs() < 1e-12
    assert rescored.sum() == 4
    assert rescored[(exact - threshold).abs().argmin()]


@pytest.mark.parametrize(("widths", "budget"), [((80, 80, 80), None), ((200, 8, 32), 0)])
def test_small_stacks_and_those_with_few_outputs_get_exact_scores(widths, budget, monkeypatch):
    if budget is not None:
        monkeypatch.setattr(ablation, "_BUDGET_CURVE_VALUES", budget)
    model, x = stack(*widths), torch.rand(16, widths[0])
    assert kg.prune(model, x, 0).scores == kg.prune(model, x, 0, exact=True).scores


def rows_of_each_later_call(model, **options):
    rows = []
    model[1].register_forward_hook(lambda _, args, y: rows.append(y[..., 0].numel()))
    kg.prune(model, torch.rand(16, model[0].in_features), 0, **options)
    return rows


def test_ten_times_the_inputs_do_not_run_the_later_layers_more_often():
    few, many = (rows_of_each_later_call(stack(inputs, 4, 4)) for inputs in (10, 100))
    assert len(many) == len(few)


@pytest.mark.usefixtures("small_budget")
def test_ten_times_the_width_sends_no_more_rows_through_the_later_layers():
    narrow, wide = (rows_of_each_later_call(stack(width, width, width)) for width in (10, 100))
    assert wide == narrow
    assert sum(rows_of_each_later_call(stack(100, 100, 100), exact=True)) > 100 * 16 > sum(wide)


EDITS = {
    "refine": (lambda model, x, **options: kg.refine(model, x, 8, **options), "24/24"),
    "move_points": (kg.move_points, "24/24"),
    "prune": (kg.prune, "9/9"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_needs_tqdm_only_to_show_its_progress(name, capsys, monkeypatch):
    (edit, finished), (x, _) = EDITS[name], data(50)
    edit(NETWORKS["tied"](), x, progress=True)
    assert finished in capsys.readouterr().err
    for module in ("tqdm", "tqdm.auto"):
        monkeypatch.setitem(sys.modules, module, None)
    edit(NETWORKS["tied"](), x)
    assert not capsys.readouterr().err
    with pytest.raises(ModuleNotFoundError, match="the progress bar needs tqdm"):
        edit(NETWORKS["tied"](), x, progress=True)


@pytest.mark.parametrize("edit", [kg.refine, kg.move_points])
def test_points_that_cannot_fit_are_refused_before_any_is_fitted(edit, monkeypatch):
    model, x = kg.KSTNetwork(40, repetitions=19), torch.rand(8, 40)
    original, parameters = copy.deepcopy(model), list(model.parameters())
    monkeypatch.setattr(memory, "available_bytes", lambda device: 20 * 10**6)
    monkeypatch.setattr(refine, "best_projection", lambda *_: pytest.fail("a curve was fitted"))
    with pytest.raises(ValueError, match=r"64 points needs \d+ MB .* but 20 MB is available"):
        edit(model, x, 64)
    assert_unchanged(model, original, parameters)


@pytest.mark.parametrize("options", [{}, {"kernel": "cauchy"}, {"learn_kernel": True}], ids=str)
def test_new_points_go_where_the_data_is_and_learn_its_detail(options):
    layer, x = kg.GPLinear(1, 1, dtype=torch.float64, **options), 0.3 + 0.25 * torch.rand(400, 1)
    x, y = x.double(), torch.sin(100 * x).double()
    for count in (12, 24, 48):
        assert kg.refine(layer, x, count).change < 0.01
    assert ((layer.control_x >= x.min()) & (layer.control_x <= x.max())).sum() >= 42

    groups = kg.parameter_groups(layer, 1.0, positions=False)
    optimizer, positions = torch.optim.LBFGS(groups, max_iter=60), layer.control_x.detach().clone()

    def loss():
        optimizer.zero_grad()
        value = nn.functional.mse_loss(layer(x), y)
        value.backward()
        return value

    optimizer.step(loss)
    assert loss() < 1e-3
    assert torch.equal(layer.control_x, positions)
