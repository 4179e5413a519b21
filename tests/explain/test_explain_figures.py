import html
import itertools
import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.text import Text

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.explain.repetitions import Tradeoff
from kstgp_fast.sklearn import KSTGPClassifier, KSTGPRegressor

NAMES = [r"$\bad{$ 5%_^~", "<b>x</b> & y", "a long name " * 9, "time", "tiny", "constant"]
TRADEOFF = Tradeoff("accuracy", [0, 1], [7, 14], np.array([[0.9], [1]]), np.array([[0.8], [0.9]]))


@pytest.fixture(autouse=True)
def _no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def awkward():
    values = np.random.default_rng(0).uniform(-1, 1, (60, 6))
    table = pd.DataFrame(values * [1, 3e4, 1, 50, 2e-5, 0] + [0, 0, 0, 1.7e9, 0, 5], columns=NAMES)
    model = KSTGPRegressor(repetitions=1, epochs=3, random_state=0)
    y = 1e9 + 1e7 * values.sum(1)
    return Explainer(model.fit(table, y, X_val=table[:9], y_val=y[:9]), table)


def visible_texts(figure):
    """Each drawn text and its box. An axis also holds labels that it does not draw."""
    drawn, draw = [], Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            drawn.append((text.get_text(), text.get_window_extent(renderer)))
        draw(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record)
        figure.canvas.draw()
    return drawn


def assert_readable(figure):
    texts = visible_texts(figure)
    assert len(texts) > 5
    for text, box in texts:
        assert figure.bbox.contains(*box.p0), text
        assert figure.bbox.contains(*box.p1), text
    for (one, box), (other, other_box) in itertools.combinations(texts, 2):
        assert not box.overlaps(other_box), (one, other)
    return [text for text, _ in texts]


def test_no_text_overlaps_or_is_clipped(awkward):
    assert NAMES[0] in assert_readable(awkward.plot_network())
    assert NAMES[0] in assert_readable(awkward.plot_importance())
    assert NAMES[0] in assert_readable(awkward.plot_effects())
    assert "held-out rows" in assert_readable(awkward.plot_learning())
    assert "R = 1\n14 curves" in assert_readable(TRADEOFF.plot())


def test_a_large_network_shows_its_most_important_parts_and_says_so():
    data = np.random.default_rng(0).uniform(-1, 1, (30, 9))
    explainer = Explainer(kg.KSTNetwork(9, 3, repetitions=4), data, classes=["$a$", "b", "c"])
    texts = assert_readable(explainer.plot_network(output=1, max_features=2, max_units=1))
    features = set(explainer.feature_importance().names) & set(texts)
    assert features == set(list(explainer.feature_importance().ranking())[:2])
    assert next(iter(explainer.unit_importance(1).ranking())) in texts
    note = "2 most important of 9 features, the 1 most important of 5 units, 1 of 3 outputs"
    assert any(note in text for text in texts)
    texts = assert_readable(explainer.plot_importance(max_bars=5))
    assert {"Features: the 5 most important of 9", "Units"} <= set(texts)


def test_the_marks_are_the_traced_row():
    data = np.random.default_rng(0).uniform(-1, 1, (30, 1))
    explainer, row = Explainer(kg.KSTNetwork(1, repetitions=0), data), [2.5]
    trace, (inner, outer, _) = explainer.trace(row), explainer.plot_network(row).axes
    np.testing.assert_allclose(inner.lines[-1].get_xydata(), [[2.5, trace.inner[0, 0]]])
    np.testing.assert_allclose(
        outer.lines[-1].get_xydata(), [[*trace.unit_inputs, *trace.outer[0]]]
    )
    assert inner.get_xlim()[1] > 2.5
    with pytest.raises(ValueError, match="no record of its training"):
        explainer.plot_learning()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_self_contained_and_names_stay_text(awkward, tmp_path):
    path = awkward.report(tmp_path / "report.html", title="<i>é</i>", tradeoff=TRADEOFF)
    page = Page(path)
    assert page.tags.count("svg") == 7
    assert not {"script", "link", "b", "i"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {*NAMES, "<i>é</i>", "Reverse analysis"} <= set(page.texts)
    assert (
        sorted(order := ["Effects", "Importance", "Pairs", "The network"], key=page.texts.index)
        == order
    )
    assert pyplot.get_fignums() == []
    latex = html.unescape(re.search(r"(?s)<pre>(.*)</pre>", path.read_text(encoding="utf-8"))[1])
    assert r"\text{\$\textbackslash{}bad\{\$ 5\%\_\textasciicircum{}\textasciitilde{}}" in latex
    assert r"x\textless{}/b\textgreater{} \& y" in latex


def test_a_report_on_one_row_of_a_classifier(tmp_path):
    model = KSTGPClassifier(repetitions=0, epochs=1).fit([[0], [1], [2]], ["<b>", "b", "c"])
    page = Page(Explainer(model, [[1]]).report(tmp_path / "report.html"))
    assert "No change was found that reaches the target within the bounds." in page.texts
    assert "b" not in page.tags


def test_a_lone_surrogate_is_spelled_out_wherever_a_name_is_shown(tmp_path):
    name, shown = "caf\udce9", r"caf\udce9"
    data = np.random.default_rng(0).uniform(-1, 1, (20, 1))
    network = kg.KSTNetwork(1, repetitions=0, dtype=torch.float64)
    explainer = Explainer(network, data, feature_names=[name], classes=[name, f"{name}s"])
    page = Page(explainer.report(tmp_path / "report.html", title=f"On {name}"))
    assert {shown, f"On {shown}"} <= set(page.texts)
    for figure in (explainer.plot_network(), explainer.plot_importance()):
        assert shown in dict(visible_texts(figure))
    scores = network(torch.from_numpy(data)).detach().numpy()
    changes = explainer.counterfactuals(data[:2], score=np.median(scores))
    for result in (explainer.feature_importance(), explainer.trace({name: 0.5}), changes):
        assert shown.encode() in str(result).encode()
    formula = explainer.formula()
    assert rb"caf\textbackslash{}udce9" in formula.latex().encode()
    np.testing.assert_allclose(formula.evaluate(data), scores, atol=1e-9)
