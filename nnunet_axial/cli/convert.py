"""`nnunet-axial convert`."""

import shlex
from collections import Counter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnunet_axial.brats.editions import candidate_editions, describe_labels
from nnunet_axial.cli.options import EditionOption, WorkersOption
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import console, some_of

if TYPE_CHECKING:
    from nnunet_axial.brats.conversion import Conversion
    from nnunet_axial.brats.survey import Survey

MAX_LISTED = 10


def convert(
    source: Annotated[Path, typer.Argument(help="A BraTS download: a folder, or a zip or tar archive.")],
    dataset_id: Annotated[int | None, typer.Option("--id", help="nnU-Net's number for the dataset.")] = None,
    edition: EditionOption = None,
    target: Annotated[
        Literal["regions", "labels", "whole-tumour"],
        typer.Option(help="Train on overlapping regions, on exclusive labels, or on the whole tumour only."),
    ] = "regions",
    split: Annotated[
        Literal["5-fold", "7:1:2"],
        typer.Option(help="Five folds, or one split of the patients into training, validation and test."),
    ] = "5-fold",
    name: Annotated[str | None, typer.Option(help="The NAME in DatasetID_NAME.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace this id's raw and preprocessed data.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every file and write nothing.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Turn a BraTS download into an nnU-Net dataset, with folds grouped by patient."""
    from nnunet_axial.brats.conversion import convert_dataset, survey_source
    from nnunet_axial.errors import refuse_faults

    if dry_run:
        survey = survey_source(source, edition=edition, workers=workers)
        _show_survey(survey)
        refuse_faults(survey.faults)
        console.print("No faults. Nothing was written.")
        console.print("Next: the same command without --dry-run" + ("" if dataset_id else ", with --id 137"))
        return
    if dataset_id is None:
        raise InputError("Give the dataset a number, such as --id 137, or pass --dry-run.")
    conversion = convert_dataset(
        source, dataset_id, edition=edition, target=target, split=split, name=name, overwrite=overwrite,
        workers=workers,
    )  # fmt: skip
    _show_survey(conversion.survey)
    _show_outcome(conversion, dataset_id)


def _show_survey(survey: "Survey") -> None:
    counts = Counter(case.edition.name for case in survey.cases)
    pooled = ", ".join(f"{count} from {name}" for name, count in sorted(counts.items()))
    volumes = [case.tissue_ml for case in survey.cases if case.tissue_ml is not None]
    console.print(f"Edition: {survey.edition.name}" + (f" ({pooled})" if len(counts) > 1 else ""))
    for case in survey.cases:
        by_id = candidate_editions(case.id)
        if by_id and all(other.labels != case.edition.labels for other in by_id):
            console.print(
                f"Note: labels are read as {describe_labels(case.edition)}, as asked, but ids such as "
                f"{case.id} are from edition {by_id[0].name} ({describe_labels(by_id[0])})."
            )
            break
    console.print(f"Cases: {len(survey.cases)} ({len(volumes)} labelled)")
    console.print(f"Patients with labels: {len(survey.patients)}")
    for tissue in survey.edition.labels if volumes else ():
        present = [case[tissue] for case in volumes if case[tissue]]
        sizes = f", median {median(present):.1f} mL, largest {max(present):.1f} mL" if present else ""
        console.print(f"  {tissue}: in {len(present)} of {len(volumes)} cases{sizes}")
    if survey.same_scans:
        console.print("Identical scans under different ids, which count as one patient:")
        for case_ids in survey.same_scans[:MAX_LISTED]:
            console.print(f"  {' = '.join(case_ids)}")
        if len(survey.same_scans) > MAX_LISTED:
            console.print(f"  and {len(survey.same_scans) - MAX_LISTED} more; dataset.json lists them all")
    if 0 < len(survey.patients) < 5:
        console.print("There are too few patients for five folds.")


def _show_outcome(conversion: "Conversion", dataset_id: int) -> None:
    folds, test_images = conversion.folds, conversion.folder / "imagesTs"
    console.print(f"Wrote {conversion.folder}")
    if unlabelled := [case.id for case in conversion.survey.cases if case.tissue_ml is None]:
        console.print(f"  without a label file, so in imagesTs: {some_of(unlabelled)}")
    if not conversion.survey.patients:
        console.print("There is nothing to train on.")
        console.print(f"Next: nnunet-axial predict {shlex.quote(str(test_images))} OUTPUT --model FOLDER")
        return
    if conversion.held_out:
        console.print(
            f"  fold 0 has {len(folds[0]['train'])} training and {len(folds[0]['val'])} validation cases; "
            f"{len(conversion.held_out)} test cases are in imagesTs and labelsTs"
        )
    else:
        console.print(
            f"  {len(folds)} folds, grouped by patient" if folds else "  no folds: train fold `all`"
        )
    console.print(f"Next: nnUNetv2_plan_and_preprocess -d {dataset_id}")
