"""Folds that keep each patient on one side."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from nnunet_axial.errors import InputError
from nnunet_axial.storage import read_json

FOLDS = 5
NNUNET_SEED = 12345
Fold = dict[str, list[str]]  # "train" and "val", as in splits_final.json


def find_same_scans(fingerprints: Mapping[str, Iterable[Hashable]]) -> list[tuple[str, ...]]:
    owners: dict[Hashable, list[str]] = {}
    for case_id, of_case in sorted(fingerprints.items()):
        for fingerprint in set(of_case):
            owners.setdefault(fingerprint, []).append(case_id)
    return sorted({tuple(case_ids) for case_ids in owners.values() if len(case_ids) > 1})


def _shuffled(patients: list[list[str]]) -> list[list[str]]:
    """By a hash, which no release of Python or NumPy will change."""
    return sorted(patients, key=lambda cases: hashlib.sha256(cases[0].encode()).digest())


def cross_validation(patients: list[list[str]]) -> list[Fold]:
    """nnU-Net's own folds wherever they keep patients apart, so that any stock run can be compared."""
    if len(patients) < FOLDS or any(len(cases) > 1 for cases in patients):
        return balanced_folds(patients)
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # takes a second to import

    folds = generate_crossval_split(sorted(cases[0] for cases in patients), NNUNET_SEED, FOLDS)
    return [{side: list(map(str, case_ids)) for side, case_ids in fold.items()} for fold in folds]


def balanced_folds(patients: list[list[str]]) -> list[Fold]:
    """Five folds of nearly equal size; one for each patient if there are fewer, and none for one."""
    if len(patients) < 2:
        return []
    parts: list[list[str]] = [[] for _ in range(min(FOLDS, len(patients)))]
    for cases in sorted(_shuffled(patients), key=len, reverse=True):
        min(parts, key=len).extend(cases)
    everyone = {case_id for part in parts for case_id in part}
    return [{"train": sorted(everyone.difference(part)), "val": sorted(part)} for part in parts]


def hold_out(patients: list[list[str]]) -> tuple[Fold, list[str]]:
    """LGMSU-Net's split of the patients: 7 to train, 1 to validate and 2 to test."""
    if len(patients) < 3:
        raise InputError(f"A 7:1:2 split needs 3 labelled patients or more, but there are {len(patients)}.")
    order = _shuffled(patients)
    test_end = max(1, round(0.2 * len(order)))
    val_end = test_end + max(1, round(0.1 * len(order)))
    test, val, train = (
        sorted(case_id for cases in part for case_id in cases)
        for part in (order[:test_end], order[test_end:val_end], order[val_end:])
    )
    return {"train": train, "val": val}, test


def read_folds(path: Path) -> list[Fold]:
    folds = read_json(path)
    if not (isinstance(folds, list) and all(map(_is_fold, folds))):
        raise InputError(f'{path} must hold a list of folds, as [{{"train": [ids], "val": [ids]}}, ...].')
    return folds


def _is_fold(fold: object) -> bool:
    if not isinstance(fold, dict):
        return False
    sides = fold.get("train"), fold.get("val")
    return all(isinstance(side, list) and all(isinstance(name, str) for name in side) for side in sides)
