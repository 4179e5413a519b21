"""Draws the rows of a known equation, and says whether a formula is that equation."""

from typing import Any

import numpy as np
import sympy
from scipy import optimize

from kstgp_fast.symbolic.expressions import evaluated
from kstgp_fast.symbolic.symbols import column_symbol

ROWS, MATCH = 1000, 1e-6


def _mismatch(found: Any, truth: Any, symbols: list[Any], x: np.ndarray) -> float:
    """Returns the largest error where the truth is defined, relative to it or to its median."""
    got, want = (evaluated(expression, symbols, x) for expression in (found, truth))
    got, want = got[np.isfinite(want)], want[np.isfinite(want)]
    errors = abs(got - want) / np.maximum(abs(want), np.median(abs(want)))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _with_true_constants(found: Any, truth: Any, symbols: list[Any], x: np.ndarray) -> Any:
    """Refits the constants that were left as decimals, on rows without noise."""
    constants = sorted(n for n in found.atoms(sympy.Number) if n.is_Float or abs(n) > 1000)
    if not constants:
        return found
    unknowns = [sympy.Dummy() for _ in constants]
    free = found.xreplace(dict(zip(constants, unknowns, strict=True)))
    function, want = sympy.lambdify([unknowns, symbols], free), evaluated(truth, symbols, x)
    start, sizes = np.array(constants, float), np.maximum(abs(want), np.median(abs(want)))
    with np.errstate(all="ignore"):
        values = (
            start
            * optimize.leastsq(
                lambda c: np.nan_to_num((function(c * start, x) - want) / sizes),
                np.ones_like(start),
                full_output=True,
            )[0]
        )
    return free.xreplace(dict(zip(unknowns, map(sympy.Float, values), strict=True)))


def _drawn(
    variables: list[list[str]],
    generator: np.random.Generator,
    truth: Any,
    symbols: list[Any],
    wider: int,
) -> np.ndarray:
    """Draws rows where the truth is defined. `wider` ones reach half a range beyond each end.

    A positive variable stays positive, and a logarithmic one's range counts in its logarithm.
    """
    bounds = np.array([v[1:3] for v in variables], dtype=float)
    draws, signs = np.array([(v[3:] or ["uni", "pos"]) for v in variables]).T
    bounds[draws == "log"] = np.log(bounds[draws == "log"])
    (low, high), found = bounds.T, np.empty((0, len(variables)))
    reach = wider * (high - low) / 2
    least = np.where((low >= 0) & (draws != "log"), low / (1 + wider), -np.inf)
    while len(found) < ROWS:
        x = generator.uniform(np.maximum(low - reach, least), high + reach, (ROWS, len(low)))
        x[:, draws == "log"] = np.exp(x[:, draws == "log"])
        x[:, draws == "int"] = x[:, draws == "int"].round()
        x[:, signs != "pos"] *= generator.choice([-1, 1], (ROWS, (signs != "pos").sum()))
        found = np.vstack([found, x[np.isfinite(evaluated(truth, symbols, x.T))]])
    return found[:ROWS]


class Case:
    """Holds one equation's table, and new rows of which half lie beyond its ranges."""

    def __init__(
        self,
        equation: dict[str, str],
        rows: int,
        noise: float,
        relative: bool,
        useless: int,
        seed: int,
    ) -> None:
        variables = [variable.split(":") for variable in equation["variables"].split()]
        variables += [[f"useless{index}", "1", "5"] for index in range(useless)]
        self.names = [variable[0] for variable in variables]
        self.symbols = [column_symbol(name) for name in self.names]
        known = dict(zip(self.names, self.symbols, strict=True), arcsin=sympy.asin, ln=sympy.log)
        self.truth = sympy.sympify(equation["formula"], known)
        generator = np.random.default_rng(seed)
        self.x, inside, outside = (
            _drawn(variables, generator, self.truth, self.symbols, wider) for wider in (0, 0, 1)
        )
        self.x = self.x[:rows]
        self._new = np.vstack([inside, outside]).T
        self._clean = evaluated(self.truth, self.symbols, self.x.T)
        self._sds = noise * (self._clean if relative else self._clean.std())
        self.y = self._clean + self._sds * generator.normal(size=len(self.x))

    def matches(self, found: Any) -> bool:
        return _mismatch(found, self.truth, self.symbols, self._new) < MATCH

    def has_form(self, found: Any) -> bool:
        """Returns whether the formula matches once its decimals are refitted without noise."""
        return self.matches(_with_true_constants(found, self.truth, self.symbols, self.x.T))

    def hides(self, found: Any) -> bool:
        """Returns whether no method could tell the formula from the truth on these rows.

        Over all rows together, the two then differ by less than three sds of the noise. Without
        noise they agree to twelve digits.
        """
        refitted = _with_true_constants(found, self.truth, self.symbols, self.x.T)
        gaps = evaluated(refitted, self.symbols, self.x.T) - self._clean
        sds = np.maximum(abs(self._sds), 1e-12 * abs(self._clean) + 1e-300)
        return bool(np.linalg.norm(gaps / sds) < 3)
