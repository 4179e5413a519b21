"""Every public name documents its arguments and its result, with an example that runs."""

import doctest
import inspect

import matplotlib
import numpy as np
import pytest
import torch

import kstgp_fast as kg

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (kg, kg.functional, kg.distributed, kg.explain, kg.sklearn)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
each_name = pytest.mark.parametrize("name", PUBLIC)


@each_name
def test_it_has_args_returns_and_an_example(name):
    value = PUBLIC[name]
    text, signature = inspect.getdoc(value), inspect.signature(value)
    assert "Example:" in text
    assert "Args:" in text
    assert [parameter for parameter in signature.parameters if parameter not in text] == []
    if inspect.isfunction(value) and signature.return_annotation is not None:
        assert "Returns:" in text


@each_name
def test_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    scope = {"torch": torch, "nn": torch.nn, "np": np, "kg": kg, "F": kg.functional}
    owners = PUBLIC[name].__mro__ if inspect.isclass(PUBLIC[name]) else [PUBLIC[name]]
    ours = [owner for owner in owners if owner.__module__.startswith("kstgp_fast")]
    tests = [test for owner in ours for test in doctest.DocTestFinder().find(owner, globs=scope)]
    assert any(test.examples for test in tests)
    assert sum(doctest.DocTestRunner().run(test).failed for test in tests) == 0
