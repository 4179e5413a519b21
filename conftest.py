"""The option that chooses how much runs, for tests/ and bench/ alike."""

import os
from collections import Counter

import pytest

_FEW_CASES, _SAMPLE_STEP = 3, 8
# Each core has a test process, so NumPy's own threads would only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--slow", action="store_true", help="also run the slow tests, and the whole of each sweep"
    )


def _sampled(items: list[pytest.Item]) -> list[pytest.Item]:
    """Keeps a test's first cases, every eighth, and each that is the first with some value."""
    kept, counts, seen = [], Counter[str](), set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        arguments = item.callspec.params if hasattr(item, "callspec") else {}
        # pytest makes each value once for all its cases, so the value's identity tells it apart.
        values, position = {(test, name, id(v)) for name, v in arguments.items()}, counts[test]
        # The extra step keeps the choice from falling in time with a parameter's values.
        in_turn = (position + position // _SAMPLE_STEP) % _SAMPLE_STEP == 0
        if position < _FEW_CASES or in_turn or values - seen:
            kept.append(item)
            seen |= values
        counts[test] += 1
    return kept


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--slow"):
        kept = _sampled([item for item in items if not item.get_closest_marker("slow")])
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept
