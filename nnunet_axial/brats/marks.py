"""A note in the header of each label file that we write, so that a copy still says what its values mean."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from isal import isal_zlib

from nnunet_axial.brats.editions import EDITIONS, Edition
from nnunet_axial.data import nifti
from nnunet_axial.data.sources import NIFTI_ENDING
from nnunet_axial.errors import InputError
from nnunet_axial.storage import FORMAT_VERSION, check_format

_NOTE = re.compile(r"nnunet-axial (\d+) labels=(nnunet|edition):(\S+) crc=([0-9a-f]{8})")


@dataclass(frozen=True)
class Mark:
    is_nnunet: bool
    edition: Edition

    def note(self, labels: np.ndarray) -> str:
        order = "nnunet" if self.is_nnunet else "edition"
        return f"nnunet-axial {FORMAT_VERSION} labels={order}:{self.edition.name} crc={_checksum(labels)}"


def _checksum(labels: np.ndarray) -> str:
    """A script that relabels a file may keep its header."""
    return f"{isal_zlib.crc32(labels.ravel(order='F').view(np.uint8).data):08x}"


def _note_in(path: Path) -> re.Match[str] | None:
    try:
        header = nifti.read_header(path) if NIFTI_ENDING.search(path.name) else None
    except InputError:  # it is reported when it is used
        return None
    return _NOTE.fullmatch(header["descrip"].item().decode(errors="replace")) if header else None


def has_mark(path: Path) -> bool:
    return _note_in(path) is not None


def read_mark(path: Path) -> tuple[Mark, bool] | None:
    """Also whether the voxels are still those that were marked."""
    if not (note := _note_in(path)):
        return None
    check_format({"format_version": int(note[1])}, path)
    try:
        is_intact = _checksum(nifti.read_labels(path).voxels) == note[4]
    except InputError:
        return None
    return (Mark(note[2] == "nnunet", EDITIONS[note[3]]), is_intact) if note[3] in EDITIONS else None
