"""Draws our layers' leads over the fastest peer, with a group of bars for each case."""

from pathlib import Path
from typing import Any

from kstgp_fast.benchmark.contenders import CONTENDERS

_COLOURS = ("#1b6ca8", "#e69f00", "#56b4e9", "#d55e00", "#009e73", "#cc79a7")


def leads(entry: dict[str, Any]) -> dict[str, float]:
    """Each of our layers' leads. A case without a peer compares with its fastest other layer."""
    timed = {r["contender"]: r["step_ms"] for r in entry["results"] if r["step_ms"]}
    times = {
        role: [time for name, time in timed.items() if CONTENDERS[name].role == role]
        for role in ("peer", "yardstick", "ours")
    }
    fastest = min(times["peer"] or times["yardstick"] or times["ours"], default=0)
    return {name: fastest / time for name, time in timed.items() if CONTENDERS[name].role == "ours"}


def draw(entries: list[dict[str, Any]], machine: str, path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so a loss points left as far as a win points right."""
    from matplotlib.figure import Figure

    found = [leads(entry) for entry in entries]
    names = list({name: None for case in found for name in case})
    height = 0.8 / max(len(names), 1)
    size = (8, 1.6 + len(entries) * (0.1 + 0.2 * len(names)))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot(xscale="log")
    for index, name in enumerate(names):
        rows = [row for row, case in enumerate(found) if name in case]
        values = [found[row][name] for row in rows]
        bars = axes.barh(
            [row - 0.4 + (index + 0.5) * height for row in rows],
            [value - 1 for value in values],
            height,
            left=1,
            color=_COLOURS[index % len(_COLOURS)],
            label=CONTENDERS[name].title,
        )
        axes.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3, fontsize=9)
    values = [1, *(value for case in found for value in case.values())]
    low, high = min(values) / 1.4, max(values) * 1.4
    ticks = [2.0**power for power in range(-12, 13) if low <= 2.0**power <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(entries)), [entry["label"] for entry in entries])
    axes.set(xlim=(low, high), ylim=(len(entries) - 0.5, -0.5), ylabel="rows x inputs x outputs")
    has_peer = any(CONTENDERS[r["contender"]].role == "peer" for r in entries[0]["results"])
    rival = "the fastest peer" if has_peer else "torch's layer, or else our fastest"
    axes.set_xlabel(f"speed over {rival}; left of the line we lose")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    if names:
        figure.legend(loc="outside lower center", ncols=min(len(names), 3), frameon=False)
    figure.suptitle(f"Forward + backward\n{machine}", fontsize=10)
    figure.savefig(path, dpi=100)
