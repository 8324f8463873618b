"""What a file's name and place say: which case it belongs to, and what it holds."""

import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_axial.brats.editions import EDITIONS, candidate_editions, case_id_in
from nnunet_axial.data.cases import LABEL_FOLDERS
from nnunet_axial.data.sources import NIFTI_ENDING

LABELS = "labels"
STACKED = "4-D image"
STACKED_MODALITIES = ("FLAIR", "T1", "T1ce", "T2")  # the Decathlon's order

MODALITY_WORDS = {
    "t1": "T1", "t1n": "T1", "t1w": "T1",
    "t1ce": "T1ce", "t1c": "T1ce", "t1gd": "T1ce",
    "t2": "T2", "t2w": "T2",
    "flair": "FLAIR", "t2f": "FLAIR", "t2flair": "FLAIR",
}  # fmt: skip
LABEL_WORDS = ("seg", "segm", "segmentation", "label", "labels", "gt", "gtv")
_ROLES = {**MODALITY_WORDS, **dict.fromkeys(LABEL_WORDS, LABELS)}
# The shortest head wins, so that `a_t2_flair` is the FLAIR of `a`, not of `a_t2`.
_HEAD_AND_WORD = re.compile(
    rf"(?:(.*?)[-_. ])??(t1[-_](?:ce|c|gd)|t2[-_]flair|{'|'.join(_ROLES)})", re.IGNORECASE | re.ASCII
)


@dataclass(frozen=True, slots=True)
class Meaning:
    case_id: str
    role: str | int  # a modality, LABELS, STACKED, or nnU-Net's channel number
    is_from_folder: bool = False  # a file that names its case itself outranks this one


def stem_of(path: Path) -> str:
    """Kaggle turned some `<id>-t1c.nii` into a folder that holds one oddly named file."""
    name = path.parent.name if NIFTI_ENDING.search(path.parent.name) else path.name
    return NIFTI_ENDING.sub("", name)


def folder_case_id(path: Path) -> str | None:
    return case_id_in(path.parent.name)


def meaning_of(path: Path) -> Meaning | None:
    """None for a stray, such as `mask.nii.gz` or `<id>_pred.nii.gz`."""
    stem = stem_of(path)
    named_id = case_id_in(stem)
    bare_id = named_id if named_id and len(named_id) == len(stem) else None
    if match := _HEAD_AND_WORD.fullmatch(stem):
        return _meaning_of_word(path, match[1] or "", re.sub("[-_]", "", match[2].lower()))
    if path.parent.name in LABEL_FOLDERS:
        return Meaning(bare_id or stem, LABELS)
    if bare_id and candidate_editions(bare_id) == (EDITIONS["decathlon"],):
        return Meaning(bare_id, STACKED)
    if match := re.fullmatch(r"(.+)_([0-9]{4})", stem):
        return Meaning(match[1], int(match[2]))
    return None


def _meaning_of_word(path: Path, head: str, word: str) -> Meaning | None:
    role = _ROLES[word]
    if case_id := case_id_in(head):
        return Meaning(case_id, role) if len(case_id) == len(head) else None
    if case_id := folder_case_id(path):
        # Kaggle's case 355 has `W39_1998.09.19_Segm.nii`, but `my_seg.nii.gz` is somebody's prediction.
        is_stray = role == LABELS and head and word != "segm"
        return None if is_stray else Meaning(case_id, role, is_from_folder=True)
    return Meaning(head, role) if head else Meaning(path.parent.name, role, is_from_folder=True)
