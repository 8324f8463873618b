"""`nnunet-axial export`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import CheckpointOption, FoldsOption, OverwriteOption
from nnunet_axial.terminal import console


def export(
    run: Annotated[Path, typer.Argument(help="A results folder, or DATASET/VARIANT.")],
    out: Annotated[Path, typer.Option(help="The folder for the ONNX files and model.json.")],
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    overwrite: OverwriteOption = False,
) -> None:
    """Write each fold as ONNX, with all that a deployer needs to know, and check it against PyTorch."""
    from nnunet_axial.export.onnx_files import export_onnx

    written = export_onnx(run, out, folds=fold or (), checkpoint=checkpoint, overwrite=overwrite)
    for path, error in written.errors.items():
        console.print(f"Wrote {path}: ONNX Runtime's logits are within {error:.1e} of PyTorch's")
    console.print(f"Wrote {written.description}: channels, normalisation, spacing, patch and labels")
