"""`nnunet-axial tune`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import EditionOption, ScoringOption, TaskOption, WorkersOption
from nnunet_axial.terminal import console, print_rows


def tune(
    run: Annotated[Path, typer.Argument(help="A results folder with cross-validation predictions.")],
    edition: EditionOption = None,
    scoring: ScoringOption = None,
    task: TaskOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the choice and save nothing.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Choose post-processing for a model, keeping only what helps on held-out folds."""
    from nnunet_axial.evaluation.postprocessing import RULES, save_rules
    from nnunet_axial.evaluation.tuning import tune_run
    from nnunet_axial.scoring.metrics import METRICS

    result = tune_run(run, edition=edition, scoring=scoring, task=task, workers=workers)
    metric, caveat = METRICS[result.metric], result.scoring.caveat
    console.print(f"Scoring: {result.scoring.title} ({caveat or 'the official rules'})")
    console.print(f"{metric.title} of {len(result.before)} cases in {result.folds} folds")
    for note in result.notes:
        console.print(note)
    console.print()
    rows = [["Rule", "Threshold (mm³)", "Held-out gain", "Kept"]]
    for trial in result.trials:
        kept = "yes" if trial.is_kept else "no"
        rows.append([trial.rule, str(trial.threshold_mm3 or "none"), f"{trial.held_out_gain:+z.5f}", kept])
    print_rows(rows)

    if result.rules.thresholds_mm3:
        means = {"As predicted": result.before.mean(axis=0), "Processed, held out": result.after.mean(axis=0)}
        print_rows(
            [
                ["", *result.scoring.regions],
                *([name, *map(metric.format, row)] for name, row in means.items()),
            ]
        )
        console.print(f"Mean gain: {metric.format_change(result.gain)}")
        console.print(f"Rules: {result.rules.describe()}")
        if any(RULES[name].by_component for name in result.rules.thresholds_mm3):
            console.print("Component rules also remove real small lesions, such as metastases.")
    else:
        console.print("No rule helps on held-out folds, so predictions stay as they are.")
    if dry_run:
        console.print("Nothing was written.\nNext: the same command without --dry-run")
        return
    console.print(f"Wrote {save_rules(result.rules, run)}")
    console.print(f"Next: nnunet-axial predict INPUT OUTPUT --model {shlex.quote(str(run))}")
