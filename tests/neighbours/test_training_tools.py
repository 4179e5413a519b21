"""The layers with the real packages that people train with."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.utils.flop_counter import FlopCounterMode

import kstgp_fast as kg

from ..support.layers import assert_all_close, roughened


def model_of(**options):
    return nn.Sequential(
        kg.GPConv1d(2, 3, 2, **options),
        kg.GPActivation(3, dim=1, base="silu", **options),
        nn.Flatten(),
        kg.GPLinear(9, 4, tied=True, **options),
        kg.GPLinear(4, 2, **options),
    )


def test_a_part_of_a_state_dict_can_be_set():
    model, values = model_of(), torch.randn(2, 4, 6)
    want = copy.deepcopy(model.state_dict()) | {"4.control_y": values}
    set_model_state_dict(model, {"4.control_y": values}, options=StateDictOptions(strict=False))
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)


def test_federated_averaging_of_the_parameters_alone():
    server, client, x = model_of(kernel="cauchy"), model_of(kernel="cauchy"), torch.randn(5, 2, 4)
    assert not torch.allclose(server(x), roughened(client)(x))
    for own, received in zip(server.parameters(), client.parameters(), strict=True):
        own.data.copy_(received)
    assert torch.equal(server(x), client(x))


@pytest.mark.slow
@pytest.mark.parametrize("device_map", [{"": "cpu"}, {"0": "disk", **dict.fromkeys("1234", "cpu")}])
def test_accelerate_loads_and_dispatches(device_map, tmp_path):
    import accelerate

    model, x = roughened(model_of()), torch.randn(5, 2, 4)
    torch.save(model.state_dict(), path := tmp_path / "model.bin")
    with accelerate.init_empty_weights():
        empty = model_of()
    loaded = accelerate.load_checkpoint_and_dispatch(
        empty, str(path), device_map, offload_folder=tmp_path / "offloaded"
    )
    assert {type(parameter) for parameter in loaded[4].parameters()} == {nn.Parameter}
    for _ in range(2):
        assert torch.equal(loaded(x), model(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
@pytest.mark.parametrize("options", [{"kernel": "cauchy"}, {"learn_kernel": True}])
def test_opacus_gets_the_gradients_of_a_loop_over_rows(options):
    import opacus

    model, x = roughened(model_of(**options)), torch.randn(6, 2, 4)
    rows = [torch.autograd.grad(model(row[None]).sin().sum(), model.parameters()) for row in x]
    state, trained = copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(NotImplementedError, match="buffers"):
        opacus.GradSampleModule(model)
    kg.prepare_for_opacus(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.load_state_dict(state)
    assert list(model.buffers()) == []
    private, optimizer, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(kg.parameter_groups(model, 0.1)),
        data_loader=torch.utils.data.DataLoader(x, 3),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    private(x).sin().sum(1).mean().backward()
    want = [torch.stack(each) for each in zip(*rows, strict=True)]
    assert_all_close([parameter.grad_sample for parameter in trained], want, 2e-4)
    optimizer.step()
    constants = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    assert constants
    assert all(torch.equal(tensor, state[name]) for name, tensor in constants.items())
    optimizer.zero_grad()
    private(x[:0]).sum().backward()
    assert {len(parameter.grad_sample) for parameter in trained} == {0}


def flops(layer, x, backward=False):
    with FlopCounterMode(display=False) as counter:
        y = layer(x.requires_grad_(backward))
        if backward:
            y.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("build", "shape", "want"),
    [
        (lambda: kg.GPLinear(3, 2, tied=False), (5, 3), 5 * 3 * 2 * 46),
        (lambda: kg.GPLinear(3, 2, tied=True), (5, 3), 5 * 3 * 6 * 21 + 2 * 5 * 18 * 2),
        (lambda: kg.GPActivation(3, 4), (2, 5, 3), 30 * 32),
        (lambda: kg.GPConv3d(4, 2, 2, groups=2, tied=False), (1, 4, 3, 3, 3), 8 * 16 * 2 * 46),
    ],
)
def test_the_flop_counter_sees_the_work(build, shape, want):
    layer, x = build(), torch.randn(shape)
    assert flops(layer, x) == flops(kg.freeze(layer), x) == want
    assert (
        flops(layer, x, backward=True)
        == flops(layer.to("meta"), x.detach().to("meta"), True)
        == 3 * want
    )
