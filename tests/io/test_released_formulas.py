"""Results of `find_formula` that users stored with a release open whole, and say the same."""

import dataclasses
import json
import pickle
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

from ..support.released.write_formulas import outputs

FOLDER = Path(__file__).parents[1] / "support" / "released" / "d56d63e"
EXPECTED = json.loads((FOLDER / "formulas.json").read_text())


def stored(name):
    return pickle.loads((FOLDER / "formulas.pickle").read_bytes())[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_result_gives_its_verdict_its_texts_and_its_predictions(name):
    result, want = stored(name), EXPECTED[name]
    for each, later in ((result, {"constants", "rival"}), (result.best, set())):
        assert set(vars(each)) == {field.name for field in dataclasses.fields(each)} - later
    assert (result.constants, result.rival) == ((), None)
    for got in map(outputs, (result, pickle.loads(pickle.dumps(result)))):
        assert got["texts"] == want["texts"]
        np.testing.assert_allclose(got["numbers"], want["numbers"], rtol=1e-12)


def test_a_result_without_a_formula_still_refuses_to_predict_and_can_be_drawn():
    result = stored("not found")
    with pytest.raises(ValueError, match="No formula was found"):
        result.predict(np.ones((2, 3)))
    matplotlib.use("agg")
    assert len(result.plot().axes) == 2
    pyplot.close("all")
