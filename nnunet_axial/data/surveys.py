"""What one pass over a download found, for `convert` and its dry run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnunet_axial.data.nifti import Volume
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.splits import find_same_scans, group_by_patient


@dataclass(frozen=True, slots=True)
class CaseSummary:
    id: str
    volumes_ml: dict[str, float] | None  # by label; None without a label file
    fingerprints: tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    name: str  # for the dataset, unless the user gives one
    description: Mapping[str, Any]  # the part of dataset.json that says what channels and labels mean
    cases: list[CaseSummary]  # the sound ones
    faults: list[str]
    notes: list[str]
    patient_of: Callable[[str], str]

    @cached_property
    def same_scans(self) -> list[tuple[str, ...]]:
        return find_same_scans({case.id: case.fingerprints for case in self.cases})

    @cached_property
    def patients(self) -> list[list[str]]:
        """The labelled cases, grouped."""
        labelled = (case.id for case in self.cases if case.volumes_ml is not None)
        return group_by_patient(labelled, self.patient_of, self.same_scans)


def label_volumes_ml(counts: Mapping[int, int], labels: Volume, scheme: Scheme) -> dict[str, float]:
    voxel_ml = float(np.prod(labels.spacing)) / 1000
    return {name: counts.get(value, 0) * voxel_ml for value, name in scheme.labels.items()}


def fingerprints_of(scans: Iterable[np.ndarray]) -> tuple[int, ...]:
    return tuple(found for found in map(fingerprint, scans) if found is not None)


def fingerprint(voxels: np.ndarray) -> int | None:
    """Equal for two copies of a scan, whatever their data type, orientation or padding. None if blank."""
    flat = voxels.ravel(order="K")
    bits = flat[flat != 0].astype(np.float32).view(np.uint32)
    if not bits.size or bits.min() == bits.max():
        return None
    # Sums modulo 2^64 are exact, so they do not depend on the order of the voxels.
    wide = bits.astype(np.uint64)
    return hash((wide.size, int(wide.sum()), int(np.dot(wide, wide))))
