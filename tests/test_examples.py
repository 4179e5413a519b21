"""The examples, and every Python block of the README and the docs."""

import copy
import re
import runpy
import textwrap
from pathlib import Path

import matplotlib
import pytest
import torch

import kstgp_fast as kg

from .support.layers import ByFormula, assert_all_close, roughened

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_read_curves(tmp_path):
    matplotlib.use("Agg")
    assert example("read_curves")(tmp_path / "curves.png") < 0.03
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_swap_digits():
    assert example("swap_digits")() >= 0.965


@pytest.mark.slow
def test_poisson():
    assert example("poisson")(steps=200) < 1e-3


def test_the_poisson_loss_has_the_gradients_of_the_formulas():
    poisson = runpy.run_path(str(ROOT / "examples" / "poisson.py"))
    model = roughened(poisson["network"]())
    precise = copy.deepcopy(model).double()
    formulas = ByFormula(precise)

    def gradients(function, owner, points):
        return torch.autograd.grad(poisson["loss"](function, points), list(owner.parameters()))

    points = 2 * torch.rand(1024, 2) - 1
    want = gradients(formulas, precise, points.double())
    assert_all_close(gradients(model, model, points), want, 2e-4)


def test_transformer():
    assert example("transformer")(steps=100) > 0.7


def test_readable_head():
    assert example("readable_head")(epochs=4) > 0.9


@pytest.mark.slow
def test_find_formula(tmp_path):
    matplotlib.use("Agg")
    assert example("find_formula")(tmp_path, steps=0) == "2*pi*sqrt(length/gravity)"
    assert {path.name for path in tmp_path.iterdir()} == {"formula.png", "curves.png"}


@pytest.mark.slow
def test_kepler():
    year, error = example("kepler")()
    assert abs(year - 365.25) < 2 * error < 0.3


def python_blocks(page):
    """Each block, after as many blank lines as make its line numbers the page's."""
    text = page.read_text()
    for found in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2])


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * ("import transformers" in text))
        for page in PAGES
        if "```python" in (text := page.read_text())
    ],
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    blocks, namespace = list(python_blocks(page)), {"__name__": "__main__"}
    assert len(blocks) == page.read_text().count("```python")
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "interface.md").read_text()
    names = [*kg.__all__, *kg.functional.__all__]
    assert [name for name in names if not re.search(rf"\b(kg|F)\.{name}\b", reference)] == []
