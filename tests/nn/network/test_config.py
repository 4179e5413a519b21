import json

import pytest
import torch

import kstgp_fast as kg


def edited_network():
    network = kg.KSTNetwork(3, 2, repetitions=4)
    init = kg.CurveInit(0.2, 0.3, "random")
    network.inner = kg.GPLinear(2, 3, 4, domain=(0, 5), tied=True, gain=0.7, init=init)
    network.outer = kg.GPLinear(3, 2, 9, bias=False, mean="zero", learn_kernel=True, method="exact")
    return network


@pytest.mark.parametrize("build", [edited_network, lambda: kg.KSTNetwork.paper(2)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_config_rebuilds_the_live_layers(build, device):
    network = build().double()
    config = json.loads(json.dumps(network.config()))
    rebuilt = kg.KSTNetwork.from_config(config, device=device, dtype=torch.float64)
    assert rebuilt.config() == config == network.config()
    assert repr(rebuilt) == repr(network)
    assert rebuilt.inner.init == network.inner.init
    assert rebuilt.inner.control_y.device.type == device
    rebuilt.load_state_dict(network.state_dict(), assign=device == "meta")
    x = torch.randn(7, 2, dtype=torch.float64)
    assert torch.equal(rebuilt(x), network(x))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c.pop("outer"), "config lacks the keys .'outer'"),
        (lambda c: c.update(middle={}), "unknown keys .'middle'"),
        (lambda c: c.update(inner=[]), "'inner'. must be a dict"),
        (lambda c: c["inner"].pop("gain"), "lacks the keys .'gain'"),
        (lambda c: c["inner"].update(gain=None), "gain must be a number"),
        (lambda c: c["inner"].update(tied="false"), "tied must be true or false"),
        (lambda c: c["outer"].update(num_points=65), "'outer'.: num_points must be from 1 to 64"),
        (lambda c: c["outer"].update(domain=[1, 0]), "low < high"),
        (lambda c: c["outer"].update(in_features=3), "2 inner outputs, but 3 outer inputs"),
        (lambda c: c["outer"]["init"].update(points="even"), "points must be one of"),
    ],
)
def test_a_malformed_config_is_refused(damage, message):
    config = kg.KSTNetwork(2, device="meta").config()
    damage(config)
    with pytest.raises((TypeError, ValueError), match=message):
        kg.KSTNetwork.from_config(config)
