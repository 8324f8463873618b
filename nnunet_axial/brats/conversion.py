"""The cases of a BraTS download, checked voxel by voxel and written in nnU-Net's order."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event

from nnunet_axial.brats.cases import CaseFiles, find_cases, read_volumes
from nnunet_axial.brats.editions import (
    ORIENTATION,
    Edition,
    candidate_editions,
    check_label_values,
    describe_labels,
    editions_of,
    pooled_edition,
    stated_edition,
)
from nnunet_axial.brats.filenames import LABELS
from nnunet_axial.brats.marks import Mark
from nnunet_axial.brats.schemes import Target, describe_dataset, standard_tissues
from nnunet_axial.data import headers
from nnunet_axial.data.labels import count_labels
from nnunet_axial.data.nifti import Volume, label_values_in, read_labels
from nnunet_axial.data.orientations import same_axis_order, turned
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.sources import Source
from nnunet_axial.data.staging import write_case
from nnunet_axial.data.surveys import CaseSummary, Survey, label_volumes_ml, summarise
from nnunet_axial.errors import CaseError, InputError, refuse_faults


def convert_cases(
    source: Source, staged: Path | None, edition: str | None, target: Target, workers: int | None
) -> Survey:
    """Read every case, and write the sound ones into `staged` for as long as no fault has turned up."""
    named = stated_edition(edition)
    found = find_cases(source, named.modalities if named else None, numbered=False)
    cases = {case.id: case for case in (*found.cases, *found.incomplete) if case.images}
    if not cases:
        refuse_faults(found.faults)
    try:
        editions = editions_of(cases, lambda case_id: label_values_in(cases[case_id].labels), named=named)
        pool = pooled_edition(editions.values())
    except InputError as error:
        raise InputError("\n  ".join([str(error), *found.faults])) from error
    incomplete = {case.id for case in found.incomplete}
    has_fault = Event()

    def visit(case: CaseFiles) -> CaseSummary:
        own = editions[case.id]
        modalities = list(case.images if case.id in incomplete else own.modalities)
        try:
            volumes = _read(case, modalities, own)
            summary = _summarise(case.id, own, volumes)
        except InputError:
            has_fault.set()
            raise
        if staged and not (found.faults or has_fault.is_set()):
            _write(staged, case.id, volumes, own, target)
        return summary

    outcomes = map_cases(visit, cases, "Converting" if staged else "Checking", workers)
    sound = [summary for summary in outcomes.results.values() if summary.id not in incomplete]
    notes = _notes(pool, {summary.id: editions[summary.id] for summary in sound})
    faults = found.faults + outcomes.faults
    return Survey(_default_name(pool), describe_dataset(pool, target), sound, faults, notes)


def _read(case: CaseFiles, modalities: list[str], edition: Edition) -> dict[str, Volume]:
    try:
        return read_volumes(case, modalities, with_labels=True)
    except CaseError as error:
        raise CaseError(case.id, [*error.causes, *_unknown_labels(case, edition)]) from error


def _unknown_labels(case: CaseFiles, edition: Edition) -> list[str]:
    """These are worth listing in the same pass as the case's other faults."""
    values: Mapping[int, int] = {}
    with suppress(InputError):
        values = count_labels(read_labels(case.labels).voxels) if case.labels else {}
    try:
        check_label_values(values, edition, case.labels)
    except InputError as error:
        return [str(error)]
    return []


def _summarise(case_id: str, edition: Edition, volumes: dict[str, Volume]) -> CaseSummary:
    scans = [volume for role, volume in volumes.items() if role != LABELS]
    if not (labels := volumes.get(LABELS)):
        return summarise(case_id, scans, None)
    counts = count_labels(labels.voxels)
    check_label_values(counts, edition, labels.path)
    return summarise(case_id, scans, label_volumes_ml(counts, scans[0], edition.scheme))


def _in_brats_axis_order(volume: Volume) -> Volume:
    """A flip is left as it is, because training mirrors every axis."""
    image = volume.as_image()
    if not image.orientation or same_axis_order(image.orientation, ORIENTATION):
        return volume
    image = turned(image, ORIENTATION)
    assert image.affine is not None
    return Volume(
        image.voxels[0], headers.from_affine(image.affine, image.shape), volume.path, is_gzipped=False
    )


def _write(staged: Path, case_id: str, volumes: dict[str, Volume], edition: Edition, target: Target) -> None:
    volumes = {role: _in_brats_axis_order(volume) for role, volume in volumes.items()}
    scans = [volumes[modality] for modality in edition.modalities]
    if LABELS not in volumes:
        write_case(staged, case_id, scans, None)
        return
    labels = standard_tissues(edition, target).from_edition(volumes[LABELS].voxels, edition)
    write_case(staged, case_id, scans, labels, Mark(True, edition).note(labels))


def _notes(pool: Edition, editions: Mapping[str, Edition]) -> list[str]:
    counts = Counter(edition.name for edition in editions.values())
    pooled = ", ".join(f"{count} from {name}" for name, count in sorted(counts.items()))
    notes = [f"Edition: {pool.name}" + (f" ({pooled})" if len(counts) > 1 else "")]
    for case_id, edition in editions.items():
        by_id = candidate_editions(case_id)
        if by_id and all(other.labels != edition.labels for other in by_id):
            notes.append(
                f"Note: labels are read as {describe_labels(edition)}, as asked, but ids such as "
                f"{case_id} are from edition {by_id[0].name} ({describe_labels(by_id[0])})."
            )
            break
    return notes


def _default_name(edition: Edition) -> str:
    return ("BraTS" if edition.name[0].isdigit() else "") + edition.name.upper().replace("-", "")
