"""torch.fx takes each layer as one node."""

import pickle

import pytest
import torch
from torch import fx, nn

import kstgp_fast as kg

from ..support.layers import assert_all_close, roughened, step


def every_kind():
    model = nn.Sequential(
        kg.GPConv1d(2, 3, 2, kernel="cauchy", tied=False),
        kg.GPActivation(3, dim=1, base="relu", inplace=True),
        nn.ELU(),
        kg.GPNetwork([3, 4, 3]),
        kg.KSTNetwork(3, 3),
        kg.KSTNetwork(3, 2, repetitions=3, block_size=2),
    )
    with pytest.warns(RuntimeWarning, match="second pass"):
        kg.swap(model, nn.ELU)
    return roughened(model)


@pytest.mark.parametrize("prepare", [lambda model: model, kg.freeze, kg.exportable])
def test_the_layers_are_leaves(prepare):
    model, x = prepare(every_kind()), torch.randn(5, 2, 4)
    traced = fx.symbolic_trace(model)
    called = [node.target for node in traced.graph.find_nodes(op="call_module")]
    assert called[:2] + called[4:8] == ["0", "1", "3.layers.0", "3.layers.1", "4.inner", "4.outer"]
    assert_all_close(step(traced, x)[:2], step(model, x)[:2], 0)
    assert torch.equal(pickle.loads(pickle.dumps(traced))(x), model(x))


def test_a_layer_on_its_own_shares_its_parameters_with_the_graph():
    layer, x = kg.GPLinear(4, 2), torch.randn(5, 4)
    keys, traced = [*layer.state_dict()], fx.symbolic_trace(layer)
    assert torch.equal(roughened(layer)(x), traced(x))
    assert [*layer.state_dict()] == keys


def test_a_hook_never_runs_twice():
    model = nn.Sequential(kg.GPLinear(4, 2))
    model[0].register_forward_hook(lambda _, args, y: 2 * y)
    with pytest.raises(RuntimeError, match="hooks of 0 twice"):
        fx.symbolic_trace(model)


@pytest.mark.filterwarnings("ignore")
def test_the_rest_of_a_model_can_be_quantised():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model = nn.Sequential(nn.Linear(4, 8), kg.GPActivation(8), kg.GPLinear(8, 2)).eval()
    x = torch.randn(200, 4)
    observed = quantize_fx.prepare_fx(model, get_default_qconfig_mapping(), (x,))
    observed(x)
    quantised = quantize_fx.convert_fx(observed)
    assert "quantize_per_tensor" in quantised.code
    assert_all_close([quantised(x)], [model(x)], 0.05)
