"""`nnunet-axial train`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import DeviceOption, FoldsOption, PatientsOption
from nnunet_axial.terminal import console


def train(
    dataset: Annotated[str, typer.Argument(help="The dataset's number or name.")],
    variant: Annotated[list[str] | None, typer.Option(help="Repeat it for a study. Default: aabts.")] = None,
    fold: FoldsOption = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="`nnunet-axial variants` lists them."),
    ] = None,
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
) -> None:
    """Train variants x folds. Finished runs are skipped and unfinished ones go on with their settings."""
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
        npz=npz,
        device=device,
        slurm=sbatch if slurm else None,
    )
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
    names = [shlex.quote(short_name(folder)) for folder in baseline_first]
    if len(names) > 1 and fold != ["all"]:
        console.print(f"Next: nnunet-axial compare {' '.join(names)} --out report.html")
    else:
        console.print(f"Next: nnunet-axial predict INPUT OUTPUT --model {names[-1]}")
