"""`nnunet-axial evaluate`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_axial.cli.options import EditionOption, LabelsOption, ScoringOption, TaskOption, WorkersOption
from nnunet_axial.terminal import console, print_rows, some_of

if TYPE_CHECKING:
    from nnunet_axial.evaluation.tables import ScoreTable

MAX_NAMED = 50


def evaluate(
    predictions: Annotated[Path, typer.Argument(help="A folder or archive of predicted label files.")],
    references: Annotated[Path, typer.Argument(help="A BraTS download, or a folder of label files.")],
    out: Annotated[Path, typer.Option(help="The CSV file for the scores of each case.")],
    edition: EditionOption = None,
    scoring: ScoringOption = None,
    task: TaskOption = None,
    labels: LabelsOption = None,
    ignore_affine: Annotated[
        bool, typer.Option("--ignore-affine", help="Compare voxel for voxel, with the reference's spacing.")
    ] = False,
    only_predicted: Annotated[
        bool, typer.Option("--only-predicted", help="Leave out references that have no prediction.")
    ] = False,
    workers: WorkersOption = None,
) -> None:
    """Score predictions by the official BraTS rules."""
    from nnunet_axial.evaluation.evaluate import evaluate_folders
    from nnunet_axial.evaluation.tables import companion_of, prepare_table, write_table

    prepare_table(out)
    result = evaluate_folders(
        predictions, references, edition=edition, scoring=scoring, task=task, labels=labels,
        ignore_affine=ignore_affine, only_predicted=only_predicted, workers=workers,
    )  # fmt: skip
    write_table(result.table, out)

    console.print(f"Edition: {result.scoring.edition.name}")
    console.print(f"Scoring: {result.scoring.title} ({result.scoring.caveat or 'the official rules'})")
    console.print(f"Predictions: {'; '.join(result.prediction_orders)}")
    console.print(f"References: {'; '.join(result.reference_orders)}")
    _show_summary(result.table)
    for note in result.notes:
        console.print(note)
    if missing := result.table.missing:
        console.print(f"No prediction, so the worst scores ({len(missing)}): {some_of(missing, MAX_NAMED)}.")
        console.print("If these were never meant to be predicted, pass --only-predicted.")
    console.print(f"Wrote {out}, and the rules used to {companion_of(out)}")
    console.print(
        f"Next: nnunet-axial compare BASELINE.csv {shlex.quote(str(out.absolute()))} --out report.html"
    )


def _show_summary(table: "ScoreTable") -> None:
    import numpy as np

    from nnunet_axial.scoring.metrics import METRICS

    cases = list(table.scores)
    regions, metrics = (list(dict.fromkeys(names)) for names in zip(*table.columns, strict=True))
    rows = [["", *regions]]
    for metric in metrics:
        values, text = table.values(cases, [(region, metric) for region in regions]), METRICS[metric].format
        name = f"{metric} (mm)" if METRICS[metric].kind == "distance" else metric
        rows.append([name, *(f"{text(column.mean())} ({text(np.median(column))})" for column in values.T)])
    console.print(f"\nMean (median) of {len(cases)} {'case' if len(cases) == 1 else 'cases'}")
    print_rows(rows)
