"""The estimators and explanations that users stored with a release give that release's numbers."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import kstgp_fast as kg

from ..support.released import write_tables

pytestmark = pytest.mark.filterwarnings("ignore:.*far outside")
FOLDER = Path(__file__).parents[1] / "support" / "released" / "d56d63e"
EXPECTED = dict(np.load(FOLDER / "tables_expected.npz"))
ROWS = write_tables.inputs()


@pytest.fixture
def stored():
    return pickle.loads(gzip.decompress((FOLDER / "tables.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", EXPECTED)
def test_an_estimator_gives_its_outputs_and_can_be_stored_again(name, stored):
    model = stored["models"][name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        got = write_tables.outputs(each, ROWS[name])
        np.testing.assert_allclose(got, EXPECTED[name], atol=1e-9)


def test_an_estimator_says_that_it_has_no_error_bars(stored, tmp_path):
    model, rows = stored["models"]["regressor"], ROWS["regressor"]
    with pytest.raises(ValueError, match="no error bars: it was fitted by an earlier version"):
        model.predict_interval(rows)
    explainer = kg.explain.Explainer(model, rows)
    assert explainer.effect("income").sd is None
    assert "no error bars" in explainer.report(tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_saved_network_takes_the_estimators_scaling(stored):
    inputs = stored["models"]["regressor"].scaling_.apply(ROWS["regressor"])
    got = kg.load(FOLDER / "tables_network.npz")(torch.from_numpy(inputs))
    np.testing.assert_allclose(got[:, 0].detach(), EXPECTED["regressor"], atol=1e-9)


@pytest.mark.parametrize("name", ["regressor", "pipeline"])
def test_an_explainer_goes_on_explaining(name, stored):
    explainer, rows = stored["explainers"][name], ROWS[name]
    np.testing.assert_allclose(explainer.trace(rows[5:6]).score, EXPECTED[name][5:6], atol=1e-9)
    new = kg.explain.Explainer(stored["models"][name], rows)
    np.testing.assert_allclose(explainer.effect("income").mean, new.effect("income").mean)
    np.testing.assert_allclose(explainer.curves(4).inner.y, new.curves(4).inner.y)


def test_results_read_as_they_did(stored):
    assert [str(result) for result, _ in stored["results"]] == [t for _, t in stored["results"]]
    got = stored["formula"].evaluate(ROWS["regressor"])
    np.testing.assert_allclose(got[:, 0], EXPECTED["regressor"], atol=1e-9)
    want = stored["explainers"]["regressor"].curves(4).inner.y
    np.testing.assert_allclose(stored["curves"].inner.y, want, atol=1e-9)
