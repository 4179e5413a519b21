"""The options that choose how much runs, for tests/ and bench/ alike."""

from collections import Counter

import pytest

_FEW_CASES, _SAMPLE_STEP = 6, 4


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")
    parser.addoption(
        "--sample",
        action="store_true",
        help="leave out the tests marked as exhaustive, and run a part of each long sweep",
    )


def _sampled(items: list[pytest.Item]) -> list[pytest.Item]:
    """Keeps a test's first cases, every fourth, and each that is the first with some value."""
    kept, counts, seen = [], Counter[str](), set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        arguments = item.callspec.params if hasattr(item, "callspec") else {}
        # pytest makes each value once for all its cases, so the value's identity tells it apart.
        values, position = {(test, name, id(v)) for name, v in arguments.items()}, counts[test]
        # The extra step keeps the choice from falling in time with a parameter of four values.
        in_turn = (position + position // _SAMPLE_STEP) % _SAMPLE_STEP == 0
        if position < _FEW_CASES or in_turn or values - seen:
            kept.append(item)
            seen |= values
        counts[test] += 1
    return kept


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept = list(items)
    if not config.getoption("--slow"):
        kept = [item for item in kept if not item.get_closest_marker("slow")]
    if config.getoption("--sample"):
        kept = _sampled([item for item in kept if not item.get_closest_marker("exhaustive")])
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
