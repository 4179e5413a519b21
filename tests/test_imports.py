"""Imports point one way: down the list of parts, and never in a circle within one."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each part may import those before it. docs/architecture.md has the same order.
PARTS = [
    *("_native", "_cuda", "_core", "data", "backends", "_ops", "functional", "nn", "edit"),
    *("io", "distributed", "symbolic", "explain", "sklearn", "benchmark", "cli"),
    "__main__",
]


def modules(package):
    paths = [*(ROOT / package).rglob("*.py"), *(ROOT / package).rglob("*.pyi")]
    names = (path.relative_to(ROOT).with_suffix("").parts for path in paths)
    return {".".join(n).removesuffix(".__init__"): p for n, p in zip(names, paths, strict=True)}


def imported(path, known=()):
    """The absolute name of everything that a file imports, also inside its functions."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            source = ".".join([*above, *filter(None, [node.module])])
            for alias in node.names:
                yield whole if (whole := f"{source}.{alias.name}") in known else source


PACKAGE = modules("kstgp_fast")
# The package's own __init__ gathers the public names, and others read only its version.
GRAPH = {
    name: {other for other in imported(path, PACKAGE) if other in PACKAGE} - {"kstgp_fast", name}
    for name, path in PACKAGE.items()
    if name != "kstgp_fast"
}


def rank(module):
    return PARTS.index(module.split(".")[1])


def test_no_module_imports_from_a_higher_part():
    edges = [(name, other) for name, others in GRAPH.items() for other in others]
    assert len(edges) > 100
    assert [edge for edge in edges if rank(edge[0]) < rank(edge[1])] == []


def test_imports_have_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_no_loose_module_lies_at_the_top():
    loose = {path.name for path in (ROOT / "kstgp_fast").glob("*.py")}
    assert loose == {"__init__.py", "__main__.py", "functional.py"}


def test_the_benchmark_imports_nothing_from_the_tests():
    names = {name for path in modules("bench").values() for name in imported(path)}
    assert "torch" in names
    assert [name for name in names if name.split(".")[0] == "tests"] == []
