"""`nnunet-axial predict`."""

import gc
import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import (
    CheckpointOption,
    DeviceOption,
    FastOption,
    FoldsOption,
    MirroringOption,
    ModelsOption,
    PostprocessingOption,
    WrittenEditionOption,
)
from nnunet_axial.terminal import console


def predict(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="BraTS cases as downloaded, one case, or `_0000` files.")
    ],
    output: Annotated[Path, typer.Argument(help="The folder for <id>.nii.gz.")],
    model: ModelsOption,
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    fast: FastOption = False,
    mirroring: MirroringOption = True,
    edition: WrittenEditionOption = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Save them as .npz too.")] = False,
    postprocessing: PostprocessingOption = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace other programs' predictions.")
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Segment cases with our models or stock nnU-Net's, in the labels of their BraTS edition."""
    # Imports make no garbage, but Python would spend a second looking for it, and another as it exits.
    gc.disable()
    from nnunet_axial.errors import refuse_faults
    from nnunet_axial.inference.batch import VOLUMES, predict_folder
    from nnunet_axial.inference.predictor import Predictor

    gc.freeze()
    gc.enable()

    predictor = Predictor(
        model, folds=fold or (), checkpoint=checkpoint, device=device, mirroring=mirroring, fast=fast,
        postprocessing=postprocessing,
    )  # fmt: skip
    for folder, loaded in zip(model, predictor.models, strict=True):
        folds = ", ".join(path.parent.name for path in loaded.checkpoints)
        console.print(f"Model: {folder} ({folds}) on {loaded.device}")
    if predictor.rules:
        console.print(f"Post-processing: {predictor.rules.describe()}")
    elif predictor.ignores_rules:
        console.print("Post-processing: none, because these models were not tuned to the same rules")

    def show(case_id: str, volumes_ml: dict[str, float]) -> None:
        console.print(f"{case_id}: " + ", ".join(f"{name} {ml:.1f} mL" for name, ml in volumes_ml.items()))

    report = predict_folder(
        predictor,
        source,
        output,
        edition=edition,
        probabilities=probabilities,
        overwrite=overwrite,
        on_case=show,
    )
    if report.volumes_ml:
        editions = ", ".join(sorted({report.editions[case_id].name for case_id in report.volumes_ml}))
        skipped = f" ({len(report.skipped)} already done)" if report.skipped else ""
        console.print(f"Wrote {len(report.volumes_ml)} predictions{skipped} and {VOLUMES} to {output}")
        console.print(f"Labels: edition {editions}")
    refuse_faults(report.faults, "Those cases were not predicted.")
    console.print(f"Next: nnunet-axial evaluate {shlex.quote(str(output))} REFERENCES --out scores.csv")
