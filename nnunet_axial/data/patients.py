"""Who a case's patient is. Folds, and every check for a patient on both sides, ask here."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_axial.data.spreadsheets import read_rows
from nnunet_axial.errors import InputError
from nnunet_axial.terminal import some_of

_OCCASIONS = (
    "frame|ses|session|visit|tp|time|timepoint|scan|study|series|slice|phase|day|week|month|year|fu|followup"
)
_STATES = "ed|es|pre|post|preop|postop|baseline|followup|left|right"
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r"((?:.*[-_. ])?(?:patient|subject|subj|sub|pat|pt)[-_]?\d+)(?:[-_. ].*)?",  # patient002_frame01
        r"(sub-[a-z0-9]+)_.*",  # BIDS
        rf"(.*?\d)[-_.](?:{_OCCASIONS})[-_]?\d+.*",  # case12_visit2
        rf"(.*\d)[-_.](?:{_STATES})",  # 017_ED
        r"(.*[-_.](?:\d{5,}|0\d{3}))[-_]\d{1,3}",  # SITE-00000-001, but not SITE_2019_001
    )
]


def patient_in_id(case_id: str) -> str:
    """The part of an id that names its patient, where its form shows one; else the whole id."""
    found = next(filter(None, (form.fullmatch(case_id) for form in _FORMS)), None)
    return found[1] if found else case_id


@dataclass(frozen=True)
class Patients:
    official: Callable[[str], str | None]  # for ids whose form a challenge has fixed
    table: Mapping[str, str]  # by case, as the user gave it
    same_scans: Sequence[Sequence[str]] = ()

    def of(self, case_id: str) -> str:
        return _folded(self.table[case_id]) if case_id in self.table else self._by_id(case_id)

    def _by_id(self, case_id: str) -> str:
        return _folded(self.official(case_id) or patient_in_id(case_id))

    def groups(self, case_ids: Iterable[str]) -> list[list[str]]:
        """The cases of each patient."""
        from scipy.cluster.hierarchy import DisjointSet  # takes a moment to import

        cases = sorted(set(case_ids))
        # The table overrules a guess from an id, but cannot speak for a case that it does not list.
        binding = {self._by_id(case) for case in cases if case not in self.table or self.official(case)}
        groups = DisjointSet(cases)
        first_of: dict[str, str] = {}
        for case in cases:
            for patient in {self.of(case), *binding.intersection([self._by_id(case)])}:
                groups.merge(first_of.setdefault(patient, case), case)
        for twins in self.same_scans:
            present = [case for case in twins if case in groups]
            for case in present:
                groups.merge(present[0], case)
        return sorted(sorted(group) for group in groups.subsets())

    def first_cases(self, case_ids: Iterable[str]) -> dict[str, str]:
        """For each case, the first case of its patient."""
        return {case: group[0] for group in self.groups(case_ids) for case in group}

    def shared(self, cases: Collection[str], others: Collection[str]) -> dict[str, str]:
        """Each of `cases` whose patient is among `others`, with one such other case."""
        if not (cases and others):
            return {}
        first = self.first_cases([*cases, *others])
        other_of = {first[other]: other for other in sorted(others, reverse=True)}
        return {case: other_of[first[case]] for case in sorted(cases) if first[case] in other_of}


def _folded(name: str) -> str:
    words = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return "".join(filter(str.isprintable, words))


def read_patient_table(path: Path, case_ids: Collection[str]) -> dict[str, str]:
    """It must list all of `case_ids`: one that is spelt otherwise would pass for a patient of its own."""
    spelling = {_folded(case): case for case in case_ids}
    table: dict[str, str] = {}
    for line, (case, patient) in read_rows(path, ("case", "patient"), "table of patients"):
        if not (case and patient):
            raise InputError(f"{path}, line {line}: the case or the patient is empty.")
        case = case if case in case_ids else spelling.get(_folded(case), case)
        if _folded(table.setdefault(case, patient)) != _folded(patient):
            raise InputError(f"{path}, line {line}: {case} is given to both {table[case]} and {patient}.")
    if lacking := sorted(set(case_ids) - table.keys()):
        raise InputError(f"{path} does not list the patient of {some_of(lacking)}.")
    return table
