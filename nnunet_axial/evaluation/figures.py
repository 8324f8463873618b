"""The plots of a comparison, as SVG."""

import io
from collections.abc import Callable
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, MaxNLocator, StrMethodFormatter

from nnunet_axial.evaluation.comparison import Comparison
from nnunet_axial.evaluation.style import paper_style, run_colour
from nnunet_axial.scoring.metrics import METRICS

WIDTH_INCHES = 7.2  # two columns of a journal
MAX_VECTOR_POINTS = 300
DISTANCE_TICKS_MM = np.array([1, 3, 10, 30, 100, 300])
CURVES = {"train_loss": "Training loss", "val_loss": "Validation loss", "pseudo_dice": "Pseudo Dice"}


def _svg(figure: Figure, names: dict[int, str]) -> bytes:
    keys = [Line2D([], [], color=run_colour(number), linewidth=5) for number in names]
    legend = figure.legend(keys, ["run"] * len(keys), loc="outside upper center", ncols=min(len(keys), 3))
    for text, name in zip(legend.get_texts(), names.values(), strict=True):
        text.set_text(fill(name, 36))  # afterwards, because a legend may skip names that start with _
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _by_region(
    comparison: Comparison, first: int, draw: Callable[[Axes, int, int, float, float], None], label: str
) -> bytes:
    """A panel for each main metric, in which `draw(axes, contender, column, x, width)` fills each place."""
    metrics, numbers = comparison.main_metrics, range(first, len(comparison.contenders))
    is_crowded = len(comparison.regions_of(metrics[0])) * len(numbers) > 12
    rows, columns = (len(metrics), 1) if is_crowded else (1, len(metrics))
    figure = Figure(figsize=(WIDTH_INCHES, 0.4 + 2.4 * rows))
    for axes, name in zip(figure.subplots(rows, columns, squeeze=False).flat, metrics, strict=True):
        regions, width = comparison.regions_of(name), 0.8 / len(numbers)
        if METRICS[name].kind == "distance":  # a missed region costs hundreds of mm, a good one about 1
            axes.set_yscale("symlog", linthresh=1, linscale=0.5)
            axes.yaxis.set_major_locator(FixedLocator([0, *DISTANCE_TICKS_MM, *-DISTANCE_TICKS_MM]))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        for place, column in enumerate(regions.values()):
            for number in numbers:
                draw(axes, number, column, place - 0.4 + width * (number - first + 0.5), width * 0.8)
        axes.set_xticks(range(len(regions)), list(regions))
        axes.set(xlim=(-0.55, len(regions) - 0.45), ylabel=label.format(METRICS[name].heading))
    return _svg(figure, {number: comparison.contenders[number].name for number in numbers})


def _strip(axes: Axes, values: np.ndarray, x: float, width: float, colour: str) -> None:
    jitter = np.random.default_rng(0).uniform(-0.36, 0.36, len(values)) * width
    is_dense = len(values) > MAX_VECTOR_POINTS
    size, opacity = (2, 0.25) if is_dense else (7, 0.55)
    axes.scatter(x + jitter, values, size, colour, alpha=opacity, linewidths=0, rasterized=is_dense)


@paper_style()
def box_plots(comparison: Comparison) -> bytes:
    def draw(axes: Axes, number: int, column: int, x: float, width: float) -> None:
        values, colour = comparison.contenders[number].values[:, column], run_colour(number)
        line = {"color": colour, "linewidth": 0.9}
        _strip(axes, values, x, width, colour)
        axes.boxplot(
            values, positions=[x], widths=width, showfliers=False, showcaps=False, manage_ticks=False,
            boxprops=line, whiskerprops=line, medianprops={"color": "black", "linewidth": 1.3},
        )  # fmt: skip

    return _by_region(comparison, 0, draw, "{}")


@paper_style()
def difference_plots(comparison: Comparison) -> bytes:
    def draw(axes: Axes, number: int, column: int, x: float, width: float) -> None:
        contender, baseline = comparison.contenders[number], comparison.contenders[0]
        found = contender.differences[column]
        axes.axhline(0, color="#374151", linewidth=0.6, zorder=0.8)
        _strip(axes, (contender.values - baseline.values)[:, column], x, min(width, 0.45), run_colour(number))
        axes.plot([x, x], [found.low, found.high], color="black", linewidth=1.2, marker="_")
        axes.plot(
            x, found.mean, "D", color="black", markersize=4, mfc="black" if found.established else "white"
        )

    return _by_region(comparison, 1, draw, "Change in {}")


@paper_style()
def learning_curves(comparison: Comparison) -> bytes | None:
    trained = {number: each for number, each in enumerate(comparison.contenders) if any(each.epochs)}
    if not trained:
        return None
    figure = Figure(figsize=(WIDTH_INCHES, 2.6))
    for axes, (name, title) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for number, contender in trained.items():
            points = [(epoch.number, getattr(epoch, name)) for fold in contender.epochs for epoch in fold]
            epochs, places = np.unique([epoch for epoch, _ in points], return_inverse=True)
            values = np.array([value for _, value in points])
            lowest, highest = np.full(len(epochs), np.nan), np.full(len(epochs), np.nan)
            np.fmin.at(lowest, places, values)
            np.fmax.at(highest, places, values)
            means, colour = np.bincount(places, values) / np.bincount(places), run_colour(number)
            axes.fill_between(epochs + 1, lowest, highest, color=colour, alpha=0.2, linewidth=0)
            axes.plot(epochs + 1, means, color=colour, linewidth=1, marker="." if len(epochs) < 10 else "")
        axes.set(xlabel="Epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _svg(figure, {number: contender.name for number, contender in trained.items()})
