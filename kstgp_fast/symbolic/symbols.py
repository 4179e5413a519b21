"""Makes and prints the SymPy symbols of columns, so that a name is never taken for mathematics."""

import keyword
import re
from typing import Any

import sympy
from sympy.printing.str import StrPrinter

from ..data.text import latex_text, printable

# The constants and functions of our formulas, as SymPy prints them and as lambdify's code has them.
_TAKEN = frozenset(
    """
    pi exp log sqrt sin cos tan sinh cosh tanh sech asin acos atan asinh arcsin arccos arctan
    arcsinh Abs abs Min Max Symbol
    """.split()  # noqa: SIM905
)
# A formula with clipped or categorical columns has these too.
_TAKEN_BY_CASES = frozenset(
    """
    nan inf sign Piecewise Eq isnan maximum minimum amax amin max min reduce functools
    numpy select equal less less_equal greater greater_equal logical_and logical_or logical_not
    array asarray
    """.split()  # noqa: SIM905
) | set(keyword.kwlist)
# Our formulas have none of these constants, but text with such a name would be read as one.
_MISREAD = frozenset({"E", "I", "nan", "oo", "zoo", "true", "false"})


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


def column_symbol(name: str, *, has_cases: bool = False, **assumptions: bool) -> Any:
    """Returns a symbol that equals a plain ``Symbol(name)``, unless the name is taken."""
    is_taken = name in _TAKEN or (has_cases and name in _TAKEN_BY_CASES)
    return (QuotedSymbol if is_taken else sympy.Symbol)(name, **assumptions)


class _TextPrinter(StrPrinter):
    def _print_Symbol(self, symbol: Any) -> str:
        name: str = symbol.name
        return name if name.isidentifier() and name not in _MISREAD else str(QuotedSymbol(name))


def as_text(expression: Any) -> str:
    """Quotes each name that would read as a constant, a function or arithmetic."""
    return printable(_TextPrinter({"full_prec": False}).doprint(expression))


def _is_latex_symbol(symbol: Any) -> bool:
    # SymPy takes the end of a name for an accent or a font, and so sets "local" as a curly "lo".
    keeps_letters = re.sub(r"[\\_{}]", "", sympy.latex(symbol)) == symbol.name.replace("_", "")
    is_plain = re.fullmatch(r"[A-Za-z]+(_?[A-Za-z0-9]+)?", symbol.name) is not None
    return is_plain and keeps_letters and symbol.name != "e"


def as_latex(expression: Any) -> str:
    """Sets a name as text unless it is a plain symbol, which reads as nothing else."""
    texts = {s: latex_text(s.name) for s in expression.free_symbols if not _is_latex_symbol(s)}
    return str(sympy.latex(expression, symbol_names=texts))
