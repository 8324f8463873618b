"""`nnunet-axial submit`."""

from pathlib import Path
from typing import Annotated

import typer

from nnunet_axial.brats.editions import describe_labels, stated_edition
from nnunet_axial.cli.options import EditionOption, LabelsOption
from nnunet_axial.terminal import console


def submit(
    predictions: Annotated[Path, typer.Argument(help="A folder or archive with one label file a case.")],
    cases: Annotated[Path, typer.Option(help="The scans that were predicted: a folder or an archive.")],
    out: Annotated[Path, typer.Option(help="The archive to write.")] = Path("submission.zip"),
    edition: EditionOption = None,
    labels: LabelsOption = None,
    voxel_for_voxel: Annotated[
        bool, typer.Option("--voxel-for-voxel", help="Accept predictions whose header alone is wrong.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing archive.")] = False,
) -> None:
    """Check predictions against the input cases and the BraTS rules, and write the archive."""
    from nnunet_axial.brats.submission import write_submission

    submission = write_submission(
        predictions,
        cases,
        out,
        edition=stated_edition(edition),
        labels=labels,
        voxel_for_voxel=voxel_for_voxel,
        overwrite=overwrite,
    )
    chosen = submission.edition
    for order in submission.label_orders:
        console.print(f"Read the predictions in {order}.")
    for note in submission.notes:
        console.print(f"Note: {note}")
    console.print(
        f"Wrote {out}: {len(submission.case_ids)} cases of edition {chosen.name} ({describe_labels(chosen)})."
    )
    upload = "it" if chosen.submitted_name else "the files in it"
    console.print(f"Next: upload {upload} to the challenge.")
