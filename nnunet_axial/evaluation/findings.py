"""A comparison in words and tables, for the terminal and every kind of report alike."""

from dataclasses import dataclass

import numpy as np

from nnunet_axial.evaluation.comparison import Comparison, Contender
from nnunet_axial.evaluation.tables import Column
from nnunet_axial.scoring import averages
from nnunet_axial.scoring.metrics import ABSENT, METRICS, Metric
from nnunet_axial.scoring.statistics import ALPHA, Difference, fewest_patients
from nnunet_axial.terminal import some_of

BETTER, WORSE, OPEN = "better", "worse", "not established"
MARKS = {BETTER: "†", WORSE: "‡", OPEN: ""}
FEW_REGIONS = 6  # with more, regions run down a table or figure and not across it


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
    return "; ".join(f"{title} ({some_of(names)})" for title, names in regions.items())


def _main_change(comparison: Comparison, contender: Contender) -> str:
    name = comparison.main_metrics[0]
    metric, regions = METRICS[name], comparison.regions_of(name)
    by_region = {region: contender.differences[column] for region, column in regions.items()}
    assert contender.overall
    if len(regions) > FEW_REGIONS:
        lowest, *_, highest = sorted(by_region, key=lambda region: by_region[region].mean)
        return (
            f"Mean change in {comparison.heading(name)} over the {len(regions)} regions: "
            f"{metric.format_change(contender.overall)}. "
            f"It runs from {metric.format(by_region[lowest].mean, '+')} "
            f"for {lowest} to {metric.format(by_region[highest].mean, '+')} for {highest}."
        )
    changes = [f"{region} {metric.format_change(change)}" for region, change in by_region.items()]
    if len(changes) > 1:
        changes.append(f"their mean {metric.format_change(contender.overall)}")
    return f"Mean change in {comparison.heading(name)}: {'; '.join(changes)}."


def _why_open(comparison: Comparison, contender: Contender) -> str:
    if np.array_equal(contender.values, comparison.contenders[0].values, equal_nan=True):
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

    tone = words[0]
    headline = f"{name} is {tone} than {baseline} in {len(found[tone])} of {total} scores"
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
    seeds = "The findings are about these trained models: another seed may give other results."
    if any(contender.seeds > 1 for contender in comparison.contenders):
        seeds = (
            "Where a run has repeats, the interval also covers the spread between their means, and p is no "
            "less than the level at which that interval reaches zero."
        )
    return (
        "Scores are paired by case. Intervals are 95% bootstrap intervals of the mean difference, "
        "from resampling patients, and hold for one score at a time. p comes from the two-sided Wilcoxon "
        "signed-rank test on each patient's mean difference, with Holm's correction over all "
        f"{comparison.tests} tests. A difference is established if that p is below {ALPHA} and the interval "
        f"lies on the same side of zero, so the chance of any false alarm is at most {ALPHA:.0%}. {seeds}"
    )


def _mean_and_spread(values: np.ndarray, metric: Metric) -> str:
    mean = metric.format(averages.mean(values))
    is_single = len(averages.defined(values)) < 2
    return mean if is_single else f"{mean} ± {metric.format(averages.deviation(values))}"


def _mean_and_median(values: np.ndarray, metric: Metric) -> str:
    return f"{metric.format(averages.mean(values))} ({metric.format(averages.median(values))})"


def summary_tables(comparison: Comparison) -> list[Table]:
    return [_summary_table(comparison, name) for name in comparison.main_metrics]


def _summary_table(comparison: Comparison, name: str) -> Table:
    """One row for each run, as a paper has it; with many regions, one column."""
    metric, regions = METRICS[name], comparison.regions_of(name)
    has_mean = len(regions) > 1
    rows = []
    for contender in comparison.contenders:
        row = [contender.name]
        for column in regions.values():
            mark = MARKS[outcome(contender.differences[column], name)] if contender.differences else ""
            row.append(f"{_mean_and_spread(contender.values[:, column], metric)} {mark}".strip())
        if has_mean:
            row.append(_mean_and_spread(comparison.case_means(contender, name), metric))
        rows.append(row)
    header = ["Model", *regions, *["Mean"] * has_mean]
    has_gaps = np.isnan(comparison.contenders[0].values).any()
    over = "the cases that have the region" if has_gaps else f"cases (n = {len(comparison.cases)})"
    caption = (
        f"{comparison.heading(name)}: mean ± standard deviation over {over}. "
        f"Established against {rows[0][0]}: {MARKS[BETTER]} better, {MARKS[WORSE]} worse."
    )
    if len(regions) <= FEW_REGIONS:
        return Table(caption, header, [rows], "l" * len(header))
    model_names, *by_region, means = (list(column) for column in zip(header, *rows, strict=True))
    return Table(caption, ["Region", *model_names[1:]], [[means], by_region], "l" * len(model_names))


def difference_table(comparison: Comparison, contender: Contender) -> Table:
    baseline = comparison.contenders[0]
    groups: dict[str, list[list[str]]] = {}
    for column, (region, name) in enumerate(comparison.columns):
        metric, difference = METRICS[name], contender.differences[column]
        row = [
            "" if name in groups else comparison.heading(name),
            region,
            _mean_and_median(baseline.values[:, column], metric),
            _mean_and_median(contender.values[:, column], metric),
            metric.format(difference.mean, "+"),
            metric.format_interval(difference) or ABSENT,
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
    rows = [_model_row(contender) for contender in comparison.contenders if contender.run]
    caption = "Size and training. The time is the median in the logs, on whatever hardware each run had."
    header = ["Model", "Parameters", "Seconds per epoch", "Epochs", "Folds", "Seeds"]
    return Table(caption, header, [rows], "lrrrrr") if rows else None


def _model_row(contender: Contender) -> list[str]:
    seconds = [epoch.seconds for fold in contender.epochs for epoch in fold]
    lengths = sorted({int(fold[-1].number) + 1 for fold in contender.epochs if fold})
    size = f"{contender.parameters:,}" if contender.parameters else ABSENT
    time = f"{np.median(seconds):.1f}" if seconds else ABSENT
    epochs = ", ".join(map(str, lengths)) or ABSENT
    return [
        contender.name,
        size,
        time,
        epochs,
        str(len(contender.epochs) // contender.seeds),
        str(contender.seeds),
    ]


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
            tested: list[str | float] = [""] * 6
            if contender.differences:
                found = contender.differences[column]
                tested = [found.mean, found.low, found.high, found.p, found.p_holm, outcome(found, metric)]
            names = [contender.name, comparison.contenders[0].name, region, metric]
            summary = [averages.mean(values), averages.median(values), averages.deviation(values)]
            patients = {
                p for p, value in zip(comparison.patient_ids, values, strict=True) if not np.isnan(value)
            }
            rows.append([*names, *summary, *tested, len(averages.defined(values)), len(patients)])
    return rows
