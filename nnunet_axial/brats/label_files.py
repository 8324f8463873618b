"""Finding references and predictions by case id, however they are named or nested."""

import re
from collections.abc import Collection
from pathlib import Path

from nnunet_axial.brats.editions import case_id_in, is_brats_id
from nnunet_axial.brats.filenames import LABELS, STACKED, folder_case_id, meaning_of, stem_of
from nnunet_axial.data.cases import LabelFiles
from nnunet_axial.data.sources import Source
from nnunet_axial.errors import InputError

_PREDICTION_WORD = re.compile(r"[-_. ]?pred(iction|icted)?s?[-_. ]?", re.IGNORECASE)
_TRAILING_NUMBER = re.compile(r"(?<!\d)(\d{5}-\d{3}|\d{4}-\d|\d{5})$")

Ranked = tuple[str, int] | None  # a case id and a rank: the lowest rank is the case's file


def find_references(source: Source) -> LabelFiles:
    """Label files of a download, or `<id>.nii.gz` files. Scans and `<id>_pred.nii.gz` are passed over."""
    ranks = {path: _rank_reference(path) for path in source.nifti_files}
    return _choose(ranks, (), source.path, "label file")


def find_predictions(source: Source, case_ids: Collection[str] = ()) -> LabelFiles:
    """With the expected `case_ids`, a name may also be just an id's number, as the challenges allow."""
    by_number: dict[str, list[str]] = {}
    for case_id in case_ids:
        if number := _TRAILING_NUMBER.search(case_id):
            by_number.setdefault(number[1], []).append(case_id)
    expected = set(case_ids)
    files = _without_references(source.nifti_files)
    ranks = {path: _rank_prediction(path, expected, by_number) for path in files}
    return _choose(ranks, expected, source.path, "prediction")


def _without_references(files: list[Path]) -> list[Path]:
    """A file that is named as labels, in a source with that case's scans, is the download's own."""
    meanings = {path: meaning for path in files if (meaning := meaning_of(path))}
    with_scans = {meaning.case_id for path, meaning in meanings.items() if _holds_a_scan(path)}
    references = {
        path for path, meaning in meanings.items() if meaning.role == LABELS and meaning.case_id in with_scans
    }
    return [path for path in files if path not in references]


def _holds_a_scan(path: Path) -> bool:
    meaning = meaning_of(path)
    if meaning is None or meaning.role == LABELS:
        return False
    in_images_folder = path.parent.name.startswith("images")
    if meaning.role == STACKED:  # the Decathlon's scans and labels share their names
        return in_images_folder
    if isinstance(meaning.role, int):  # `case_0001` may be a whole id
        return in_images_folder or case_id_in(meaning.case_id) is not None
    return True


def _rank_reference(path: Path) -> Ranked:
    stem, meaning = stem_of(path), meaning_of(path)
    if meaning and meaning.role == LABELS:
        return meaning.case_id, int(meaning.is_from_folder)
    if _holds_a_scan(path) or _PREDICTION_WORD.search(stem):
        return None
    if is_brats_id(stem):
        return case_id_in(stem) or stem, 2
    return None if case_id_in(stem) or folder_case_id(path) else (stem, 2)


def _rank_prediction(path: Path, expected: set[str], by_number: dict[str, list[str]]) -> Ranked:
    stem, meaning = stem_of(path), meaning_of(path)
    if stem in expected:
        return None if path.parent.name.startswith("images") and _holds_a_scan(path) else (stem, 0)
    if _holds_a_scan(path):
        return None
    says_prediction = _PREDICTION_WORD.search(stem)
    if case_id := case_id_in(stem):
        return case_id, 0 if says_prediction or is_brats_id(stem) else 1
    if case_id := folder_case_id(path) or (path.parent.name if path.parent.name in expected else None):
        # Beside a download's `<id>_seg`, a file of another name makes a tie, not a perfect score.
        return case_id, 0 if says_prediction else 2 if "mask" in stem.lower() else 1
    name = meaning.case_id if meaning and meaning.role == LABELS else _PREDICTION_WORD.sub("", stem)
    if name not in expected and (number := _TRAILING_NUMBER.search(name)):
        matching = by_number.get(number[1], [])
        name = matching[0] if len(matching) == 1 and is_brats_id(matching[0]) else name
    return name, 0 if says_prediction or not meaning else 1


def _choose(ranks: dict[Path, Ranked], expected: Collection[str], source: Path, kind: str) -> LabelFiles:
    candidates: dict[str, dict[int, list[Path]]] = {}
    for path, ranked in ranks.items():
        if ranked:
            candidates.setdefault(ranked[0], {}).setdefault(ranked[1], []).append(path)
    if not candidates:
        raise InputError(f"Found no {kind} in {source}.")
    among_brats_cases = any(map(case_id_in, candidates))
    found = LabelFiles()
    for case_id, by_rank in sorted(candidates.items()):
        paths = by_rank[min(by_rank)]
        if among_brats_cases and case_id not in expected and not re.search(r"\d", case_id):
            continue  # a stray, such as mask.nii.gz
        found.add(case_id, paths, kind)
    return found
