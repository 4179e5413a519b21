"""Explanations in a table's own columns: effects, categories, missing values and Pipelines."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.sklearn import KSTGPRegressor

from ..support import tables

TABLE, Y = tables.mixed()


def estimator(epochs=20):
    return KSTGPRegressor(
        repetitions=1, epochs=epochs, smoothness=0, weight_decay=0, random_state=0
    )


@pytest.fixture(scope="module", params=["estimator", "pipeline"])
def model(request):
    if request.param == "estimator":
        return estimator().fit(TABLE, Y)
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["income", "dose"]),
        (OneHotEncoder(), ["hue", "smoker"]),
    )
    return make_pipeline(steps, estimator()).fit(TABLE, Y)


def test_an_effect_is_its_definition():
    network = kg.KSTNetwork(2, init=kg.CurveInit(scale=0.7), dtype=torch.float64)
    data = torch.rand(30, 2, dtype=torch.float64)
    effect = Explainer(network, data).effect(1, resolution=4)

    rows = data.repeat(4, 1, 1)
    rows[..., 1] = torch.tensor(effect.values)[:, None]
    scores = network(rows)[..., 0].detach().numpy()
    changes = scores - effect.shares @ scores
    want = [changes.mean(1), *np.quantile(changes, [0.1, 0.9], axis=1)]
    np.testing.assert_allclose([effect.mean, effect.low, effect.high], want, atol=1e-9)


def test_effects_and_importance_are_in_the_users_columns(model):
    explainer = Explainer(model, TABLE)
    assert explainer.feature_importance().names == list(TABLE)
    assert explainer.feature_importance().order[0] == 0
    hue, dose = explainer.effect("hue"), explainer.effect("dose")
    assert hue.values.tolist() == list(tables.HUES)
    np.testing.assert_allclose(hue.mean - hue.mean[2], list(tables.HUES.values()), atol=0.2)
    (gap,) = dose.levels
    assert (gap.label, gap.share) == ("missing", TABLE["dose"].isna().mean())
    assert dose.shares.sum() + gap.share == pytest.approx(1)
    np.testing.assert_allclose(
        dose.mean - gap.mean, np.sin(dose.values / 10) - tables.GAP, atol=0.4
    )
    assert "missing" in str(dose)

    row = TABLE[TABLE["dose"].isna()][:1]
    trace = explainer.trace(row)
    np.testing.assert_allclose(trace.score, model.predict(row))
    np.testing.assert_allclose(trace.inner.sum(1), trace.unit_inputs)
    assert f"hue = {row['hue'].item()}" in str(trace)


@pytest.mark.slow
def test_counterfactuals_switch_to_valid_categories_and_keep_gaps(model):
    rows = TABLE[(TABLE["hue"] == "blue") & ~TABLE["smoker"]].sort_values("dose").iloc[[0, -1]]
    explainer, goal = Explainer(model, TABLE), model.predict(rows) + 4.4
    result = explainer.counterfactuals(rows, score=goal, locked="income", tries=2)
    changed = pd.DataFrame(result.rows, columns=TABLE.columns).astype(TABLE.dtypes)
    assert changed["hue"].tolist() == ["green", "green"]
    assert changed["dose"].isna().tolist() == [False, True]
    assert (model.predict(changed) >= goal - 1e-9).all()
    assert result.describe(1) == "hue: blue -> green; smoker: False -> True"
    assert result.distance[1] == pytest.approx(2**0.5)
    with pytest.raises(ValueError, match="categorical feature has no bounds"):
        explainer.counterfactuals(rows, score=0, bounds={"hue": (0, 1)})


def test_a_column_of_grades_keeps_its_values():
    X = np.column_stack([np.arange(60) % 4 + 1, np.linspace(0, 1, 60)])
    explainer = Explainer(KSTGPRegressor(epochs=1).fit(X, X.sum(1)), X)
    assert explainer.effect(0).values.tolist() == [1, 2, 3, 4]
    result = explainer.counterfactuals([1, 0], score=3.1, tries=2)
    np.testing.assert_allclose(result.rows, [[3, 0.1]], atol=1e-3)


def test_the_formula_and_the_report_take_every_kind_of_column(tmp_path):
    table = TABLE.assign(dose=TABLE["dose"].mask(TABLE.index < 20, -1000))
    model = estimator(epochs=2).fit(table, Y)
    explainer = Explainer(model, table)
    formula, rows = explainer.formula(), table[:60].replace({"hue": {"red": "new"}})
    np.testing.assert_allclose(formula.evaluate(rows)[:, 0], model.predict(rows), rtol=1e-9)
    assert r"[\text{hue} = \text{green}]" in formula.latex()
    assert [level.label for level in explainer.effect("dose").levels] == ["-1000", "missing"]
    page = explainer.report(tmp_path / "report.html", rows=table[:1]).read_text(encoding="utf-8")
    assert "dose = -1000" in page


def test_a_pipeline_that_mixes_columns_is_explained_after_its_steps():
    X = np.random.default_rng(0).normal(size=(50, 3))
    model = make_pipeline(PCA(2), estimator(epochs=2)).fit(X, X[:, 0])
    with pytest.warns(UserWarning, match="mixes columns"):
        explainer = Explainer(model, X)
    assert explainer.feature_importance().names == ["pca0", "pca1"]
    np.testing.assert_allclose(explainer.trace(X[0]).score, model.predict(X[:1]))


def test_the_closed_form_finds_columns_by_name():
    model = estimator(2).fit(TABLE, Y)
    values = Explainer(model, TABLE).formula().evaluate(TABLE.iloc[:, ::-1])
    np.testing.assert_allclose(values[:, 0], model.predict(TABLE), atol=1e-8)


def test_a_report_of_a_file_without_a_header_tells_names_from_values(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).uniform(0, 1, (60, 2)), columns=[7, 9])
    model = KSTGPRegressor(epochs=2, random_state=0).fit(table, 2 * table[7])
    explainer = Explainer(model, table)
    assert [each.form for each in explainer.named_curves()] == ["line", "constant", "line"]
    page = explainer.report(tmp_path / "report.html").read_text()
    assert "<td>column 7 to unit 1</td>" in page
    assert "*x7 - " in page
    assert "validation prefers the linear fit" in page
