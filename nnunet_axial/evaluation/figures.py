"""The plots of a comparison, as SVG."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator, StrMethodFormatter

from nnunet_axial.evaluation.comparison import Comparison, Contender
from nnunet_axial.evaluation.findings import FEW_REGIONS
from nnunet_axial.evaluation.style import paper_style, run_colour
from nnunet_axial.scoring.averages import defined, mean
from nnunet_axial.scoring.metrics import METRICS

WIDTH_INCHES = 7.2  # two columns of a journal
MAX_VECTOR_POINTS = 300
MAX_LETTERS = 32
DISTANCE_TICKS = np.array([1, 3, 10, 30, 100, 300, 1000])
CURVES = {"train_loss": "Training loss", "val_loss": "Validation loss", "pseudo_dice": "Pseudo Dice"}


@dataclass(frozen=True)
class Place:
    """Where one run's scores of one column go, along the axis of the regions."""

    contender: int
    column: int
    position: float
    width: float


@dataclass(frozen=True)
class Span:
    low: float
    middle: float
    high: float
    is_filled: bool = True


Draw = Callable[[Axes, Place], None]


def _svg(figure: Figure, names: dict[int, str]) -> bytes:
    keys = [Line2D([], [], color=run_colour(number), linewidth=5) for number in names]
    legend = figure.legend(keys, ["run"] * len(keys), loc="outside upper center", ncols=min(len(keys), 3))
    for text, name in zip(legend.get_texts(), names.values(), strict=True):
        text.set_text(fill(name, 36))  # afterwards, because a legend may skip names that start with _
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _scale_distances(axis: Axis, set_scale: Callable[..., None]) -> None:
    """A missed region costs hundreds, and a good one about 1."""
    set_scale("symlog", linthresh=1, linscale=0.5)
    axis.set_major_locator(FixedLocator([0, *DISTANCE_TICKS, *-DISTANCE_TICKS]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))


def _places(comparison: Comparison, metric: str, numbers: range) -> Iterator[Place]:
    width = 0.8 / len(numbers)
    for slot, column in enumerate(comparison.regions_of(metric).values()):
        for within, number in enumerate(numbers):
            yield Place(number, column, slot - 0.4 + width * (within + 0.5), width * 0.8)


def _regions_across(comparison: Comparison, numbers: range, draw: Draw, label: str) -> bytes:
    """A panel for each main metric."""
    metrics = comparison.main_metrics
    is_crowded = len(comparison.regions_of(metrics[0])) * len(numbers) > 12
    rows, columns = (len(metrics), 1) if is_crowded else (1, len(metrics))
    figure = Figure(figsize=(WIDTH_INCHES, 0.4 + 2.4 * rows))
    for axes, name in zip(figure.subplots(rows, columns, squeeze=False).flat, metrics, strict=True):
        regions = comparison.regions_of(name)
        if METRICS[name].kind == "distance":
            _scale_distances(axes.yaxis, axes.set_yscale)
        for place in _places(comparison, name, numbers):
            draw(axes, place)
        letters = max(6, 100 // columns // len(regions) - 2)
        axes.set_xticks(range(len(regions)), [fill(region, letters) for region in regions])
        axes.set(xlim=(-0.55, len(regions) - 0.45), ylabel=label.format(comparison.heading(name)))
    return _svg(figure, {number: comparison.contenders[number].name for number in numbers})


def _regions_down(
    comparison: Comparison, numbers: range, span_of: Callable[[Place], Span], label: str
) -> bytes:
    """A line for each region, for when there are too many to set side by side."""
    metrics = comparison.main_metrics
    regions = list(comparison.regions_of(metrics[0]))
    line_inches = max(0.14, 0.07 * len(numbers))
    figure = Figure(figsize=(WIDTH_INCHES, 1.1 + line_inches * len(regions)))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, metrics, strict=True):
        if METRICS[name].kind == "distance":
            _scale_distances(axes.xaxis, axes.set_xscale)
        places = list(_places(comparison, name, numbers))
        spans = [span_of(place) for place in places]
        heights = [place.position for place in places]
        colours = [run_colour(place.contender) for place in places]
        faces = [colour if span.is_filled else "white" for colour, span in zip(colours, spans, strict=True)]
        axes.hlines(
            heights, [span.low for span in spans], [span.high for span in spans], colours, linewidth=1
        )
        axes.scatter(
            [span.middle for span in spans], heights, 11, faces, edgecolors=colours, lw=0.8, zorder=3
        )
        for slot in range(0, len(regions), 2):
            axes.axhspan(slot - 0.5, slot + 0.5, color="#F3F4F6", linewidth=0, zorder=0)
        if numbers.start:
            axes.axvline(0, color="#374151", linewidth=0.6)
        axes.grid(False, axis="y")
        axes.grid(True, axis="x")
        axes.tick_params(top=True, labeltop=True, left=False)
        axes.set_title(label.format(comparison.heading(name)))
    shortened = [
        region if len(region) <= MAX_LETTERS else f"{region[:14]}…{region[-17:]}" for region in regions
    ]
    panels[0].set_yticks(range(len(regions)), shortened, fontsize=7)
    panels[0].set_ylim(len(regions) - 0.5, -0.5)
    return _svg(figure, {number: comparison.contenders[number].name for number in numbers})


def has_many_regions(comparison: Comparison) -> bool:
    return len(comparison.regions_of(comparison.main_metrics[0])) > FEW_REGIONS


def _strip(axes: Axes, values: np.ndarray, x: float, width: float, colour: str) -> None:
    jitter = np.random.default_rng(0).uniform(-0.36, 0.36, len(values)) * width
    is_dense = len(values) > MAX_VECTOR_POINTS
    size, opacity = (2, 0.25) if is_dense else (7, 0.55)
    axes.scatter(x + jitter, values, size, colour, alpha=opacity, linewidths=0, rasterized=is_dense)


@paper_style()
def box_plots(comparison: Comparison) -> bytes:
    def values_at(place: Place) -> np.ndarray:
        return defined(comparison.contenders[place.contender].values[:, place.column])

    def quartiles(place: Place) -> Span:
        low, middle, high = np.percentile(values_at(place), [25, 50, 75])
        return Span(low, middle, high)

    def draw(axes: Axes, place: Place) -> None:
        values, colour = values_at(place), run_colour(place.contender)
        line = {"color": colour, "linewidth": 0.9}
        _strip(axes, values, place.position, place.width, colour)
        axes.boxplot(
            values,
            positions=[place.position],
            widths=place.width,
            showfliers=False,
            showcaps=False,
            manage_ticks=False,
            boxprops=line,
            whiskerprops=line,
            medianprops={"color": "black", "linewidth": 1.3},
        )

    numbers = range(len(comparison.contenders))
    if has_many_regions(comparison):
        return _regions_down(comparison, numbers, quartiles, "{}")
    return _regions_across(comparison, numbers, draw, "{}")


@paper_style()
def difference_plots(comparison: Comparison) -> bytes:
    def interval(place: Place) -> Span:
        found = comparison.contenders[place.contender].differences[place.column]
        return Span(found.low, found.mean, found.high, bool(found.established))

    def draw(axes: Axes, place: Place) -> None:
        changes = comparison.contenders[place.contender].values - comparison.contenders[0].values
        span, x = interval(place), place.position
        axes.axhline(0, color="#374151", linewidth=0.6, zorder=0.8)
        _strip(
            axes, defined(changes[:, place.column]), x, min(place.width, 0.45), run_colour(place.contender)
        )
        axes.plot([x, x], [span.low, span.high], color="black", linewidth=1.2, marker="_")
        axes.plot(
            x, span.middle, "D", color="black", markersize=4, mfc="black" if span.is_filled else "white"
        )

    numbers = range(1, len(comparison.contenders))
    if has_many_regions(comparison):
        return _regions_down(comparison, numbers, interval, "Change in {}")
    return _regions_across(comparison, numbers, draw, "Change in {}")


def _with_logs(comparison: Comparison) -> dict[int, Contender]:
    """By their numbers, which give their colours."""
    return {number: each for number, each in enumerate(comparison.contenders) if any(each.epochs)}


@paper_style()
def learning_curves(comparison: Comparison) -> bytes | None:
    if not (trained := _with_logs(comparison)):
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


@paper_style()
def dice_against_time(comparison: Comparison) -> bytes | None:
    """A line for each fold's pseudo Dice, and a point for the run's Dice on whole cases."""
    if not (trained := _with_logs(comparison)):
        return None
    figure = Figure(figsize=(WIDTH_INCHES, 3))
    axes = figure.subplots()
    for number, contender in trained.items():
        colour, ends = run_colour(number), []
        for fold in filter(None, contender.epochs):
            minutes = np.cumsum([epoch.seconds for epoch in fold]) / 60
            axes.plot(minutes, [epoch.pseudo_dice for epoch in fold], color=colour, linewidth=0.8, alpha=0.6)
            ends.append(minutes[-1])
        if comparison.regions_of("dice"):
            dice = mean(comparison.case_means(contender, "dice"))
            axes.plot(np.mean(ends), dice, "D", color=colour, markeredgecolor="black", markersize=6, zorder=3)
    axes.set(xlabel="Minutes of training for one fold", ylabel="Validation Dice", xlim=(0, None))
    return _svg(figure, {number: contender.name for number, contender in trained.items()})
