"""`nnunet-axial compare`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import (
    EditionOption,
    OverwriteOption,
    PatientsOption,
    ScoringOption,
    TaskOption,
    ToleranceOption,
    WorkersOption,
)
from nnunet_axial.terminal import console, print_rows, some_of

MAX_SETTINGS = 15


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Runs or score tables, the baseline first.")],
    out: Annotated[Path, typer.Option(help="The HTML page. Tables go beside it as .md, .tex and .csv.")],
    name: Annotated[list[str] | None, typer.Option(help="What to call each run, in their order.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Test only these. Choose them before you see the results.")
    ] = None,
    common: Annotated[bool, typer.Option("--common", help="Use the cases that all the runs have.")] = False,
    overlays: Annotated[bool, typer.Option(help="Show slices of five cases in the page.")] = True,
    patients: PatientsOption = None,
    overwrite: OverwriteOption = False,
    tolerance: ToleranceOption = None,
    edition: EditionOption = None,
    scoring: ScoringOption = None,
    task: TaskOption = None,
    workers: WorkersOption = None,
) -> None:
    """Say whether models beat a baseline, in a report with tables and figures."""
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.evaluation import findings
    from nnunet_axial.evaluation.comparison import compare_runs
    from nnunet_axial.evaluation.report import report_paths, write_report

    report_paths(out, overwrite)
    comparison = compare_runs(
        runs,
        names=name or (),
        metrics=metric or (),
        common=common,
        patients=patients,
        tolerance=tolerance,
        edition=edition,
        scoring=scoring,
        task=task,
        count_parameters=_count_parameters,
        workers=workers,
    )
    paths = write_report(comparison, out, overlays=overlays, overwrite=overwrite)

    console.print(describe_choice(comparison.convention))
    console.print(findings.basis(comparison))
    for verdict in findings.verdicts(comparison):
        console.print(f"\n{verdict.headline}", style="bold")
        console.print("\n".join(f"  {detail}" for detail in verdict.details))
    console.print()
    if models := findings.model_table(comparison):
        print_rows([models.header, *models.groups[0]])
    if settings := findings.settings_table(comparison):
        console.print(f"The runs differ in: {some_of([row[0] for row in settings.groups[0]], MAX_SETTINGS)}.")
    for note in comparison.notes:
        console.print(note)
    console.print(f"Wrote {', '.join(map(str, paths))}")
    console.print(f"Next: open {shlex.quote(str(out))} in a browser")


def _count_parameters(model_folder: Path) -> int:
    """PyTorch is loaded only when there is a model to count."""
    from nnunet_axial.analysis.sizes import count_parameters

    return count_parameters(model_folder)
