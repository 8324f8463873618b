"""`nnunet-axial noise`."""

from dataclasses import astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnunet_axial.cli.evaluate import describe_seen
from nnunet_axial.cli.options import (
    CheckpointOption,
    DeviceOption,
    EditionOption,
    FoldsOption,
    IncludeSeenOption,
    MirroringOption,
    ModelOption,
    OverwriteOption,
    PatientsOption,
    UnfamiliarOption,
)
from nnunet_axial.errors import refuse_faults
from nnunet_axial.terminal import console, print_rows

if TYPE_CHECKING:
    from nnunet_axial.analysis.noise import NoisyDice


def noise(
    cases: Annotated[Path, typer.Argument(help="Labelled cases that the model was not trained on.")],
    model: ModelOption,
    out: Annotated[Path, typer.Option(help="The CSV file for each case's Dice.")],
    sigma: Annotated[
        list[float] | None, typer.Option(help="In standard deviations of the scan. Default: 0.25 and 0.5.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the noise.")] = 0,
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    mirroring: MirroringOption = True,
    edition: EditionOption = None,
    patients: PatientsOption = None,
    include_seen: IncludeSeenOption = False,
    allow_unfamiliar: UnfamiliarOption = False,
    overwrite: OverwriteOption = False,
    device: DeviceOption = None,
) -> None:
    """Measure how much Dice a model loses to added Gaussian noise."""
    from nnunet_axial.analysis.noise import NoisyDice, dice_under_noise
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.evaluation.tables import marked_rows
    from nnunet_axial.inference.predictor import Predictor
    from nnunet_axial.outputs import Outputs, csv_text

    outputs = Outputs(out.parent, overwrite)
    outputs.claim(out.name)
    predictor = Predictor(
        model,
        folds=fold or (),
        checkpoint=checkpoint,
        device=device,
        mirroring=mirroring,
        allow_unfamiliar=allow_unfamiliar,
    )
    sigmas = sorted({0.0, *(sigma or (0.25, 0.5))})
    study = dice_under_noise(predictor, cases, sigmas, edition, seed, patients)
    header = [field.name for field in fields(NoisyDice)]
    outputs.write_texts({out.name: csv_text(marked_rows(header, map(astuple, study.scores), study.seen))})

    console.print(describe_choice(study.convention))
    if counted := [score for score in study.scores if include_seen or score.case not in study.seen]:
        console.print(f"Mean Dice (and its change) of {len({score.case for score in counted})} case(s)")
        _show_means(counted)
    if study.seen:
        console.print(describe_seen(study.seen, include_seen))
    console.print(f"Wrote {out}")
    refuse_faults(study.faults, "Those cases are not in the table or the means.")
    console.print("Next: the same command with another --model")


def _show_means(scores: list["NoisyDice"]) -> None:
    import numpy as np

    from nnunet_axial.scoring.averages import mean

    by_region: dict[str, dict[float, list[float]]] = {}
    for score in scores:
        by_region.setdefault(score.region, {}).setdefault(score.sigma, []).append(score.dice)
    sigmas = sorted({score.sigma for score in scores})
    rows = [["Sigma", *(f"{sigma:g}" for sigma in sigmas)]]
    for region, by_sigma in by_region.items():
        means = [mean(np.array(by_sigma[sigma])) for sigma in sigmas]
        rows.append([region, *(f"{dice:.3f} ({dice - means[0]:+.3f})" for dice in means)])
    print_rows(rows)
