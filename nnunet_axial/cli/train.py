"""`nnunet-axial train`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_axial.cli.options import DeviceOption, FoldsOption, PatientsOption
from nnunet_axial.terminal import console

if TYPE_CHECKING:
    from nnunet_axial.training.preview import Preview


def train(
    dataset: Annotated[str, typer.Argument(help="The dataset's number or name.")],
    variant: Annotated[list[str] | None, typer.Option(help="Repeat it for a study. Default: aabts.")] = None,
    fold: FoldsOption = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="`nnunet-axial variants` lists them."),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="For each fold on this machine, such as 30m or 2h.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Repeat each run with this many seeds.")] = 1,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="Start aabts-concat from this stock checkpoint or run."),
    ] = None,
    tag: Annotated[str | None, typer.Option(help="Added to each run's name, to keep it apart.")] = None,
    configuration: Annotated[str | None, typer.Option(help="Build on this, not on 3d_fullres or 2d.")] = None,
    plans: Annotated[str, typer.Option(help="Such as nnUNetResEncUNetMPlans.")] = "nnUNetPlans",
    patients: PatientsOption = None,
    npz: Annotated[bool, typer.Option("--npz", help="Keep the validation's probabilities.")] = False,
    device: DeviceOption = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as a job array.")] = False,
    slurm_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For sbatch, such as partition=gpu.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show each run and its memory; train nothing.")
    ] = False,
    card_gib: Annotated[
        float | None, typer.Option(min=0.1, help="With --dry-run: the memory of a GPU that is not here.")
    ] = None,
) -> None:
    """Train variants x folds. Finished runs are skipped and unfinished ones go on with their settings."""
    from nnunet_axial.data.repeats import ALL_SEEDS, without_seed
    from nnunet_axial.data.run_folders import short_name
    from nnunet_axial.recipes.choices import parse_pairs
    from nnunet_axial.training.launch import train_variants

    sbatch = parse_pairs((option.lstrip("-") for option in slurm_option or ()), "--slurm-option")
    training = train_variants(
        dataset,
        variant or (),
        folds=fold or (),
        settings=parse_pairs(settings or (), "--set"),
        start_from=start_from,
        tag=tag,
        configuration=configuration,
        plans=plans,
        patients=patients,
        budget=budget,
        seeds=seeds,
        npz=npz,
        device=device,
        slurm=sbatch if slurm else None,
        dry_run=dry_run,
        card_gib=card_gib,
    )
    if dry_run:
        for each in training.previews:
            _show_preview(each)
        console.print("Nothing was trained.\nNext: the same command without --dry-run")
        return
    if training.jobs:
        for title, job in training.jobs.items():
            console.print(f"{title}: job {job}")
        when = (
            "once they have ended, for the cascade"
            if training.awaits_first_stage
            else "for any job that fails"
        )
        console.print(f"Logs go to {training.logs}\nNext: squeue --me; run this command again {when}")
        return
    console.print("Wrote " + "\n      ".join(map(str, training.folders)))
    baseline_first = sorted(training.folders, key=lambda folder: not folder.name.startswith("PlainNnUNet"))
    names = [short_name(folder) for folder in baseline_first]
    contenders = list(dict.fromkeys(without_seed(name) + ALL_SEEDS for name in names)) if seeds > 1 else names
    if len(contenders) > 1 and fold != ["all"]:
        console.print(f"Next: nnunet-axial compare {shlex.join(contenders)} --out report.html")
    else:
        console.print(f"Next: nnunet-axial predict INPUT OUTPUT --model {shlex.quote(names[-1])}")


def _show_preview(run: "Preview") -> None:
    length = f"{run.steps:,} steps" if run.steps else f"{run.epochs} passes over the slices"
    room = f" of {run.room_bytes / 2**30:.1f}" if run.room_bytes else ""
    console.print(f"{run.name}: {run.network}, {run.parameters:,} parameters", style="bold")
    console.print(f"  patch {'x'.join(map(str, run.patch))}, batch {run.batch}, {length} for each fold")
    console.print(f"  peak memory about {run.peak_bytes / 2**30:.1f}{room} GiB on {run.device}")
    if run.advice:
        console.print(f"  That does not fit. {run.advice}")
