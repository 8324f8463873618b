"""One pass over a download that checks every voxel, for `convert` and its dry run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nnunet_axial.brats.cases import Case, FoundCases, read_volumes
from nnunet_axial.brats.editions import Edition, check_label_values, editions_of, patient_of, pooled_edition
from nnunet_axial.brats.filenames import LABELS
from nnunet_axial.data.nifti import Volume, count_labels, label_values_in, read_labels
from nnunet_axial.data.parallel import map_with_progress
from nnunet_axial.data.splits import find_same_scans, group_by_patient
from nnunet_axial.errors import CaseError, InputError, refuse_faults

CaseWriter = Callable[[Case, Edition, dict[str, Volume]], None]


@dataclass(frozen=True, slots=True)
class CaseSummary:
    id: str
    edition: Edition
    tissue_ml: dict[str, float] | None  # None without a label file
    fingerprints: tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    edition: Edition
    cases: list[CaseSummary]  # the sound ones
    faults: list[str]
    same_scans: list[tuple[str, ...]]
    patients: list[list[str]]  # the labelled cases, grouped


def fingerprint(voxels: np.ndarray) -> int | None:
    """Equal for two copies of a scan, whatever their data type, orientation or padding. None if blank."""
    flat = voxels.ravel(order="K")
    bits = flat[flat != 0].astype(np.float32).view(np.uint32)
    if not bits.size or bits.min() == bits.max():
        return None
    # Sums modulo 2^64 are exact, so they do not depend on the order of the voxels.
    wide = bits.astype(np.uint64)
    return hash((wide.size, int(wide.sum()), int(np.dot(wide, wide))))


def survey_cases(
    found: FoundCases, named: Edition | None, write: CaseWriter | None = None, workers: int | None = None
) -> Survey:
    """Read every case, and hand the sound ones to `write` for as long as no fault has turned up."""
    cases = {case.id: case for case in (*found.cases, *found.incomplete) if case.images}
    if not cases:
        refuse_faults(found.faults)

    try:
        editions = editions_of(cases, lambda case_id: label_values_in(cases[case_id].labels), named=named)
        edition = pooled_edition(editions.values())
    except InputError as error:
        raise InputError("\n  ".join([str(error), *found.faults])) from error
    faults = list(found.faults)
    incomplete = {case.id for case in found.incomplete}

    def visit(case: Case) -> CaseSummary | None:
        case_edition = editions[case.id]
        modalities = case.images if case.id in incomplete else case_edition.modalities
        try:
            volumes = read_volumes(case, modalities, with_labels=True)
        except CaseError as error:
            faults.extend(error.faults)
            volumes = {}
            with suppress(InputError):  # an unknown label is worth listing in the same pass
                volumes = {LABELS: read_labels(case.labels)} if case.labels else {}
        try:
            summary = _summarise(case.id, case_edition, volumes)
        except InputError as error:
            faults.append(f"{case.id}: {error}")
            return None
        if case.id in incomplete or not volumes.keys() - {LABELS}:
            return None
        if write and not faults:
            write(case, case_edition, volumes)
        return summary

    description = "Converting" if write else "Checking"
    sound = [case for case in map_with_progress(visit, list(cases.values()), description, workers) if case]
    same_scans = find_same_scans({case.id: case.fingerprints for case in sound})
    patients = group_by_patient(
        (case.id for case in sound if case.tissue_ml is not None), patient_of, same_scans
    )
    return Survey(edition, sound, faults, same_scans, patients)


def _summarise(case_id: str, edition: Edition, volumes: dict[str, Volume]) -> CaseSummary:
    prints = (fingerprint(volume.voxels) for role, volume in volumes.items() if role != LABELS)
    summary = CaseSummary(case_id, edition, None, tuple(each for each in prints if each is not None))
    if not (labels := volumes.get(LABELS)):
        return summary
    counts = count_labels(labels.voxels)
    check_label_values(counts, edition, labels.path)
    voxel_ml = float(np.prod(labels.spacing_mm)) / 1000
    return replace(summary, tissue_ml={t: counts.get(v, 0) * voxel_ml for t, v in edition.labels.items()})
