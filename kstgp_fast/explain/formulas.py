"""`find_formula` goes from a table to a short formula. Its result says how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._core import checks
from .._core.extras import require
from .._core.progress import progress_bar
from ..data.cells import check_columns
from ..data.columns import Array, checked_names, column_names
from ..data.text import number, symbol_name, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..symbolic.outcome import Outcome, Written

_MOST_COLUMNS = 50
_FEW_VALUES = 4  # Many formulas agree at so few values of a column.
_LARGEST = 1e60  # The fits square these values and their reciprocals, and multiply such squares.


def _numbers(table: Any, names: Sequence[str] | None = None) -> Array:
    if isinstance(table, Tensor):
        table = table.detach().cpu()
        table = (table.double() if table.is_floating_point() else table).numpy()
    if np.ndim(table) == 1:
        table = table.to_frame() if hasattr(table, "to_frame") else np.asarray(table)[:, None]
    if np.ndim(table) != 2 or not np.shape(table)[1]:
        raise ValueError(f"expected a dense table of rows and columns; got shape {np.shape(table)}")
    check_columns(table, names)
    return np.array(table, dtype=np.float64)


@dataclass(frozen=True)
class Candidate:
    """One formula with its error on rows that were each left out of its fit."""

    expression: Any  # SymPy
    symbols: list[Any] = field(repr=False)  # one for each column, whether it is used or not
    error: float  # the root mean square, in y's units
    relative_error: float  # that, as a share of y's sd
    length: int  # the number of nodes of the expression
    # A DataFrame's columns are found by these names, whatever the symbols are called.
    _columns: list[str] | None = field(repr=False)

    def predict(self, X: Any) -> Array:
        """Computes the formula for each row. It is NaN where the formula is not defined."""
        from ..symbolic.expressions import evaluated

        names, given = [symbol.name for symbol in self.symbols], column_names(X)
        used = [i for i, s in enumerate(self.symbols) if s in self.expression.free_symbols]
        if given is not None and used and (self._columns or set(names) <= set(given)):
            choices = [self._columns or names, names]
            wanted = next((c for c in choices if {c[i] for i in used} <= set(given)), choices[0])
            for name in (wanted[i] for i in used):
                if given.count(name) != 1:
                    raise ValueError(f"expected one column named {name!r}; got {given.count(name)}")
            picks = [given.index(wanted[i]) for i in used]
            rows = _numbers(X.iloc[:, picks] if hasattr(X, "iloc") else np.asarray(X)[:, picks])
            return evaluated(self.expression, [self.symbols[i] for i in used], rows.T)
        rows = _numbers(X, names)
        if rows.shape[1] != len(names):
            raise ValueError(f"X must have shape (rows, {len(names)}); got {tuple(np.shape(X))}")
        return evaluated(self.expression, self.symbols, rows.T)

    def latex(self) -> str:
        """Returns the formula in LaTeX. A name that is not a plain symbol is set as text."""
        from ..symbolic.symbols import as_latex

        return as_latex(self.expression)

    def __str__(self) -> str:
        from ..symbolic.symbols import as_text

        return as_text(self.expression)


@dataclass(frozen=True)
class FormulaResult:
    """The result of `find_formula`. `expression` is None unless a formula was `found`."""

    found: bool
    exact: bool  # If not, a formula that was found holds only on the data's range.
    message: str
    best: Candidate  # It is no more than an approximation unless it was `found`.
    candidates: list[Candidate]  # the front of held-out error against length, shortest first
    timed_out: bool  # If so, another run may get further or less far.
    _held_out: tuple[Array, Array] = field(repr=False)  # the targets and the best's predictions
    # Released pickles lack the following fields, and so read these defaults.
    constants: Sequence[tuple[float, float]] = ()  # the best's fitted numbers, with standard errors
    rival: Candidate | None = None  # a formula that the data cannot tell from the best

    @property
    def expression(self) -> Any:
        return self.best.expression if self.found else None

    @property
    def symbols(self) -> list[Any]:
        return self.best.symbols

    @property
    def error(self) -> float:
        """The best candidate's root mean square error on the held-out rows."""
        return self.best.error

    def _formula(self) -> Candidate:
        if not self.found:
            raise ValueError(f"{self.message} Use .best or .candidates for an approximation.")
        return self.best

    def predict(self, X: Any) -> Array:
        """Computes the formula for each row, or raises if none was found."""
        return self._formula().predict(X)

    def latex(self) -> str:
        """Returns the formula in LaTeX, or raises if none was found."""
        return self._formula().latex()

    def plot(self) -> "Figure":
        """Draws the held-out rows against the best candidate, and the front of error and length."""
        require("drawing", "matplotlib")
        from .plots import charts, style

        front = [(each.length, each.relative_error) for each in self.candidates]
        title = str(self.best) if self.found else "No formula was found"
        best = self.best.length, self.best.relative_error
        return charts.draw_formula(style.pyplot_figure(), title, *self._held_out, front, best)

    def __str__(self) -> str:
        cells = [["length", "held-out error"]]
        cells += [[str(each.length), number(each.error)] for each in self.candidates]
        texts = ["candidate", *map(str, self.candidates)]
        lines = zip(text_table(cells).split("\n"), texts, strict=True)
        return "\n".join([self.message, *(f"{line}  {text}" for line, text in lines)])


def _checked_table(X: Any, y: Any, feature_names: Any) -> tuple[Array, Array, list[str]]:
    x = _numbers(X, None if isinstance(feature_names, str) else feature_names)
    if feature_names is None:
        feature_names = [*map(symbol_name, column_names(X) or map(str, range(x.shape[1])))]
    names = checked_names("feature names", feature_names, x.shape[1], "X")
    if np.shape(y) not in ((len(x),), (len(x), 1)):
        raise ValueError(f"y must have shape ({len(x)},), as X has rows; got {tuple(np.shape(y))}")
    targets = _numbers(y if isinstance(y, Tensor) else np.asarray(y), ["y"])[:, 0]
    if x.shape[1] > _MOST_COLUMNS:
        raise ValueError(
            f"X may have {_MOST_COLUMNS} columns; got {x.shape[1]}. Select some first."
        )
    for name, size in zip([*names, "y"], abs(np.c_[x, targets]).max(0, initial=0), strict=True):
        if size and not 1 / _LARGEST < size < _LARGEST:
            raise ValueError(f"column {name!r} reaches {size:g}; scale it to within 1e-60 to 1e60")
    return x, targets, names


def _front(best: Candidate, others: list[Candidate]) -> list[Candidate]:
    """Keeps the best, and each other candidate that no shorter one matches."""
    kept: list[Candidate] = []
    for each in sorted(
        [best, *others], key=lambda each: (each.length, each is not best, each.error)
    ):
        if each is best or each.error < (0.99 * kept[-1].error if kept else np.inf):
            kept.append(each)
    return kept


def _checked_sigma(sigma: Any, rows: int) -> Array:
    if np.shape(sigma) not in ((), (rows,), (rows, 1)):
        raise ValueError(f"sigma must be one number or {rows}; got shape {tuple(np.shape(sigma))}")
    given = sigma if isinstance(sigma, Tensor) else np.asarray(sigma)
    errors = np.broadcast_to(_numbers(given.reshape(-1), ["sigma"])[:, 0], rows)
    if (errors <= 0).any():
        raise ValueError(f"sigma must be positive; row {errors.argmin()} holds {errors.min():g}")
    return errors


def _message(
    found: "Outcome", best: Candidate, rival: Candidate | None, x: Array, approximate: bool
) -> str:
    from ..symbolic.symbols import as_text

    size = f"{number(best.error)} ({100 * best.relative_error:.3g}% of y's sd)"
    if found.doubt is not None:
        message = f"No formula was found: {found.doubt}. The best held-out error is {size}."
    elif found.exact:
        message = f"Found {best}. It is exact: the held-out error is {size}."
    else:
        quality = "It is an approximation" if approximate else "It leaves only noise"
        if found.is_close:
            quality = "It leaves only rounding errors"
        message = (
            f"Found {best}. {quality}: the held-out error is {size}. It holds only on the data's "
            "range, since other formulas may fit as well and differ beyond it."
        )
    if rival is not None and found.rival is not None:
        place, used = found.rival[1], best.expression.free_symbols | rival.expression.free_symbols
        where = ", ".join(
            f"{as_text(s)} = {number(v)}"
            for s, v in zip(best.symbols, place, strict=True)
            if s in used
        )
        first, second = (number(each.predict(place[None])[0]) for each in (best, rival))
        message += f" At {where}, {best} gives {first}, and {rival} gives {second}."
    elif found.doubt is None and found.constants and not found.is_close:
        numbers = (f"{number(value, error)} ± {error:.2g}" for value, error in found.constants)
        message += f" Its fitted numbers are {', '.join(numbers)}."
    for symbol, values in zip(best.symbols, map(np.unique, x.T), strict=True):
        is_used = found.doubt is None and symbol in best.expression.free_symbols
        if is_used and len(values) <= _FEW_VALUES and values.tolist() != [0, 1]:
            name = as_text(symbol)
            message += f" {name} has only {len(values)} values, so trust it only at those."
    return message + (" The time limit ended the search." if found.timed_out else "")


def find_formula(
    X: Any,
    y: Any,
    *,
    sigma: Any = None,
    feature_names: Sequence[str] | None = None,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
    tolerance: float | None = None,
    approximate: bool = False,
    time_limit: float | None = 60.0,
    max_steps: int = 32,
    progress: bool = False,
) -> FormulaResult:
    """Searches for a short formula that gives y from the columns of X.

    It fits small networks, drops the columns that they do not need, and names their curves. It then
    refits and rounds all constants, and extends the formulas where their residuals ask for it. A
    formula counts as found if it leaves only rounding errors, or only noise and has no close rival.
    It is exact if it leaves only rounding errors and the rows fix its form, which a narrow range
    does not. Any other formula holds only on the data's range.

    Args:
        X: an array, tensor or DataFrame of at least 5 different rows and at most 50 columns.
        y: one number for each row.
        sigma: the standard deviation of y's errors, as one number or one for each row. They weigh
            the rows and judge the fit. By default the residuals show whether the noise is absolute
            or relative.
        feature_names: the names of the symbols. By default they are the DataFrame's, or x0, x1, ...
        random_state: a seed or a NumPy generator. With a seed the result is repeatable, unless the
            time limit ends the search.
        tolerance: the largest error of a found formula, as a share of y's sd. By default any
            noise is allowed, and with `approximate` an error of 0.25.
        approximate: whether a formula within `tolerance` counts as found, though it may not be the
            true one. The search then ends once it has a short one.
        time_limit: in seconds of the wall clock, or None for no limit.
        max_steps: the most formulas to extend. Each takes about a second.
        progress: whether to show a progress bar, which needs tqdm.

    Returns:
        A result with `found`, the SymPy `expression`, its held-out `error`, its `constants` with
        their standard errors, `predict`, `latex`, `plot` and the other `candidates`. If nothing
        fits, `expression` is None and `message` says why.

    Example:
        >>> X = np.random.default_rng(0).uniform(1, 3, (200, 2))
        >>> kg.explain.find_formula(X, X[:, 0] * X[:, 1] ** 2, feature_names=["m", "v"]).expression
        m*v**2
    """
    require("find_formula", "scipy", "sympy")
    from ..symbolic import expressions, outcome
    from ..symbolic.refit import root_mean_square, spread
    from ..symbolic.symbols import column_symbol

    x, targets, names = _checked_table(X, y, feature_names)
    sigma = None if sigma is None else _checked_sigma(sigma, len(x))
    tolerance = None if tolerance is None else checks.real("tolerance", tolerance, least=0)
    if time_limit is not None and checks.real("time_limit", time_limit) <= 0:
        raise ValueError(f"time_limit must be positive; got {time_limit}")
    max_steps = checks.integer("max_steps", max_steps, least=0)
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31 - 1))
    elif random_state is not None and not isinstance(random_state, np.random.Generator):
        checks.integer("random_state", random_state, least=0)
    symbols = [column_symbol(name) for name in names]
    with progress_bar(progress, "searching", max_steps, "step") as advance:
        found = outcome.recover(
            x,
            targets,
            sigma,
            symbols,
            np.random.default_rng(random_state),
            tolerance=tolerance,
            approximate=bool(approximate),
            time_limit=time_limit or np.inf,
            max_steps=max_steps,
            advance=advance,
        )

    wanted = targets[found.rows]
    sd = spread(targets) or abs(float(targets[0])) or 1.0

    def candidate(written: "Written") -> Candidate:
        with np.errstate(over="ignore"):
            error = root_mean_square(written.errors)
        length = expressions.node_count(written.expression)
        return Candidate(written.expression, symbols, error, error / sd, length, column_names(X))

    best, others = candidate(found.best), list(map(candidate, found.others))
    rival = None if found.rival is None else candidate(found.rival[0])
    if found.exact:  # A longer formula can beat an exact one only by its rounding errors.
        others = [each for each in others if each.length < best.length]
    return FormulaResult(
        found=found.doubt is None,
        exact=found.exact,
        message=_message(found, best, rival, x, approximate),
        best=best,
        candidates=_front(best, others),
        timed_out=found.timed_out,
        _held_out=(wanted, wanted + found.best.errors),
        constants=found.constants,
        rival=rival,
    )
