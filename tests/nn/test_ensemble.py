"""An Ensemble, and the members' axis that vmap and grouped convolutions take too."""

import copy
import pickle
from unittest import mock

import onnxruntime
import pytest
import torch
from torch import func, nn

import kstgp_fast as kg
from kstgp_fast.backends import backend_for, members

from ..support.layers import assert_all_close, formula, only_on_kernels, roughened, step


def mixed():
    sample = torch.randn(50, 3).exp() - 1
    return nn.Sequential(
        kg.Scaler(sample),
        kg.GPLinear(3, 4),
        kg.GPActivation(4, groups=2, base="silu"),
        nn.Linear(4, 5),
        kg.GPActivation(1, base="tanh"),
        nn.Softmax(0),
        kg.GPNetwork([5, 2]),
    )


MODELS = {
    "own points": lambda: kg.GPNetwork([3, 4, 17, 1]),
    "tied": lambda: kg.GPNetwork([3, 4, 2], tied=True),
    "paper": lambda: kg.KSTNetwork.paper(3, 2, repetitions=2),
    "learned": lambda: kg.GPNetwork([3, 4, 2], learn_kernel=True),
    "learned and tied": lambda: kg.GPLinear(3, 2, learn_kernel=True),
    "mixed": mixed,
}


def drawn(name, count=3):
    return [roughened(MODELS[name]()) for _ in range(count)]


def gradient_of_member(ensemble, grads, index):
    holder = copy.deepcopy(ensemble)
    with torch.no_grad():
        for parameter, grad in zip(holder.parameters(), grads, strict=True):
            parameter.copy_(grad)
    return list(holder.member(index).parameters())


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_each_member_has_its_own_outputs_and_gradients(route, name, is_shared):
    models, x = drawn(name), torch.randn(*[3] * (not is_shared), 9, 3)
    ensemble = kg.Ensemble(models).to(route.device)
    y, of_x, *grads = step(ensemble, x.to(route.device))
    wanted = [
        step(model, own.double(), lambda x, model=model: formula(model, x))
        for model, own in zip(models, x.expand(3, 9, 3), strict=True)
    ]
    want_y, want_x = (torch.stack([own[k] for own in wanted]) for k in (0, 1))
    assert_all_close([y], [want_y], 2e-5)
    assert_all_close([of_x], [want_x.sum(0) if is_shared else want_x], 2e-4)
    for index, own in enumerate(wanted):
        found = gradient_of_member(ensemble, grads, index)
        assert_all_close(found, own[2:], 2e-3 if "learned" in name else 2e-4)


@pytest.mark.parametrize("most", [1, 250])
@pytest.mark.parametrize("name", ["own points", "tied"])
def test_members_that_do_not_fit_together_give_the_same(route, name, most, monkeypatch):
    ensemble, x = kg.Ensemble(drawn(name, 5)).to(route.device), torch.randn(7, 3).to(route.device)
    want = step(ensemble, x)
    monkeypatch.setattr(members, "MOST_ELEMENTS", most)
    assert_all_close(step(ensemble, x), want, 1e-4)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("options", [{"method": "exact"}, {"method": "table"}, {"tied": True}])
def test_threads_share_members(cpu_route, options, threads):
    models, x = (
        [roughened(kg.GPLinear(8, 16, **options)) for _ in range(7)],
        torch.randn(300, 8),
    )
    torch.set_num_threads(threads)
    y, of_x, *_ = step(kg.Ensemble(models), x)
    wanted = [step(m, x.double(), lambda x, m=m: formula(m, x)) for m in models]
    assert_all_close(
        [y, of_x], [torch.stack([w[0] for w in wanted]), sum(w[1] for w in wanted)], 2e-4
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_member_with_nan_spoils_no_other(route, name):
    models, x = drawn(name), torch.randn(40, 3, device=route.device)
    want = step(kg.Ensemble(models).to(route.device), x)[0]
    with torch.no_grad():
        for parameter in models[1].parameters():
            parameter.fill_(torch.nan)
    ensemble = kg.Ensemble(models).to(route.device)
    y, _, *grads = step(ensemble, x)
    assert y[1].isnan().all()
    assert_all_close([y[::2]], [want[::2]], 2e-5)
    for index in (0, 2):
        assert all(grad.isfinite().all() for grad in gradient_of_member(ensemble, grads, index))


def calls_of_the_kernels(run):
    backend = backend_for(torch.device("cpu"))
    names = ("launch_evaluate", "_team", "_tied_call", "whole_pass")
    spies = {name: mock.Mock(wraps=getattr(backend, name)) for name in names}
    with only_on_kernels(), mock.patch.multiple(backend, **spies):
        run()
    return sum(spy.call_count for spy in spies.values())


def stacked(models):
    state = func.stack_module_state(models)
    return state, lambda parameters, buffers, x: func.functional_call(
        models[0], (parameters, buffers), x
    )


@pytest.mark.parametrize("tied", [False, True])
def test_more_members_take_no_more_calls(tied):
    def calls(count):
        models = [
            nn.Sequential(kg.GPLinear(3, 4, tied=tied), kg.GPActivation(4)) for _ in range(count)
        ]
        (state, call), x = stacked(models), torch.randn(8, 3)
        loss = func.grad(lambda *given: call(*given).sum())
        conv = kg.GPConv2d(count, 2 * count, 2, groups=count, tied=tied)
        runs = [
            lambda: kg.Ensemble(models)(x).sum().backward(),
            lambda: func.vmap(call, (0, 0, None))(*state, x).sum().backward(),
            lambda: func.vmap(loss, (0, 0, None))(*state, x),
            lambda: conv(torch.randn(2, count, 3, 3)).sum().backward(),
        ]
        return [*map(calls_of_the_kernels, runs)]

    assert calls(2) == calls(9)


@pytest.mark.parametrize("name", ["own points", "tied", "learned"])
def test_vmap_over_parameters(route, name):
    models, x = [m.to(route.device) for m in drawn(name)], torch.randn(3, 2, 5, 3)
    state, call = stacked(models)
    loss = func.grad_and_value(lambda *given: call(*given).sin().sum())
    grads, _ = func.vmap(loss)(*state, x.to(route.device))
    y = func.vmap(call)(*state, x.to(route.device))
    outside = torch.autograd.grad(y.sin().sum(), [*state[0].values()])
    for index, model in enumerate(models):
        want_y, _, *want = step(model, x[index].double(), lambda x, m=model: formula(m, x))
        for found in (grads.values(), outside):
            assert_all_close(
                [y[index], *(t[index] for t in found)],
                [want_y, *want],
                2e-3 if name == "learned" else 2e-4,
            )


@pytest.mark.parametrize("name", ["own points", "tied"])
def test_second_derivatives_and_transforms(name):
    models, x = [model.double() for model in drawn(name)], torch.randn(2, 3, dtype=torch.float64)
    ensemble = kg.Ensemble(models)

    def by_formula(x):
        return torch.stack([formula(model, x) for model in models])

    def results(function):
        return func.hessian(lambda x: function(x).sin().sum())(x), func.vmap(function)(
            torch.stack([x, -x])
        )

    assert_all_close(results(ensemble), results(by_formula), 1e-8)


def test_members_train_as_they_do_alone():
    models, x = [m.double() for m in drawn("mixed")], torch.randn(20, 3, dtype=torch.float64)
    ensemble, y = kg.Ensemble(models), x[:, :2].sin()
    for model in (ensemble, *models):
        optimizer = torch.optim.AdamW(kg.parameter_groups(model, 0.03, weight_decay=0.1))
        for _ in range(5):
            optimizer.zero_grad()
            (model(x) - y).square().sum().backward()
            optimizer.step()
    for index, model in enumerate(models):
        member = ensemble.member(index)
        assert repr(member) == repr(model)
        assert_all_close([member(x), *member.parameters()], [model(x), *model.parameters()], 1e-6)


@pytest.mark.parametrize("name", ["own points", "paper", "learned and tied"])
def test_a_member_is_a_copy_that_can_be_saved_and_frozen(name, tmp_path):
    ensemble, x = kg.Ensemble(drawn(name)), torch.randn(6, 3)
    member, want = ensemble.member(-1), ensemble(x).detach()
    kg.save(member, tmp_path / "member.npz")
    assert_all_close(
        [kg.load(tmp_path / "member.npz")(x), kg.freeze(member)(x)], [want[2]] * 2, 2e-5
    )
    roughened(member)
    assert torch.equal(ensemble(x), want)


@pytest.mark.parametrize("name", ["own points", "tied", "mixed"])
def test_the_whole_ensemble_is_stored_frozen_exported_and_refined(name):
    ensemble, x = kg.Ensemble(drawn(name)), torch.rand(200, 3)
    (loaded := kg.Ensemble(drawn(name))).load_state_dict(ensemble.state_dict())
    frozen, want = kg.freeze(ensemble), ensemble(x)
    exported = [torch.export.export(model, (x,)).module() for model in (ensemble, frozen)]
    copies = [loaded, pickle.loads(pickle.dumps(ensemble)), frozen, *exported]
    assert_all_close([model(x) for model in copies], [want] * 5, 2e-5)
    with pytest.raises(TypeError, match="take one out, and freeze it"):
        frozen.member(0)
    if name != "mixed":
        assert kg.refine(ensemble, x, 12).change < 0.05
        assert_all_close([ensemble.member(1)(x)], [ensemble(x)[1]], 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own points", "tied"])
def test_it_compiles_and_follows_autocast(name):
    ensemble, x = kg.Ensemble(drawn(name)), torch.randn(6, 3)
    compiled = torch.compile(ensemble, fullgraph=True, backend="aot_eager")
    assert_all_close(step(ensemble, x, compiled), step(ensemble, x), 1e-5)
    with torch.autocast("cpu"):
        y = ensemble(x)
    assert y.dtype == torch.bfloat16
    assert_all_close([y], [ensemble(x)], 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own points", "tied"])
def test_it_goes_to_onnx(name, tmp_path):
    ensemble, x = kg.Ensemble(drawn(name)), torch.randn(6, 3)
    kg.export_onnx(ensemble, x[:4], tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_all_close([torch.from_numpy(y)], [ensemble(x)], 2e-5)


def test_no_rows_one_member_and_a_layer_that_is_used_twice():
    layer, x = kg.GPLinear(3, 3), torch.randn(4, 3)
    ensemble = kg.Ensemble([nn.Sequential(layer, nn.ReLU(inplace=True), layer)])
    assert_all_close([ensemble(x)[0]], [layer(layer(x).relu())], 1e-5)
    assert (member := ensemble.member(0))[0] is member[2]
    for name in MODELS:
        y, *_ = step(kg.Ensemble(drawn(name)), x[:0])
        assert y.shape[:2] == (3, 0)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda: [], "at least one network"),
        (lambda: nn.Sequential(kg.GPLinear(2, 2)), "a list of networks; got a Sequential"),
        (lambda: [kg.GPNetwork([2, 3, 1]), kg.GPNetwork([2, 4, 1])], "in layers.0, the control_x"),
        (lambda: [kg.GPNetwork([2, 3, 1]), kg.GPNetwork([2, 1])], "model 1 has other layers"),
        (lambda: [kg.GPLinear(2, 3), kg.GPLinear(2, 3, mean="zero")], "the mean is linear"),
        (lambda: [nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)], "the settings"),
        (lambda: [nn.Sequential(nn.BatchNorm1d(2))], "cannot hold 0, a BatchNorm1d"),
        (lambda: [kg.GPLinear(2, 3, device="meta")], "on the meta device"),
    ],
)
def test_bad_models_are_refused(models, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kg.Ensemble(models())


def test_bad_rows_are_refused():
    ensemble = kg.Ensemble(drawn("tied"))
    with pytest.raises(ValueError, match=r"or \(3, rows, inputs\); got \(2, 5, 3\)"):
        ensemble(torch.rand(2, 5, 3))
    for name in ("tied", "mixed"):
        with pytest.raises(ValueError, match="x must have 3 features"):
            kg.Ensemble(drawn(name))(torch.rand(5, 9))
