"""`nnunet-axial heatmaps`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import (
    CheckpointOption,
    DeviceOption,
    EditionOption,
    ModelOption,
    OverwriteOption,
    UnfamiliarOption,
)
from nnunet_axial.terminal import console


def heatmaps(
    case: Annotated[Path, typer.Argument(help="One case's folder or file, or a folder of cases with --id.")],
    model: ModelOption,
    out: Annotated[Path, typer.Option(help="The PNG file to write.")],
    case_id: Annotated[str | None, typer.Option("--id", help="Which case, if there are several.")] = None,
    fold: Annotated[str | None, typer.Option(help="Default: the first.")] = None,
    checkpoint: CheckpointOption = "final",
    edition: EditionOption = None,
    allow_unfamiliar: UnfamiliarOption = False,
    overwrite: OverwriteOption = False,
    device: DeviceOption = None,
) -> None:
    """Draw the input and output of each attention module, on the slice with the most foreground."""
    from nnunet_axial.analysis.heatmaps import heat_maps, save_heat_maps
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.data.run_folders import RunFolder
    from nnunet_axial.inference.predictor import Predictor
    from nnunet_axial.outputs import Outputs

    Outputs(out.parent, overwrite).claim(out.name)
    folds = [fold or RunFolder.open(model).first_fold(checkpoint)]
    predictor = Predictor(
        model, folds=folds, checkpoint=checkpoint, device=device, allow_unfamiliar=allow_unfamiliar
    )
    found = heat_maps(predictor, case, case_id, edition)
    save_heat_maps(out, found, overwrite)
    console.print(describe_choice(found.convention))
    console.print(f"Wrote {out}, with {len(found.maps)} attention module(s)\nNext: open it")
