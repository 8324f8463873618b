"""A comparison in words and tables, for the terminal and every kind of report alike."""

import math
from dataclasses import dataclass

import numpy as np

from nnunet_axial.evaluation.comparison import Comparison, Contender
from nnunet_axial.evaluation.tables import Column
from nnunet_axial.scoring.metrics import METRICS, Metric
from nnunet_axial.scoring.statistics import ALPHA, Difference, fewest_patients

BETTER, WORSE, OPEN = "better", "worse", "not established"
MARKS = {BETTER: "†", WORSE: "‡", OPEN: ""}
ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Verdict:
    headline: str
    details: list[str]
    tone: str


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    groups: list[list[list[str]]]
    """Rows, in groups that are set apart by a little space."""
    align: str
    """`l` or `r` for each column."""


def outcome(difference: Difference, metric: str) -> str:
    if not difference.established:
        return OPEN
    return BETTER if (difference.established > 0) == METRICS[metric].higher_is_better else WORSE


def _listed(columns: list[Column]) -> str:
    regions: dict[str, list[str]] = {}
    for region, metric in columns:
        regions.setdefault(METRICS[metric].title, []).append(region)
    return "; ".join(f"{title} ({', '.join(names)})" for title, names in regions.items())


def _main_change(comparison: Comparison, contender: Contender) -> str:
    name = comparison.main_metrics[0]
    changes = []
    for region, column in comparison.regions_of(name).items():
        changes.append(f"{region} {METRICS[name].format_change(contender.differences[column])}")
    if contender.overall and len(changes) > 1:
        changes.append(f"their mean {METRICS[name].format_change(contender.overall)}")
    return f"Mean change in {METRICS[name].heading}: {'; '.join(changes)}."


def _why_open(comparison: Comparison, contender: Contender) -> str:
    if np.array_equal(contender.values, comparison.contenders[0].values):
        return "Their scores are identical in every case."
    if comparison.patients < (needed := fewest_patients(comparison.tests)):
        return f"There are too few patients to establish anything: these tests need at least {needed}."
    return "That does not show that they are equal: the intervals say how far apart they may be."


def verdict(comparison: Comparison, contender: Contender) -> Verdict:
    name, baseline, total = contender.name, comparison.contenders[0].name, len(comparison.columns)
    found: dict[str, list[Column]] = {BETTER: [], WORSE: [], OPEN: []}
    for column, difference in zip(comparison.columns, contender.differences, strict=True):
        found[outcome(difference, column[1])].append(column)
    words, change = [word for word in (BETTER, WORSE) if found[word]], _main_change(comparison, contender)
    if not words:
        headline = f"A difference between {name} and {baseline} is not established."
        return Verdict(headline, [_why_open(comparison, contender), change], "open")

    headline, tone = (
        f"{name} is {words[0]} than {baseline} in {len(found[words[0]])} of {total} scores",
        words[0],
    )
    if len(words) == 2:
        headline, tone = f"{headline}, and worse in {len(found[WORSE])}", "open"
    elif not any(metric in comparison.main_metrics for _, metric in found[tone]):
        main = " or ".join(METRICS[metric].title for metric in comparison.main_metrics)
        headline, tone = f"{headline}, but no difference is established in {main}", "open"
    details = [f"{word.capitalize()}: {_listed(found[word])}." for word in words]
    if found[OPEN]:
        details.append(f"In the other {len(found[OPEN])}, a difference is not established.")
    return Verdict(f"{headline}.", [*details, change], tone)


def verdicts(comparison: Comparison) -> list[Verdict]:
    return [verdict(comparison, contender) for contender in comparison.contenders[1:]]


def basis(comparison: Comparison) -> str:
    return f"Cases: {len(comparison.cases)}. Patients: {comparison.patients}. Scoring: {comparison.scoring}."


def method(comparison: Comparison) -> str:
    return (
        "Scores are paired by case. Intervals are 95% bootstrap intervals of the mean difference, "
        "from resampling patients, and hold for one score at a time. p comes from the two-sided Wilcoxon "
        "signed-rank test on each patient's mean difference, with Holm's correction over all "
        f"{comparison.tests} tests. A difference is established if that p is below {ALPHA} and the interval "
        f"lies on the same side of zero, so the chance of any false alarm is at most {ALPHA:.0%}. The "
        "findings are about these trained models: another seed may give other results."
    )


def _mean_and_spread(values: np.ndarray, metric: Metric) -> str:
    spread = f" ± {metric.format(values.std(ddof=1))}" if len(values) > 1 else ""
    return metric.format(values.mean()) + spread


def summary_tables(comparison: Comparison) -> list[Table]:
    """One row for each run, as a paper has it."""
    tables = []
    for name in comparison.main_metrics:
        metric, regions, rows = METRICS[name], comparison.regions_of(name), []
        for contender in comparison.contenders:
            rows.append([contender.name])
            for column in regions.values():
                mark = MARKS[outcome(contender.differences[column], name)] if contender.differences else ""
                rows[-1].append(f"{_mean_and_spread(contender.values[:, column], metric)} {mark}".strip())
            if len(regions) > 1:
                rows[-1].append(
                    _mean_and_spread(contender.values[:, [*regions.values()]].mean(axis=1), metric)
                )
        caption = (
            f"{metric.heading}: mean ± standard deviation over cases (n = {len(comparison.cases)}). "
            f"Established against the first row: {MARKS[BETTER]} better, {MARKS[WORSE]} worse."
        )
        header = ["Model", *regions, *["Mean"] * (len(regions) > 1)]
        tables.append(Table(caption, header, [rows], "l" * len(header)))
    return tables


def difference_table(comparison: Comparison, contender: Contender) -> Table:
    baseline = comparison.contenders[0]
    groups: dict[str, list[list[str]]] = {}
    for column, ((region, name), difference) in enumerate(
        zip(comparison.columns, contender.differences, strict=True)
    ):
        text = METRICS[name].format
        both = baseline.values[:, column], contender.values[:, column]
        row = [
            "" if name in groups else METRICS[name].heading,
            region,
            *(f"{text(values.mean())} ({text(np.median(values))})" for values in both),
            text(difference.mean, "+"),
            METRICS[name].format_interval(difference) or ABSENT,
            "< 0.001" if difference.p_holm < 0.001 else f"{difference.p_holm:.3f}",
            outcome(difference, name),
        ]
        groups.setdefault(name, []).append(row)
    header = [
        "Metric",
        "Region",
        baseline.name,
        contender.name,
        "Difference",
        "95% interval",
        "p (Holm)",
        "Result",
    ]
    caption = (
        f"{contender.name} against {baseline.name}: mean (median) over cases, and the mean paired difference."
    )
    return Table(caption, header, list(groups.values()), "llrrrrrl")


def model_table(comparison: Comparison) -> Table | None:
    rows = []
    for contender in comparison.contenders:
        if contender.run:
            seconds = [epoch.seconds for fold in contender.epochs for epoch in fold]
            lengths = sorted({int(fold[-1].number) + 1 for fold in contender.epochs if fold})
            size = f"{contender.parameters:,}" if contender.parameters else ABSENT
            time = f"{np.median(seconds):.1f}" if seconds else ABSENT
            rows.append(
                [
                    contender.name,
                    size,
                    time,
                    ", ".join(map(str, lengths)) or ABSENT,
                    str(len(contender.epochs)),
                ]
            )
    caption = "Size and training. The time is the median in the logs, on whatever hardware each run had."
    header = ["Model", "Parameters", "Seconds per epoch", "Epochs", "Folds"]
    return Table(caption, header, [rows], "lrrrr") if rows else None


def settings_table(comparison: Comparison) -> Table | None:
    settings = {each.name: each.run.settings() for each in comparison.contenders if each.run}
    keys = dict.fromkeys(key for of_run in settings.values() for key in of_run)
    rows = [[key, *(of_run.get(key, ABSENT) for of_run in settings.values())] for key in keys]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    caption = f"The settings in which the runs differ. {ABSENT} means that a run does not record the setting."
    return Table(caption, ["Setting", *settings], [rows], "l" * (1 + len(settings))) if rows else None


def statistics_rows(comparison: Comparison) -> list[list[str | float]]:
    """Every figure at full precision, under a header."""
    header = (
        "model,baseline,region,metric,mean,median,sd,difference,ci_low,ci_high,p,p_holm,result,cases,patients"
    )
    rows: list[list[str | float]] = [[*header.split(",")]]
    for contender in comparison.contenders:
        for column, (region, metric) in enumerate(comparison.columns):
            values = contender.values[:, column]
            spread = float(values.std(ddof=1)) if len(values) > 1 else math.nan
            tested: list[str | float] = [""] * 6
            if contender.differences:
                found = contender.differences[column]
                tested = [found.mean, found.low, found.high, found.p, found.p_holm, outcome(found, metric)]
            names = [contender.name, comparison.contenders[0].name, region, metric]
            centres = [float(values.mean()), float(np.median(values))]
            rows.append([*names, *centres, spread, *tested, len(comparison.cases), comparison.patients])
    return rows
