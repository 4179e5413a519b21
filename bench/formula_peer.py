"""Runs Operon, a symbolic regression by genetic programming, as the peer of `find_formula`."""

from typing import Any

import numpy as np
import sympy

_OPERATIONS = "add,sub,mul,div,constant,variable,square,sqrt,exp,log,sin,cos,tanh"


def operon_front(
    x: np.ndarray, y: np.ndarray, symbols: list[Any], seconds: int, seed: int
) -> list[Any]:
    """Returns its front of error against length as SymPy expressions, with its own choice first."""
    from pyoperon.sklearn import SymbolicRegressor

    # Operon computes in float32, which physical units would overflow.
    *x_scales, y_scale = (np.quantile(abs(each[each != 0]), 0.75) for each in (*x.T, y))
    model = SymbolicRegressor(
        allowed_symbols=_OPERATIONS,
        objectives=["r2", "length"],
        optimizer_iterations=5,
        max_length=30,
        generations=10**6,
        max_evaluations=10**12,
        max_time=seconds,
        model_selection_criterion="bayesian_information_criterion",
        random_state=seed,
    ).fit(x / x_scales, y / y_scale)
    front = sorted(model.pareto_front_, key=lambda each: each["bayesian_information_criterion"])
    texts = (model.get_model_string(each["tree"], 12) for each in front)
    columns = {f"X{i + 1}": symbol / x_scales[i] for i, symbol in enumerate(symbols)}
    return [y_scale * sympy.sympify(text, columns) for text in texts]
