"""`nnunet-axial noise`."""

import math
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from nnunet_axial.cli.options import (
    CheckpointOption,
    DeviceOption,
    EditionOption,
    FoldsOption,
    MirroringOption,
)
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import console, print_rows, some_of


def noise(
    cases: Annotated[Path, typer.Argument(help="Labelled cases that the model was not trained on.")],
    model: Annotated[Path, typer.Option(help="A results folder.")],
    out: Annotated[Path, typer.Option(help="The CSV file for each case's Dice.")],
    sigma: Annotated[
        list[float] | None, typer.Option(help="In standard deviations of the scan. Default: 0.25 and 0.5.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the noise.")] = 0,
    fold: FoldsOption = None,
    checkpoint: CheckpointOption = "final",
    mirroring: MirroringOption = True,
    edition: EditionOption = None,
    device: DeviceOption = None,
) -> None:
    """Measure how much Dice a model loses to added Gaussian noise."""
    from nnunet_axial.analysis.noise import NoisyDice, dice_under_noise
    from nnunet_axial.inference.predictor import Predictor
    from nnunet_axial.outputs import csv_text, prepare_output, write_text

    sigmas = sorted({0.0, *(sigma or (0.25, 0.5))})
    if not all(math.isfinite(value) and value >= 0 for value in sigmas):
        raise InputError("--sigma must be a number, 0 or above.")
    prepare_output(out, ",".join(NoisyDice._fields))
    predictor = Predictor(model, folds=fold or (), checkpoint=checkpoint, device=device, mirroring=mirroring)
    scores = list(dice_under_noise(predictor, cases, sigmas, edition, seed))
    write_text(out, csv_text([NoisyDice._fields, *scores]))

    regions, case_ids = list(dict.fromkeys(s.region for s in scores)), {score.case for score in scores}
    means = {
        value: [mean(s.dice for s in scores if (s.sigma, s.region) == (value, region)) for region in regions]
        for value in sigmas
    }
    rows = [
        [
            f"{value:g}",
            *(f"{dice:.3f} ({dice - clean:+.3f})" for dice, clean in zip(row, means[0], strict=True)),
        ]
        for value, row in means.items()
    ]
    console.print(f"Mean Dice (and its change) of {len(case_ids)} case(s)")
    print_rows([["Sigma", *regions], *rows])
    if seen := sorted(case_ids & predictor.models[0].training_cases):
        console.print(f"These flatter the model, which was trained on {some_of(seen)}.")
    console.print(f"Wrote {out}\nNext: the same command with another --model")
