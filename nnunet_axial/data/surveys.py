"""What one pass over a download found, for `convert` and its dry run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnunet_axial.data.headers import is_sheared
from nnunet_axial.data.nifti import Volume
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.splits import find_same_scans
from nnunet_axial.errors import InputError


@dataclass(frozen=True, slots=True)
class CaseSummary:
    id: str
    volumes_ml: dict[str, float] | None  # by label; None without a label file
    fingerprints: tuple[int, ...]
    is_sheared: bool


@dataclass(frozen=True)
class Survey:
    name: str  # for the dataset, unless the user gives one
    description: Mapping[str, Any]  # the part of dataset.json that says what channels and labels mean
    cases: list[CaseSummary]  # the sound ones
    faults: list[str]
    notes: list[str]

    @cached_property
    def same_scans(self) -> list[tuple[str, ...]]:
        return find_same_scans({case.id: case.fingerprints for case in self.cases})

    @property
    def labelled(self) -> list[str]:
        return [case.id for case in self.cases if case.volumes_ml is not None]


def label_volumes_ml(counts: Mapping[int, int], labels: Volume, scheme: Scheme) -> dict[str, float]:
    voxel_ml = float(np.prod(labels.spacing)) / 1000
    return {name: counts.get(value, 0) * voxel_ml for value, name in scheme.labels.items()}


def summarise(case_id: str, scans: Sequence[Volume], volumes_ml: dict[str, float] | None) -> CaseSummary:
    prints = [fingerprint(scan.voxels) for scan in scans]
    for scan, found in zip(scans, prints, strict=True):
        if found is None and not (scan.voxels != scan.voxels.flat[0]).any():
            raise InputError(f"{scan.path} has an empty channel: every voxel is {scan.voxels.flat[0]:g}.")
    fingerprints = tuple(found for found in prints if found is not None)
    return CaseSummary(case_id, volumes_ml, fingerprints, is_sheared(scans[0].header))


def fingerprint(voxels: np.ndarray) -> int | None:
    """Equal for two copies of a scan, whatever their data type, orientation or padding. None if blank."""
    flat = voxels.ravel(order="K")
    bits = flat[flat != 0].astype(np.float32).view(np.uint32)
    if not bits.size or bits.min() == bits.max():
        return None
    # Sums modulo 2^64 are exact, so they do not depend on the order of the voxels.
    wide = bits.astype(np.uint64)
    return hash((wide.size, int(wide.sum()), int(np.dot(wide, wide))))
