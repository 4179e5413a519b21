"""Prints the benchmark's results as a table."""

from .contenders import CONTENDERS
from .measure import Result

HEADER = (
    f"  {'':34}{'forward ms':>11}{'step ms':>10}{'vs peer':>10}{'peak MB':>9}{'of peak':>8}"
    f"{'error y':>9}{'grads':>8}"
)


def _milliseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_line(result: Result) -> str:
    contender = CONTENDERS[result.contender]
    title = contender.title
    if result.contender in ("auto", "cauchy"):
        title += f" ({result.method})"
    if result.skipped:
        return f"  {title:34}not run: {result.skipped}"
    speed = result.versus_fastest_peer
    memory = "" if result.peak_mb is None else f"{result.peak_mb:.0f}"
    share = "" if result.share_of_peak is None else f"{result.share_of_peak:.0%}"
    errors = [
        "" if error is None else f"{error:.0e}"
        for error in (result.value_error, result.gradient_error)
    ]
    lost = contender.role == "ours" and speed is not None and speed < 1
    return (
        f"  {title:34}{_milliseconds(result.forward_ms):>11}{_milliseconds(result.step_ms):>10}"
        f"{'' if speed is None else f'{speed:.3g}x':>10}{memory:>9}{share:>8}"
        f"{errors[0]:>9}{errors[1]:>8}{'  we lose' * lost}"
    )
