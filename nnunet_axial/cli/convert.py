"""`nnunet-axial convert`."""

import shlex
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnunet_axial.cli.options import EditionOption, PatientsOption, WorkersOption
from nnunet_axial.errors import refuse_faults
from nnunet_axial.terminal import console, some_of

if TYPE_CHECKING:
    from nnunet_axial.conversion import Conversion
    from nnunet_axial.data.surveys import Survey

MAX_LISTED = 10


def convert(
    source: Annotated[
        Path, typer.Argument(help="A BraTS or Decathlon download: a folder, zip or tar archive.")
    ],
    dataset_id: Annotated[int | None, typer.Option("--id", help="nnU-Net's number for the dataset.")] = None,
    edition: EditionOption = None,
    target: Annotated[
        Literal["regions", "labels", "whole-tumour"] | None,
        typer.Option(
            help="For BraTS: overlapping regions (the default), exclusive labels, or the whole tumour."
        ),
    ] = None,
    split: Annotated[
        Literal["5-fold", "7:1:2"],
        typer.Option(help="Five folds, or one split of the patients into training, validation and test."),
    ] = "5-fold",
    name: Annotated[str | None, typer.Option(help="The NAME in DatasetID_NAME.")] = None,
    patients: PatientsOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace this id's raw and preprocessed data.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every file and write nothing.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Turn a BraTS or Decathlon download into an nnU-Net dataset with its folds."""
    from nnunet_axial.conventions import describe_choice
    from nnunet_axial.conversion import convert_dataset

    conversion = convert_dataset(
        source,
        dataset_id,
        edition=edition,
        target=target,
        split=split,
        name=name,
        patients=patients,
        overwrite=overwrite,
        dry_run=dry_run,
        workers=workers,
    )
    console.print(describe_choice(conversion.convention))
    _show_survey(conversion.survey, len(conversion.patients))
    if conversion.folder:
        _show_outcome(conversion, conversion.folder, dataset_id)
        return
    refuse_faults(conversion.survey.faults)
    console.print("No faults. Nothing was written.")
    console.print("Next: the same command without --dry-run" + ("" if dataset_id else ", with --id NUMBER"))


def _show_survey(survey: "Survey", patients: int) -> None:
    for note in survey.notes:
        console.print(note)
    volumes = [case.volumes_ml for case in survey.cases if case.volumes_ml is not None]
    console.print(f"Cases: {len(survey.cases)} ({len(volumes)} labelled)")
    console.print(f"Patients with labels: {patients}")
    for label in dict.fromkeys(label for case in volumes for label in case):
        present = [case[label] for case in volumes if case.get(label)]
        sizes = f", median {median(present):.1f} mL, largest {max(present):.1f} mL" if present else ""
        console.print(f"  {label}: in {len(present)} of {len(volumes)} cases{sizes}")
    if survey.same_scans:
        console.print("Identical scans under different ids, which count as one patient:")
        for case_ids in survey.same_scans[:MAX_LISTED]:
            console.print(f"  {' = '.join(case_ids)}")
        if len(survey.same_scans) > MAX_LISTED:
            console.print(f"  and {len(survey.same_scans) - MAX_LISTED} more; dataset.json lists them all")
    if 0 < patients < 5:
        console.print("There are too few patients for five folds.")


def _show_outcome(conversion: "Conversion", folder: Path, dataset_id: int | None) -> None:
    console.print(f"Wrote {folder}")
    if unlabelled := [case.id for case in conversion.survey.cases if case.volumes_ml is None]:
        console.print(f"  without a label file, so in imagesTs: {some_of(unlabelled)}")
    if not conversion.patients:
        console.print("There is nothing to train on.")
        console.print(
            f"Next: nnunet-axial predict {shlex.quote(str(folder / 'imagesTs'))} OUTPUT --model RUN"
        )
        return
    console.print(f"  {_describe_folds(conversion)}")
    console.print(f"Next: nnunet-axial train {dataset_id} --variant nnunet --variant aabts")


def _describe_folds(conversion: "Conversion") -> str:
    folds = conversion.folds
    if conversion.held_out:
        return (
            f"fold 0 has {len(folds[0]['train'])} training and {len(folds[0]['val'])} validation cases; "
            f"{len(conversion.held_out)} test cases are in imagesTs and labelsTs"
        )
    if not folds:
        return "no folds: train fold `all`"
    if conversion.keeps_folds:
        return f"{len(folds)} folds, kept from the dataset that it replaced"
    if any(len(cases) > 1 for cases in conversion.patients):
        return f"{len(folds)} folds, grouped by patient"
    return f"{len(folds)} folds by case, since no two ids show one patient; if some are, pass --patients"
