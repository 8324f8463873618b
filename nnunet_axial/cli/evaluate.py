"""`nnunet-axial evaluate`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnunet_axial.cli.options import (
    EditionOption,
    IncludeSeenOption,
    LabelsOption,
    OverwriteOption,
    PatientsOption,
    ScoringOption,
    TaskOption,
    ToleranceOption,
    WorkersOption,
)
from nnunet_axial.errors import refuse_faults
from nnunet_axial.terminal import console, print_rows, some_of

if TYPE_CHECKING:
    from nnunet_axial.evaluation.tables import ScoreTable

MAX_NAMED = 50
FEW_REGIONS = 6
SHOWN_FOR_MANY = ("dice", "hd95", "surface_dice")


def evaluate(
    predictions: Annotated[Path, typer.Argument(help="A folder or archive of predicted label files.")],
    references: Annotated[Path, typer.Argument(help="A folder of label files, a dataset or a download.")],
    out: Annotated[Path, typer.Option(help="The CSV file for the scores of each case.")],
    tolerance: ToleranceOption = None,
    edition: EditionOption = None,
    scoring: ScoringOption = None,
    task: TaskOption = None,
    labels: LabelsOption = None,
    reference_labels: Annotated[
        Literal["nnunet", "edition"] | None, typer.Option(help="The same for the references.")
    ] = None,
    patients: PatientsOption = None,
    include_seen: IncludeSeenOption = False,
    overwrite: OverwriteOption = False,
    ignore_affine: Annotated[
        bool, typer.Option("--ignore-affine", help="Compare voxel for voxel, with the reference's spacing.")
    ] = False,
    only_predicted: Annotated[
        bool, typer.Option("--only-predicted", help="Leave out references that have no prediction.")
    ] = False,
    workers: WorkersOption = None,
) -> None:
    """Score predictions: as nnU-Net does, with distances, or for BraTS by the official rules."""
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.evaluation.evaluate import evaluate_folders
    from nnunet_axial.evaluation.tables import claim_table, companion_of, write_table

    claim_table(out, overwrite)
    result = evaluate_folders(
        predictions,
        references,
        tolerance=tolerance,
        edition=edition,
        scoring=scoring,
        task=task,
        labels=labels,
        reference_labels=reference_labels,
        patients=patients,
        ignore_affine=ignore_affine,
        only_predicted=only_predicted,
        keep_going=True,
        workers=workers,
    )
    write_table(result.table, out, overwrite=overwrite)

    console.print(describe_choice(result.convention))
    if result.scoring.edition:
        console.print(f"Edition: {result.scoring.edition}")
    console.print(f"Scoring: {result.scoring.describe()}")
    console.print(f"Predictions: {'; '.join(result.prediction_orders)}")
    console.print(f"References: {'; '.join(result.reference_orders)}")
    seen = set(result.table.seen)
    if counted := [case for case in result.table.scores if include_seen or case not in seen]:
        _show_summary(result.table, counted)
    if seen:
        console.print(describe_seen(seen, include_seen))
    for note in result.notes:
        console.print(note)
    if missing := result.table.missing:
        console.print(f"No prediction, so the worst scores ({len(missing)}): {some_of(missing, MAX_NAMED)}.")
        console.print("If these were never meant to be predicted, pass --only-predicted.")
    console.print(f"Wrote {out}, and the rules used to {companion_of(out)}")
    refuse_faults(result.faults, "Those cases are not in the table or the means.")
    console.print(
        f"Next: nnunet-axial compare BASELINE.csv {shlex.quote(str(out.absolute()))} --out report.html"
    )


def _show_summary(table: "ScoreTable", cases: list[str]) -> None:
    from nnunet_axial.scoring.metrics import METRICS

    regions = list(dict.fromkeys(region for region, _ in table.columns))
    metrics = list(dict.fromkeys(metric for _, metric in table.columns))
    has_many = len(regions) > FEW_REGIONS
    rows = [["", *regions, *["Mean"] * (len(regions) > 1)]]
    for metric in metrics:
        if not has_many or metric in SHOWN_FOR_MANY:
            unit = table.unit if METRICS[metric].has_image_unit else "voxels"
            name = f"{metric} ({unit})" if METRICS[metric].kind == "distance" else metric
            rows.append([name, *_summaries(table, cases, metric, regions)])
    count = len(cases)
    console.print(f"\nMean (median) of {count} {'case' if count == 1 else 'cases'}")
    print_rows([list(column) for column in zip(*rows, strict=True)] if has_many else rows)


def _summaries(table: "ScoreTable", cases: list[str], metric: str, regions: list[str]) -> list[str]:
    """For each region, and then the mean of their means, which is nnU-Net's `foreground_mean`."""
    import numpy as np

    from nnunet_axial.scoring.averages import mean, median
    from nnunet_axial.scoring.metrics import METRICS

    text = METRICS[metric].format
    by_region = table.values(cases, [(region, metric) for region in regions]).T
    cells = [f"{text(mean(values))} ({text(median(values))})" for values in by_region]
    overall = mean(np.array([mean(values) for values in by_region]))
    return [*cells, text(overall)] if len(regions) > 1 else cells


def describe_seen(seen: set[str], are_counted: bool) -> str:
    effect = "flatter the means" if are_counted else "are left out of the means; --include-seen counts them"
    return (
        f"The model was trained on the patients of {len(seen)} case(s): {some_of(sorted(seen))}. "
        f"They are marked in the table, and {effect}."
    )
