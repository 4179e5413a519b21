"""A scaling keeps every row that it was fitted to apart from the others."""

import numpy as np
import pytest

from kstgp_fast.data.distributions import fit_scalings
from kstgp_fast.data.encoding import Encoding

GENERATOR = np.random.default_rng(0)
USUAL = GENERATOR.normal(10, 1, 920)
FAR = {
    "a cluster": GENERATOR.uniform(200, 1000, 80),
    "a narrow cluster": GENERATOR.uniform(1e9, 1e9 + 50, 80),
    "a large cluster": GENERATOR.uniform(-1e6, -1e6 + 50, 400),
    "both sides": GENERATOR.choice([-1, 1], 60) * GENERATOR.uniform(100, 200, 60),
    "a long tail": 10 + GENERATOR.pareto(0.4, 90),
    "strays": np.array([-1e300, 19, 40, 1e12]),
    "just outside": np.array([17.5]),
}


@pytest.mark.parametrize("may_squeeze", [True, False])
@pytest.mark.parametrize("sign", [0, 1])
@pytest.mark.parametrize("name", FAR)
def test_no_row_is_clipped(name, sign, may_squeeze):
    rows = np.sort(np.r_[USUAL, FAR[name]])[:, None]
    counts, signs = np.ones(len(rows)), np.array([sign])
    for scaling in fit_scalings(rows, counts, Encoding({}), signs, may_squeeze=may_squeeze):
        inputs = scaling.inputs(rows)
        assert abs(scaling.unclipped(rows)).max() <= scaling.limit[0] * (1 + 1e-12)
        assert (np.diff(inputs[:, 0]) > 0).all()
        np.testing.assert_allclose(scaling.undo(inputs), rows, rtol=1e-6)


@pytest.mark.parametrize("name", ["a cluster", "a narrow cluster", "a large cluster"])
def test_both_clusters_get_room_for_a_curve(name):
    rows = np.r_[USUAL, FAR[name]][:, None]
    curved, _ = fit_scalings(rows, np.ones(len(rows)), Encoding({}), np.zeros(1), may_squeeze=True)
    for part in np.split(curved.inputs(rows), [len(USUAL)]):
        assert np.ptp(part) > 0.3
        assert abs(part).max() < 1.001
