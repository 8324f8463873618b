"""`nnunet-axial heatmaps`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.cli.options import CheckpointOption, DeviceOption
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import console


def heatmaps(
    case: Annotated[Path, typer.Argument(help="One case's folder.")],
    model: Annotated[Path, typer.Option(help="A results folder.")],
    out: Annotated[Path, typer.Option(help="The PNG file to write.")],
    fold: Annotated[str | None, typer.Option(help="Default: the first.")] = None,
    checkpoint: CheckpointOption = "final",
    device: DeviceOption = None,
) -> None:
    """Draw the input and output of each attention module, on the slice with the most tumour."""
    from nnunet_axial.analysis.heatmaps import heat_maps, save_heat_maps
    from nnunet_axial.brats.cases import find_cases, read_case
    from nnunet_axial.errors import refuse_faults
    from nnunet_axial.inference.models import first_fold
    from nnunet_axial.inference.predictor import Predictor
    from nnunet_axial.outputs import prepare_output

    prepare_output(out, "PNG")
    folds = [fold or first_fold(model, checkpoint)]
    predictor = Predictor(model, folds=folds, checkpoint=checkpoint, device=device)
    modalities = predictor.scheme.modalities
    with find_cases(case, modalities) as found:
        refuse_faults(found.faults)
        if len(found.cases) > 1:
            raise InputError(f"{case} holds {len(found.cases)} cases. Name one case's folder.")
        image, maps = heat_maps(predictor, read_case(found.cases[0], modalities))
    save_heat_maps(out, image, modalities[-1], maps)
    console.print(f"Wrote {out}, with {len(maps)} attention module(s)\nNext: open it")
