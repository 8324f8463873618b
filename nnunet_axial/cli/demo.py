"""`nnunet-axial demo`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import DeviceOption
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import console

MARKER = ".nnunet-axial-demo"
SETTINGS = ("epochs=3", "steps_per_epoch=40", "validation_steps=4", "patch_size=32,32,32", "seed=0")
OURS, STOCK = "1/aabts", "1/nnunet"


def demo(
    folder: Annotated[Path, typer.Argument(help="A new folder for all that the demo makes.")] = Path(
        "nnunet-axial-demo"
    ),
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Train stock nnU-Net too, and compare the two. Takes longer.")
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Try the commands on generated phantoms. Your own nnU-Net folders are not touched."""
    from nnunet_axial.brats.phantoms import write_phantoms

    folder = folder.absolute()
    if folder.exists() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise InputError(f"{folder} is not empty. Name a new folder for the demo.")
    roots = {name: folder / name for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    for root in roots.values():
        root.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()

    def run(*arguments: str) -> None:
        console.print(f"\n$ nnunet-axial {shlex.join(arguments)}", style="bold")
        environment = os.environ | {name: str(root) for name, root in roots.items()}
        command = [sys.executable, "-m", "nnunet_axial", *arguments]
        if subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
            raise InputError("The demo stopped at that command. Run it again to go on.")

    console.print(f"Generating 15 phantoms to train on and 4 to test on, in {folder}")
    write_phantoms(folder / "training", 15)
    unseen = write_phantoms(folder / "unseen", 4, seed=1, first_number=100)
    on_device = ("--device", device) if device else ()
    if not (roots["nnUNet_raw"] / "Dataset001_Phantoms").exists():
        run("convert", "training", "--id", "1", "--name", "Phantoms")
    variants = ("--variant", "aabts", *(("--variant", "nnunet") if baseline else ()))
    settings = (word for setting in (*SETTINGS, "learning_rate=1e-3") for word in ("--set", setting))
    run("train", "1", *variants, "--fold", "0", *settings, *on_device)
    run("predict", "unseen", "predictions", "--model", OURS, "--fast", *on_device)
    run("evaluate", "predictions", "unseen", "--out", "scores.csv")
    run("submit", "predictions", "--cases", "unseen", "--out", "submission.zip", "--overwrite")
    if baseline:
        run("compare", STOCK, OURS, "--out", "report.html")
    _save_overlay(folder, unseen[0])
    console.print(f"\nWrote {folder / 'overlay.png'}, which shows an unseen phantom and its prediction.")
    console.print("Next: nnunet-axial train YOUR_DATASET --variant nnunet --variant aabts")


def _save_overlay(folder: Path, case: str) -> None:
    from nnunet_axial.brats.convention import KEYS
    from nnunet_axial.brats.editions import edition_named
    from nnunet_axial.data.nifti import read_labels, read_volume
    from nnunet_axial.evaluation.overlays import save_overlay
    from nnunet_axial.outputs import Outputs

    scan = read_volume(folder / "unseen" / case / f"{case}_flair.nii.gz").as_image()
    reference = read_labels(folder / "unseen" / case / f"{case}_seg.nii.gz").voxels
    predicted = read_labels(folder / "predictions" / f"{case}.nii.gz").voxels
    legend = {value: KEYS[tissue] for tissue, value in edition_named("2021").labels.items()}
    with Outputs(folder, overwrite=True).staging("overlay.png") as path:
        save_overlay(path, scan, reference, {"AABTS-Net": predicted}, legend, "FLAIR")
