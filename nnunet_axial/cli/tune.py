"""`nnunet-axial tune`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_axial.cli.options import (
    EditionOption,
    OverwriteOption,
    PatientsOption,
    ScoringOption,
    TaskOption,
    WorkersOption,
)
from nnunet_axial.terminal import console, print_rows

if TYPE_CHECKING:
    from nnunet_axial.evaluation.tuning import Tuning


def tune(
    run: Annotated[Path, typer.Argument(help="A results folder, or DATASET/VARIANT.")],
    metric: Annotated[str | None, typer.Option(help="What to improve. Default: the scoring's Dice.")] = None,
    edition: EditionOption = None,
    scoring: ScoringOption = None,
    task: TaskOption = None,
    patients: PatientsOption = None,
    overwrite: OverwriteOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the choice and save nothing.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Choose post-processing for a model, keeping only what helps on held-out folds."""
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.data.run_folders import locate_run
    from nnunet_axial.evaluation.postprocessing import RULES_FILE, save_rules
    from nnunet_axial.evaluation.tuning import tune_run
    from nnunet_axial.outputs import Outputs
    from nnunet_axial.scoring.metrics import METRICS

    if not dry_run:
        Outputs(locate_run(run), overwrite).claim(RULES_FILE)
    result = tune_run(
        run, metric=metric, patients=patients, edition=edition, scoring=scoring, task=task, workers=workers
    )
    console.print(describe_choice(result.convention))
    console.print(f"Scoring: {result.scoring.describe()}")
    console.print(f"{METRICS[result.metric].title} of {len(result.before)} cases in {result.folds} folds")
    for note in result.notes:
        console.print(note)
    console.print()
    rows = [["Rule", f"Threshold ({result.rules.unit})", "Held-out gain", "Kept"]]
    for trial in result.trials:
        threshold = f"{trial.threshold_mm3:g}" if trial.threshold_mm3 else "none"
        rows.append([trial.rule, threshold, f"{trial.held_out_gain:+z.5f}", "yes" if trial.is_kept else "no"])
    print_rows(rows)
    if result.rules.thresholds_mm3:
        _show_gain(result)
    else:
        console.print("No rule helps on held-out folds, so predictions stay as they are.")
    if dry_run:
        console.print("Nothing was written.\nNext: the same command without --dry-run")
        return
    console.print(f"Wrote {save_rules(result.rules, result.folder, overwrite=overwrite)}")
    console.print(f"Next: nnunet-axial predict INPUT OUTPUT --model {shlex.quote(str(run))}")


def _show_gain(result: "Tuning") -> None:
    from nnunet_axial.scoring.averages import mean
    from nnunet_axial.scoring.metrics import METRICS

    metric, rules = METRICS[result.metric], result.rules
    rows = [["", "As predicted", "Processed, held out"]]
    for region, before, after in zip(result.scoring.regions, result.before.T, result.after.T, strict=True):
        rows.append([region, metric.format(mean(before)), metric.format(mean(after))])
    print_rows(rows)
    console.print(
        f"Mean {'gain' if metric.higher_is_better else 'change'}: {metric.format_change(result.gain)}"
    )
    console.print(f"Rules: {rules.describe()}")
    if any(rules.known[name].by_component for name in rules.thresholds_mm3):
        console.print("Component rules also remove real small structures, such as metastases.")
