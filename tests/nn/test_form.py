"""A state carries its layer's kernel, ties, mean, gain and base."""

import copy
import itertools

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import kstgp_fast as kg
from kstgp_fast.nn.form import is_form_key

from ..support.layers import ByFormula, assert_all_close, roughened, step

LAYERS = {
    "linear": lambda **options: kg.GPLinear(4, 3, **options),
    "conv": lambda **options: kg.GPConv1d(2, 3, 2, **options),
    "activation": lambda **options: kg.GPActivation(4, groups=2, **options),
}
# Each option has two values, so one of them differs from the default.
OF_ALL = {"kernel": ("fitted", "cauchy"), "mean": ("linear", "zero")}
OF_SUMS = {**OF_ALL, "tied": (False, True), "gain": (0.5, -1.25e-3)}
OPTIONS = {
    "linear": OF_SUMS,
    "conv": OF_SUMS,
    "activation": {**OF_ALL, "base": (None, "gelu_tanh")},
}
each_option = pytest.mark.parametrize(
    ("kind", "option"), [(kind, option) for kind in LAYERS for option in OPTIONS[kind]]
)


def rows():
    return torch.randn(5, 2, 4)


def weighted_sum(state):
    return {key: (3 * value + 4 * value) / 7 for key, value in state.items()}


@pytest.mark.parametrize("learn_kernel", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_default_layer_follows_every_form_with_the_same_parameters(kind, learn_kernel):
    layer, x = LAYERS[kind](learn_kernel=learn_kernel), rows()
    held = layer.control_x, layer.control_y
    for values in itertools.product(*OPTIONS[kind].values()):
        options = dict(zip(OPTIONS[kind], values, strict=True))
        saved = roughened(LAYERS[kind](**options, learn_kernel=learn_kernel))
        alive = layer(x)  # Its graph remembers the parameters' old shapes.
        layer.load_state_dict(load(save(weighted_sum(saved.state_dict()))))
        assert {option: getattr(layer, option) for option in options} == options
        assert [*layer.state_dict()] == [*saved.state_dict()]
        assert (layer.control_x is held[0], layer.control_y is held[1]) == (True, True)
        assert_all_close(step(layer, x), step(ByFormula(saved), x.double()), 2e-3)
        layer(x).sum().backward()
        del alive


@each_option
def test_a_named_option_refuses_another_and_names_it(kind, option):
    for own, other in itertools.permutations(OPTIONS[kind][option]):
        layer, x = roughened(LAYERS[kind](**{option: own})), rows()
        saved, want = roughened(LAYERS[kind](**{option: other})), layer(x)
        with pytest.raises(ValueError, match=f"{option}="):
            layer.load_state_dict(saved.state_dict(), strict=False)
        assert torch.equal(layer(x), want)


@each_option
def test_a_frozen_layer_follows_or_refuses_alike(kind, option):
    for own, other in itertools.permutations(OPTIONS[kind][option]):
        saved, x = roughened(LAYERS[kind](**{option: other})), rows()
        (default := kg.freeze(LAYERS[kind]())).load_state_dict(kg.freeze(saved).state_dict())
        torch.testing.assert_close(default(x), saved(x))
        # Solved curves hold their mean and gain, and a fitted kernel may have an alpha of 1.
        if option in ("tied", "base") or own == "cauchy":
            with pytest.raises(ValueError, match=f"{option}="):
                kg.freeze(LAYERS[kind](**{option: own})).load_state_dict(default.state_dict())


def test_a_grown_or_edited_network_loads_into_a_new_one_of_its_size():
    grown, x = kg.KSTNetwork(4, repetitions=1), rows()
    grown.grow(7)
    roughened(grown).inner.gain = 0.3
    for fresh in (kg.KSTNetwork(4, repetitions=7), kg.KSTNetwork(4, repetitions=7, device="meta")):
        fresh.load_state_dict(grown.state_dict(), assign=fresh.inner.control_y.is_meta)
        assert torch.equal(fresh(x), grown(x))


def swapped(**options):
    model = nn.Sequential(nn.GELU(), nn.ELU())
    kg.swap(model, [nn.GELU, nn.ELU], **options)
    return model


@pytest.mark.filterwarnings("ignore:no fused base", "ignore:the curve that replaces")
def test_a_default_swap_follows_a_state_without_a_base():
    saved, x = roughened(swapped(base=None)), rows()
    (model := swapped()).load_state_dict(saved.state_dict())
    assert torch.equal(model(x), saved(x))
    for part in (slice(1), slice(1, 2)):
        with pytest.raises(ValueError, match="base="):
            swapped(base="auto")[part].load_state_dict(saved[part].state_dict())


@pytest.mark.filterwarnings("ignore:no fused base")
def test_a_part_of_a_state_is_not_taken_for_one_of_an_earlier_release():
    saved, x = roughened(swapped()), rows()
    entries = [*saved.state_dict().items()]
    splits = [(entries[:cut], entries[cut:]) for cut in range(len(entries))]
    splits += [
        (entries[::2], entries[1::2]),
        ([*saved.named_parameters()], [*saved.named_buffers()]),
    ]
    for parts in splits:
        for order in itertools.permutations(parts):
            model = swapped()
            for part in order:
                model.load_state_dict(dict(part), strict=False)
            assert torch.equal(model(x), saved(x))


def test_states_that_were_merged_or_filtered():
    saved, layer, x = roughened(kg.GPLinear(4, 3, gain=2.0)), kg.GPLinear(4, 3), rows()
    known = {key: value for key, value in saved.state_dict().items() if key in layer.state_dict()}
    with pytest.raises(RuntimeError, match=r"size mismatch for checksum_of.*gain"):
        layer.load_state_dict(known, strict=False)
    layer.load_state_dict(layer.state_dict() | saved.state_dict())
    assert torch.equal(layer(x), saved(x))


def test_a_state_of_another_size_or_a_later_form_changes_nothing():
    layer, x = kg.GPLinear(4, 3), rows()
    want = layer(x)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(kg.GPLinear(5, 3, mean="zero").state_dict())
    assert (layer.mean, layer.gain) == ("linear", 0.5)
    later = {k: v for k, v in layer.state_dict().items() if not is_form_key(k)}
    with pytest.raises(ValueError, match="needs a later kstgp_fast"):
        layer.load_state_dict(later | {"form__kernel_matern": torch.zeros(1)})
    assert torch.equal(layer(x), want)


@pytest.mark.parametrize("learn_kernel", [False, True])
def test_a_default_cauchy_layer_becomes_fitted_with_another_alpha(learn_kernel):
    layer, x = kg.GPNetwork([4, 3], learn_kernel=learn_kernel).layers[0], rows()
    layer.load_state_dict(
        kg.GPLinear(4, 3, kernel="cauchy", tied=False, learn_kernel=learn_kernel).state_dict()
    )
    by_assignment = copy.deepcopy(layer)
    layer.set_kernel(layer.lengthscale, 1, layer.noise)
    assert layer.kernel == "cauchy"
    layer.set_kernel(layer.lengthscale, torch.tensor(3.0), layer.noise)
    by_assignment.alpha = torch.tensor(3.0)
    for each in (layer, by_assignment):
        assert each.kernel == "fitted"
        torch.testing.assert_close(each.alpha, torch.full((3, 4), 3.0))
        assert_all_close([each(x)], [ByFormula(layer)(x.double())], 2e-5)


@pytest.mark.slow
def test_a_loader_that_fills_tensors_in_place_refuses_another_form(tmp_path):
    import accelerate

    torch.save(nn.Sequential(kg.GPActivation(4, base="relu")).state_dict(), tmp_path / "m.bin")
    with accelerate.init_empty_weights():
        empty = nn.Sequential(kg.GPActivation(4))
    with pytest.raises(ValueError, match=r"checksum_of.*base"):
        accelerate.load_checkpoint_and_dispatch(empty, str(tmp_path / "m.bin"), {"": "cpu"})
