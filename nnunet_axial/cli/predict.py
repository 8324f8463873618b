"""`nnunet-axial predict`."""

import gc
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_axial.cli.options import (
    CheckpointOption,
    DeviceOption,
    FastOption,
    FoldsOption,
    MirroringOption,
    ModelsOption,
    OverwriteOption,
    PatientsOption,
    PostprocessingOption,
    PrecisionOption,
    UnfamiliarOption,
    WrittenEditionOption,
)
from nnunet_axial.errors import refuse_faults
from nnunet_axial.terminal import console, some_of

if TYPE_CHECKING:
    from nnunet_axial.inference.predictor import Labelling, Sizes

MAX_REGIONS_SHOWN = 6


def predict(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT", help="A folder or archive of `_0000` files, one case, or a BraTS download."
        ),
    ],
    output: Annotated[Path, typer.Argument(help="The folder for the label files.")],
    model: ModelsOption,
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    fast: FastOption = False,
    precision: PrecisionOption = "auto",
    mirroring: MirroringOption = True,
    edition: WrittenEditionOption = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Save them as .npz too.")] = False,
    postprocessing: PostprocessingOption = True,
    allow_unfamiliar: UnfamiliarOption = False,
    patients: PatientsOption = None,
    overwrite: OverwriteOption = False,
    device: DeviceOption = None,
) -> None:
    """Segment cases with our models or stock nnU-Net's."""
    # Imports make no garbage, but Python would spend a second looking for it, and another as it exits.
    gc.disable()
    from nnunet_axial.inference.batch import VOLUMES, predict_folder
    from nnunet_axial.inference.predictor import Predictor

    gc.freeze()
    gc.enable()

    predictor = Predictor(
        model,
        folds=fold or (),
        checkpoint=checkpoint,
        device=device,
        mirroring=mirroring,
        fast=fast,
        precision=precision,
        postprocessing=postprocessing,
        allow_unfamiliar=allow_unfamiliar,
    )
    for stage in (stage for loaded in predictor.models for stage in loaded.stages):
        folds = ", ".join(path.parent.name for path in stage.checkpoints)
        numbers = " in int8" if stage.precision == "int8" else ""
        console.print(f"Model: {stage.checkpoints[0].parents[1]} ({folds}) on {stage.device}{numbers}")
    report = predict_folder(
        predictor,
        source,
        output,
        edition=edition,
        probabilities=probabilities,
        patients=patients,
        overwrite=overwrite,
        on_start=_show_labelling,
        on_case=_show_case,
    )
    if report.sizes:
        skipped = f" ({len(report.skipped)} already done)" if report.skipped else ""
        console.print(f"Wrote {len(report.sizes)} predictions{skipped} and {VOLUMES} to {output}")
        console.print(f"Labels: {report.describe_labels()}")
    if report.turned:
        console.print(f"Turned to the training scans' orientation and back: {some_of(sorted(report.turned))}")
    if report.seen:
        console.print(f"The model was trained on the patients of: {some_of(report.seen)}")
    refuse_faults(report.faults, "Those cases were not predicted.")
    console.print(f"Next: nnunet-axial evaluate {shlex.quote(str(output))} REFERENCES --out scores.csv")


def _show_labelling(labelling: "Labelling") -> None:
    from nnunet_axial.conventions import describe_choice

    console.print(describe_choice(labelling.convention))
    if labelling.rules:
        console.print(f"Post-processing: {labelling.rules.describe()}")
    elif labelling.ignores_rules:
        console.print("Post-processing: none, because these models were not tuned to the same rules")


def _show_case(case_id: str, sizes: "Sizes") -> None:
    if len(sizes.by_region) > MAX_REGIONS_SHOWN:
        found = sum(size > 0 for size in sizes.by_region.values())
        console.print(f"{case_id}: found {found} of {len(sizes.by_region)} classes")
        return
    decimals = 0 if sizes.unit == "px" else 1
    listed = (f"{name} {size:.{decimals}f} {sizes.unit}" for name, size in sizes.by_region.items())
    console.print(f"{case_id}: {', '.join(listed)}")
