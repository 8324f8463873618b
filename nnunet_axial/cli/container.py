"""`nnunet-axial container`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import (
    CheckpointOption,
    FastOption,
    FoldsOption,
    MirroringOption,
    ModelsOption,
    PostprocessingOption,
    UnfamiliarOption,
    WrittenEditionOption,
)
from nnunet_axial.terminal import console


def container(
    output: Annotated[Path, typer.Argument(help="A new folder for `docker build`.")],
    model: ModelsOption,
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    fast: FastOption = False,
    mirroring: MirroringOption = True,
    edition: WrittenEditionOption = None,
    postprocessing: PostprocessingOption = True,
    allow_unfamiliar: UnfamiliarOption = False,
) -> None:
    """Write a folder that builds into a BraTS challenge container, which predicts /input into /output."""
    from nnunet_axial.export.container import write_container

    predictor, labelling = write_container(
        output,
        model,
        folds=fold or (),
        checkpoint=checkpoint,
        edition=edition,
        mirroring=mirroring,
        fast=fast,
        postprocessing=postprocessing,
        allow_unfamiliar=allow_unfamiliar,
    )
    for run, loaded in zip(predictor.runs, predictor.models, strict=True):
        console.print(f"Model: {run.path} ({', '.join(path.parent.name for path in loaded.checkpoints)})")
    console.print(f"Post-processing: {labelling.rules.describe() if labelling.rules else 'none'}")
    size_mb = sum(path.stat().st_size for path in output.rglob("*") if path.is_file()) / 1e6
    console.print(f"Wrote {output} ({size_mb:.0f} MB): Dockerfile, requirements, wheel, entry point, weights")
    console.print(f"Next: docker build --platform linux/amd64 -t brats {shlex.quote(str(output))}")
    console.print("      docker run --gpus all --network none -v /CASES:/input:ro -v /OUT:/output brats")
