"""The benchmark's results as a table and as a chart."""

from pathlib import Path
from typing import Any

from .contenders import CONTENDERS
from .measure import Result

_COLOURS = {"ours": "#1b6ca8", "peer": "#9aa0a6", "yardstick": "#d8dadd"}
HEADER = (
    f"  {'':26}{'forward ms':>11}{'step ms':>10}{'vs peer':>10}{'peak MB':>9}{'of peak':>8}"
    f"{'error y':>9}{'grads':>8}"
)


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_line(result: Result) -> str:
    contender = CONTENDERS[result.contender]
    title = contender.title + (f" ({result.method})" if result.contender == "auto" else "")
    if result.skipped:
        return f"  {title:26}not run: {result.skipped}"
    speed = result.versus_fastest_peer
    memory = "" if result.peak_mb is None else f"{result.peak_mb:.0f}"
    share = "" if result.share_of_peak is None else f"{result.share_of_peak:.0%}"
    lost = contender.role == "ours" and speed is not None and speed < 1
    return (
        f"  {title:26}{_short(result.forward_ms):>11}{_short(result.step_ms):>10}"
        f"{'' if speed is None else f'{speed:.3g}x':>10}{memory:>9}{share:>8}"
        f"{result.value_error:>9.0e}{result.gradient_error:>8.0e}{'  we lose' * lost}"
    )


def draw_chart(entries: list[dict[str, Any]], machine: str, path: Path) -> None:
    """One panel of step times for each entry of the JSON report."""
    from matplotlib.figure import Figure

    columns = min(2, len(entries))
    lines = -(-len(entries) // columns)
    figure = Figure(figsize=(5 * columns, 0.6 + 2.5 * lines), layout="constrained")
    for index, entry in enumerate(entries):
        axes = figure.add_subplot(lines, columns, index + 1)
        shown = [result for result in entry["results"] if result["step_ms"]]
        if any(result["contender"] == "auto" for result in shown):
            shown = [result for result in shown if result["contender"] not in ("exact", "table")]
        shown.sort(key=lambda result: -result["step_ms"])
        times = [result["step_ms"] for result in shown]
        contenders = [CONTENDERS[result["contender"]] for result in shown]
        bars = axes.barh(
            [contender.title for contender in contenders],
            times,
            color=[_COLOURS[contender.role] for contender in contenders],
            log=True,
        )
        axes.bar_label(bars, [*map(_short, times)], padding=3, fontsize=9)
        axes.set_xlim(min(times, default=1) / 3, max(times, default=1) * 4)
        axes.set_title(f"rows x inputs x outputs = {entry['label']}", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    figure.suptitle(
        f"Forward + backward in ms, log scale; shorter is faster\n{machine}", fontsize=11
    )
    figure.savefig(path, dpi=100)
