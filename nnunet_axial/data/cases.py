"""Cases and label files, as every convention hands them to the commands."""

from dataclasses import dataclass, field
from pathlib import Path

from nnunet_axial.data.schemes import Scheme

LABEL_FOLDERS = ("labels", "labelsTr", "labelsTs", "gt_segmentations")


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    images: tuple[Path, ...]  # in channel order; one file may hold several channels
    labels: Path | None
    scheme: Scheme  # the values in which this case is scored and written


@dataclass(frozen=True)
class FoundCases:
    cases: list[Case] = field(default_factory=list)  # complete ones, sorted by id
    faults: list[str] = field(default_factory=list)  # about the others


@dataclass(frozen=True)
class LabelFile:
    path: Path
    scheme: Scheme  # the values in which it is stored
    origin: str  # how we know that
    hint: str = ""  # for when it holds another value


@dataclass(frozen=True)
class Pairing:
    case: Case
    reference: LabelFile
    prediction: LabelFile | None


@dataclass(frozen=True)
class LabelFiles:
    paths: dict[str, Path] = field(default_factory=dict)  # by case id, sorted
    faults: list[str] = field(default_factory=list)  # one for each case in `doubled`
    doubled: set[str] = field(default_factory=set)  # cases with more than one file; not in `paths`

    def add(self, case_id: str, paths: list[Path], kind: str) -> None:
        if len(paths) == 1:
            self.paths[case_id] = paths[0]
            return
        self.doubled.add(case_id)
        self.faults.append(f"{case_id}: the {kind} occurs twice: {' and '.join(map(str, paths))}.")
