"""Draws the charts of importance, of calibration, of training, and of the score against R."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...data.columns import Array
from ..analysis.importance import Importance
from ..analysis.record import Calibration
from .style import BLUE, GREY, ORANGE, VERBATIM, fit_label, style_axes


def _panels(figure: Figure, count: int, width: float, height: float) -> list[Axes]:
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained", wspace=0.08)
    panels = [figure.add_subplot(1, count, index + 1) for index in range(count)]
    for axes in panels:
        style_axes(axes)
    return panels


def draw_importance(
    figure: Figure, features: Importance | None, units: Importance | None, max_bars: int
) -> Figure:
    """Draws a panel for the features and one for the units, where there are any."""
    parts = [
        (importance, title, meaning)
        for importance, title, meaning in (
            (features, "Features", "share of the effect on the score"),
            (units, "Units", "share of the units' ranges"),
        )
        if importance is not None and importance.names
    ]
    slots = min(max(len(importance.names) for importance, _, _ in parts), max_bars)
    panels = _panels(figure, len(parts), 4 + 3 * len(parts), 1.1 + 0.28 * slots)
    for axes, (importance, title, meaning) in zip(panels, parts, strict=True):
        shown = importance.order[:max_bars]
        percents = 100 * importance.shares[shown]
        bars = axes.barh(range(len(shown)), percents, height=0.7, color=BLUE)
        axes.bar_label(bars, fmt="%.1f%%", padding=3, fontsize=9)
        names = [fit_label(importance.label(index), 32) for index in shown]
        axes.set_yticks(range(len(shown)), names, **VERBATIM)
        axes.set(xlim=(0, 1.2 * percents.max() or 1), ylim=(slots - 0.5, -0.5))
        axes.set_xlabel(f"{meaning} (%)", fontsize=9)
        if len(shown) < len(importance.names):
            title += f": the {len(shown)} most important of {len(importance.names)}"
        axes.set_title(title, loc="left", fontsize=10)
    return figure


def draw_calibration(figure: Figure, calibration: Calibration, output: int) -> Figure:
    covered, predicted = calibration.covered, calibration.predicted[output]
    count = 1 if covered is None else 2
    panels = _panels(figure, count, 1 + 4 * count, 3.2)
    panels[0].axline((predicted[0], predicted[0]), slope=1, color=GREY, linewidth=0.8)
    panels[0].plot(predicted, calibration.observed[output], "o", color=BLUE)
    panels[0].set_xlabel("predicted", fontsize=9)
    panels[0].set_ylabel("observed", fontsize=9)
    panels[0].set_title("Held-out rows, in groups of equal size", loc="left", fontsize=10)
    if covered is not None:
        panels[1].axhline(90, color=GREY, linewidth=0.8)
        panels[1].plot(predicted, 100 * covered[output], "o", color=BLUE, clip_on=False)
        panels[1].set_ylim(min(70, 100 * covered[output].min() - 5), 100)
        panels[1].set_xlabel("predicted", fontsize=9)
        panels[1].set_title("Rows inside their 90% interval (%)", loc="left", fontsize=10)
    for axes in panels:
        axes.locator_params(axis="x", nbins=5)
    return figure


def draw_learning(figure: Figure, history: dict[str, list[float]], classifier: bool) -> Figure:
    titles = (
        ("Cross-entropy", "Accuracy") if classifier else ("Loss of the scaled targets", "R² or D²")
    )
    panels = _panels(figure, 2, 10, 3)
    for axes, kind, title in zip(panels, ("loss", "score"), titles, strict=True):
        for part, colour in (("train", BLUE), ("validation", ORANGE)):
            if values := history.get(f"{part}_{kind}"):
                name = "training rows" if part == "train" else "held-out rows"
                marker = "o" if len(values) == 1 else None
                axes.plot(range(1, len(values) + 1), values, c=colour, label=name, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel("epoch", fontsize=9)
        axes.set_title(title, loc="left", fontsize=10)
    if 0 < 10 * min(history["train_loss"]) < max(history["train_loss"]):
        panels[0].set_yscale("log")
    _legend_below(figure, panels[0])
    return figure


def draw_tradeoff(
    figure: Figure,
    metric: str,
    repetitions: list[int],
    curve_counts: list[int],
    train_scores: Array,
    test_scores: Array,
) -> Figure:
    """Draws the score against R. The arguments are the fields of a Tradeoff."""
    places = range(len(repetitions))
    (axes,) = _panels(figure, 1, max(6, 1 + 0.7 * len(places)), 3.4)
    for scores, colour, name in (
        (train_scores, BLUE, "training rows"),
        (test_scores, ORANGE, "held-out rows"),
    ):
        axes.plot(places, scores.mean(1), "o-", color=colour, label=name)
        axes.fill_between(places, scores.min(1), scores.max(1), color=colour, alpha=0.15, lw=0)
    pairs = zip(repetitions, curve_counts, strict=True)
    axes.set_xticks(places, [f"R = {level}\n{count} curves" for level, count in pairs])
    axes.set_ylabel(metric, fontsize=9)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_title("The mean and the range over the folds", loc="left", fontsize=10, color=GREY)
    _legend_below(figure, axes)
    return figure


def draw_formula(
    figure: Figure,
    title: str,
    targets: Array,
    predicted: Array,
    front: list[tuple[int, float]],
    best: tuple[int, float],
) -> Figure:
    """Draws a formula's predictions, and each candidate's length and relative error."""
    rows, candidates = _panels(figure, 2, 9, 3.8)
    figure.suptitle(fit_label(title, 90, 2), fontsize=11, **VERBATIM)
    rows.axline((targets[0], targets[0]), slope=1, color=GREY, linewidth=0.8)
    rows.plot(predicted, targets, ".", color=BLUE, markersize=4, alpha=0.6)
    rows.set(xlabel="the best candidate", ylabel="y")
    rows.set_title("Held-out rows", loc="left", fontsize=10)
    # An error of zero has no place on a logarithmic axis.
    lengths, errors = zip(*((length, max(error, 1e-16)) for length, error in front), strict=True)
    candidates.plot(lengths, errors, "o-", color=BLUE, drawstyle="steps-post")
    candidates.plot(
        best[0], max(best[1], 1e-16), "o", color=ORANGE, markersize=10, label="the best"
    )
    candidates.set(xlabel="length (nodes)", ylabel="held-out error / sd of y", yscale="log")
    candidates.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    candidates.set_title("Candidates", loc="left", fontsize=10)
    candidates.legend(loc="lower left", frameon=False, fontsize=9)
    return figure


def _legend_below(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
