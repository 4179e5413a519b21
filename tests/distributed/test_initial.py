import pytest
import torch

import kstgp_fast as kg
from kstgp_fast.distributed import initial
from kstgp_fast.nn.network.units import unit_dim


@pytest.mark.parametrize("draw_elements", [1 << 11, 1 << 18])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("side", [0, 1])
def test_units_are_drawn_in_parts_and_like_a_layers(tied, side, draw_elements, monkeypatch):
    monkeypatch.setattr(initial, "_DRAW_ELEMENTS", draw_elements)
    layer = kg.GPLinear(500, 40, 4, domain=(1, 3), tied=tied, init=kg.CurveInit(0.3, 0.5, "random"))
    units = (40, 500)[side]
    whole, *parts = (
        initial.draw_units(layer, side, own, 5, torch.device("cpu"))
        for own in (range(units), range(17), range(17, units), range(units, units))
    )
    for name, full in whole.items():
        pieces = [part[name] for part in parts]
        if (dim := unit_dim(layer, side, name)) is not None:
            pieces = [torch.cat(pieces, dim)]
        assert all(torch.equal(full, piece) for piece in pieces)
    assert len(whole["control_y"].unique(dim=side).unbind(side)) == units
    for name in ("control_x", "control_y", "lengthscale"):
        got, want = whole[name], getattr(layer, name)
        assert got.shape == want.shape
        assert got.abs().mean().item() == pytest.approx(want.abs().mean().item(), rel=0.2)
