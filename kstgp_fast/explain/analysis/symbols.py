"""Makes SymPy symbols of column names, so that no name is taken for a constant or a function."""

import keyword
from typing import Any

import sympy

from .text import latex_text

# What SymPy prints for the constants and functions of our formulas, also in lambdify's code.
_RESERVED = frozenset(
    """
    pi E e I oo zoo nan inf true false exp log sqrt sin cos tan sinh cosh tanh sech
    asin acos atan asinh arcsin arccos arctan arcsinh Abs abs sign Max Min Piecewise Eq isnan
    maximum minimum amax amin max min reduce functools numpy select equal less less_equal
    greater greater_equal logical_and logical_or logical_not array asarray Symbol
    """.split()  # noqa: SIM905
)


class QuotedSymbol(sympy.Symbol):
    """Prints as ``Symbol('pi')``, which SymPy reads back as a name, and as text in LaTeX."""

    def _sympystr(self, printer: Any) -> str:
        return f"Symbol({self.name!r})"

    # lambdify replaces an argument by a dummy if this is no identifier.
    _lambdacode = _sympystr

    def _latex(self, printer: Any) -> str:
        return latex_text(self.name)

    def _pretty(self, printer: Any) -> Any:
        return printer._print(sympy.Symbol(repr(self.name)))


def column_symbol(name: str, **assumptions: bool) -> Any:
    is_taken = name in _RESERVED or keyword.iskeyword(name)
    return (QuotedSymbol if is_taken else sympy.Symbol)(name, **assumptions)


def expression_text(expression: Any) -> str:
    """Prints a formula, and quotes each name such as ``a-b`` that would read as arithmetic."""
    odd = {s: QuotedSymbol(s.name) for s in expression.free_symbols if not s.name.isidentifier()}
    return str(expression.xreplace(odd))
