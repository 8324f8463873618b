"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.scorings import SCORINGS, TASKS
from nnunet_axial.recipes.precisions import PredictionPrecision

DeviceOption = Annotated[str | None, typer.Option(help="cuda, mps or cpu. Default: the best one present.")]
FoldsOption = Annotated[
    list[str] | None, typer.Option(help="A fold's number, or `all`. Repeat it for more. Default: every fold.")
]
CheckpointOption = Annotated[Literal["final", "best"], typer.Option(help="Which weights of each fold.")]
ModelOption = Annotated[Path, typer.Option(help="A results folder, or DATASET/VARIANT.")]
ModelsOption = Annotated[
    list[Path], typer.Option(help="A results folder, or DATASET/VARIANT. Repeat it for an ensemble.")
]
FastOption = Annotated[
    bool, typer.Option("--fast", help="Look at everything once, and again only where there is a finding.")
]
PrecisionOption = Annotated[
    PredictionPrecision,
    typer.Option(help="int8 is for CPUs. auto: half where the device has it, and with --fast int8."),
]
MirroringOption = Annotated[bool, typer.Option(help="Average over mirrored copies.")]
PostprocessingOption = Annotated[bool, typer.Option(help="Apply the rules that `tune` saved.")]
WrittenEditionOption = Annotated[
    str | None, typer.Option(help="The BraTS edition whose labels to write, or none. Default: the input's.")
]

EditionOption = Annotated[
    str | None,
    typer.Option(
        help=f"For BraTS, where the files do not settle it: {', '.join(sorted(EDITIONS))}, or none."
    ),
]
ScoringOption = Annotated[
    str | None, typer.Option(help=f"For BraTS: {', '.join(SCORINGS)}. Default: the edition's.")
]
TaskOption = Annotated[
    str | None,
    typer.Option(help=f"Whose lesion-wise BraTS rules: {', '.join(TASKS)}. Default: from each case id."),
]
ToleranceOption = Annotated[
    float | None, typer.Option(help="Add the surface Dice at this distance, in the images' unit.")
]
WorkersOption = Annotated[int | None, typer.Option(min=1, help="Cases to work on at once.")]
LabelsOption = Annotated[
    Literal["nnunet", "edition"] | None,
    typer.Option(help="BraTS predictions' label order, where their folder does not show it."),
]
PatientsOption = Annotated[
    Path | None, typer.Option(help="A CSV file with the columns case and patient, for ids that do not tell.")
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Move aside a file that we did not write, or that was edited.")
]
IncludeSeenOption = Annotated[
    bool, typer.Option("--include-seen", help="Count patients that the model trained on in the means.")
]
UnfamiliarOption = Annotated[
    bool, typer.Option("--allow-unfamiliar", help="Predict scans that are unlike the model's training data.")
]
