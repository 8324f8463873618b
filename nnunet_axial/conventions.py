"""How a dataset's files are named, read, written and scored, and which convention a command follows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from nnunet_axial.brats.convention import Brats, BratsOptions
from nnunet_axial.brats.editions import case_id_in, patient_of
from nnunet_axial.brats.label_order import OrderName
from nnunet_axial.brats.marks import has_mark
from nnunet_axial.brats.schemes import names_a_glioma
from nnunet_axial.data.cases import Case, FoundCases, LabelFiles, Pairing
from nnunet_axial.data.descriptions import Description
from nnunet_axial.data.images import Image
from nnunet_axial.data.legends import Key
from nnunet_axial.data.patients import Patients, read_patient_table
from nnunet_axial.data.records import holds_edition_labels
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.sources import Source
from nnunet_axial.errors import InputError
from nnunet_axial.plain import Plain
from nnunet_axial.scoring.rules import Rule
from nnunet_axial.scoring.scorings import Scoring

__all__ = ["BratsOptions", "Convention", "OrderName", "choose_convention", "describe_choice", "patients_of"]

NO_EDITION = "none"
NO_OPTIONS = BratsOptions()


class Convention(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reason(self) -> str:
        """Why it was chosen."""

    @property
    def scheme(self) -> Scheme:
        """Of the dataset that it was chosen for, in the values that a model is trained on."""

    @property
    def ending(self) -> str:
        """Of the files that it writes."""

    @property
    def rules(self) -> Mapping[str, Rule]:
        """The post-processing that `tune` tries, in its order."""

    @property
    def default_scoring(self) -> str:
        """What a table of whole-region metrics is taken for, if it does not say."""

    @property
    def glossary(self) -> str: ...

    @property
    def shown_channel(self) -> int:
        """The one that pictures show."""

    @property
    def usual_orientations(self) -> tuple[str, ...]:
        """For a model whose own training data does not tell."""

    def written_scheme(self) -> Scheme:
        """For an array, which has no case id to go by."""

    def reported_regions(self, written: Scheme) -> list[str]:
        """Those of a written prediction that the model can tell."""

    def find_cases(self, source: Source) -> FoundCases: ...

    def find_references(self, source: Source) -> LabelFiles: ...

    def find_predictions(self, source: Source, case_ids: Collection[str]) -> LabelFiles: ...

    def pair(
        self, predictions: Mapping[str, Path], references: Mapping[str, Path], *, is_run: bool = False
    ) -> list[Pairing]:
        """One for each reference. `is_run` says that the predictions are a results folder's."""

    def read(self, case: Case) -> Image: ...

    def read_labels(self, path: Path, *, needs_spacing: bool = False) -> Image: ...

    def write(self, path: Path, labels: np.ndarray, like: Image, scheme: Scheme) -> None:
        """It may put further files beside `path`."""

    def mark_validation(self, path: Path) -> None:
        """Have a file in the dataset's own values say so, where a copy of it could be misread."""

    def output_description(self, folder: Path) -> dict[str, Mapping]:
        """The JSON files that predictions in `folder` need. Refuses a folder where they would be misread."""

    def translate(self, labels: np.ndarray, source: Scheme, target: Scheme, holder: object) -> np.ndarray:
        """Refuses a value that `source` lacks, and names `holder` for it."""

    def scoring(self, pairings: Sequence[Pairing], tolerance: float | None = None) -> Scoring: ...

    def legend(self, scheme: Scheme) -> dict[int, Key]: ...

    def describe(self, scheme: Scheme) -> str:
        """The label values, in a few words."""


def choose_convention(
    descriptions: Iterable[Description | None],
    names: Iterable[str] = (),
    options: BratsOptions = NO_OPTIONS,
    label_files: Sequence[Path] = (),
    table_scoring: str | None = None,
) -> Convention:
    """`names` are case ids, or file names that hold them. The first description gives the scheme.

    The choice is final. Falling back from BraTS after a refusal would swap oedema and necrosis.
    """
    present = [description for description in descriptions if description]
    plans = next((description.plans for description in present if description.plans), {})
    first = replace(present[0], plans=plans) if present else None
    if (options.edition or "").lower() == NO_EDITION:
        if any(astuple(options)[1:]):
            raise InputError("The options for BraTS do not go with --edition none.")
        return Plain("--edition none asks for it", first)
    if reason := _sign_of_brats(present, names, options, label_files):
        return Brats(reason, options, first)
    if table_scoring:
        return Brats(f"a table is scored by {table_scoring}", options, first)
    return Plain("nothing points to BraTS", first)


def _sign_of_brats(
    descriptions: Sequence[Description],
    names: Iterable[str],
    options: BratsOptions,
    label_files: Sequence[Path],
) -> str | None:
    for option, value in vars(options).items():
        if value:
            return f"--{option.replace('_', '-')} names {value}"
    for description in descriptions:
        if "edition" in description.ours:
            return f"dataset.json records edition {description.ours['edition']}"
    if case_id := next(filter(None, map(case_id_in, names)), None):
        return f"{case_id} is a BraTS id"
    for description in descriptions:
        labels = description.content.get("labels")
        if isinstance(labels, dict) and names_a_glioma(labels):
            return "the labels name oedema, core and enhancing tumour"
    one_of_each_folder = {path.parent: path for path in label_files}
    if any(holds_edition_labels(folder) or has_mark(path) for folder, path in one_of_each_folder.items()):
        return "we wrote the label files for BraTS"
    return None


def describe_choice(convention: Convention) -> str:
    return f"Convention: {convention.name}, because {convention.reason}"


def patients_of(
    descriptions: Iterable[Description], table: Path | str | None = None, case_ids: Collection[str] = ()
) -> Patients:
    """From the ids, what the datasets record, and the `--patients` table, which must list `case_ids`."""
    listed: dict[str, str] = {}
    same_scans: list[Sequence[str]] = []
    for description in descriptions:
        listed |= description.ours.get("patients", {})
        same_scans += description.ours.get("same_scans", ())
    if table:
        listed |= read_patient_table(Path(table), case_ids)
    return Patients(patient_of, listed, same_scans)
