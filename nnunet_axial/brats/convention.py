"""BraTS as a convention: its file names, its editions' label values, and its official scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_axial.brats import cases, label_files
from nnunet_axial.brats.editions import EDITIONS, ORIENTATION, Edition, editions_of, stated_edition
from nnunet_axial.brats.filenames import STACKED, meaning_of
from nnunet_axial.brats.label_order import LabelOrder, LabelOrders, OrderName
from nnunet_axial.brats.marks import Mark
from nnunet_axial.brats.rules import RULES
from nnunet_axial.brats.schemes import (
    Tissues,
    is_whole_tumour,
    modality_named,
    read_tissues,
    to_edition,
    values_in,
)
from nnunet_axial.brats.scorings import choose_scoring
from nnunet_axial.data import nifti
from nnunet_axial.data.cases import Case, FoundCases, LabelFile, LabelFiles, Pairing
from nnunet_axial.data.channels import in_model_order
from nnunet_axial.data.descriptions import Description, description_for
from nnunet_axial.data.images import Image
from nnunet_axial.data.legends import Key
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.data.sources import Source
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.rules import Rule
from nnunet_axial.scoring.scorings import Scoring

KEYS = {
    "ED": Key("Oedema", "#009E73"),
    "NCR": Key("Necrotic or non-enhancing core", "#D55E00"),
    "NET": Key("Non-enhancing tumour", "#D55E00"),
    "ET": Key("Enhancing tumour", "#F0E442"),
    "RC": Key("Resection cavity", "#56B4E9"),
    "CC": Key("Cystic component", "#56B4E9"),
    "GTV": Key("Gross tumour volume", "#F0E442"),
}
PLAIN_EDITIONS = ("2021", "2024", "2024-ped", "2024-men-rt")  # one for each set of tissues


@dataclass(frozen=True)
class BratsOptions:
    """What a user may state."""

    edition: str | None = None
    scoring: str | None = None
    task: str | None = None
    labels: OrderName | None = None
    reference_labels: OrderName | None = None


@dataclass(frozen=True)
class Brats:
    reason: str
    options: BratsOptions
    description: Description | None

    name = "BraTS"
    ending = ".nii.gz"
    default_scoring = "legacy"
    glossary = "WT: whole tumour. TC: tumour core. ET: enhancing tumour."

    @cached_property
    def tissues(self) -> Tissues:
        assert self.description
        return read_tissues(self.description.content, self.description.path)

    @property
    def scheme(self) -> Scheme:
        return self.tissues.scheme

    @property
    def rules(self) -> Mapping[str, Rule]:
        return RULES

    @property
    def shown_channel(self) -> int:
        modalities = self.scheme.modalities
        return modalities.index("FLAIR") if "FLAIR" in modalities else 0

    @property
    def usual_orientations(self) -> tuple[str, ...]:
        return (ORIENTATION,)

    def written_scheme(self) -> Scheme:
        edition = stated_edition(self.options.edition) or self.tissues.edition
        if edition is None:
            raise InputError(
                f"{self.tissues.source} does not say its edition. Name the one whose labels you want."
            )
        return edition.scheme

    def reported_regions(self, written: Scheme) -> list[str]:
        return ["WT"] if is_whole_tumour(self.scheme) else list(written.regions)

    def find_cases(self, source: Source) -> FoundCases:
        """Each case is written in the edition named, else in its own, else in the model's."""
        download = cases.find_cases(source, self.scheme.modalities)
        labels = {case.id: case.labels for case in download.cases}
        editions = editions_of(
            labels,
            lambda case_id: nifti.label_values_in(labels[case_id]),
            named=stated_edition(self.options.edition),
            prefer=self.tissues.edition,
        )
        for edition in set(editions.values()):
            values_in(self.scheme, edition)  # refuses one that cannot hold the model's tissues
        found = FoundCases(faults=download.faults)
        for case in download.cases:
            images = tuple(case.images[modality] for modality in self.scheme.modalities)
            found.cases.append(Case(case.id, images, case.labels, editions[case.id].scheme))
        return in_model_order(found, self.scheme.modalities, modality_named)

    def find_references(self, source: Source) -> LabelFiles:
        return label_files.find_references(source)

    def find_predictions(self, source: Source, case_ids: Collection[str]) -> LabelFiles:
        return label_files.find_predictions(source, case_ids)

    def pair(
        self, predictions: Mapping[str, Path], references: Mapping[str, Path], *, is_run: bool = False
    ) -> list[Pairing]:
        reference_orders = LabelOrders(self.options.reference_labels, "--reference-labels")
        prediction_orders = LabelOrders(self.options.labels)
        true = {case: reference_orders.of(path) for case, path in references.items()}
        predicted = {case: prediction_orders.of(path) for case, path in predictions.items()}
        converted_from = _edition_among(true)
        trained_on = _edition_among(predicted)
        named = stated_edition(self.options.edition)
        editions = editions_of(
            references,
            lambda case: nifti.label_values_in(references[case]),
            named=named,
            prefer=converted_from or trained_on or (self._edition_with_our_tissues() if is_run else None),
        )
        pairings = []
        for case_id, edition in editions.items():
            # The dataset knows its tissues better than an id does: it may have been converted with --edition.
            if converted_from and not named and edition.labels.keys() != converted_from.labels.keys():
                edition = converted_from
            case = Case(case_id, (), references[case_id], edition.scheme)
            reference = _label_file(references[case_id], true[case_id], edition)
            prediction = None
            if case_id in predictions:
                hint = "If it is in nnU-Net's label order, pass --labels nnunet."
                prediction = _label_file(predictions[case_id], predicted[case_id], edition, hint)
            pairings.append(Pairing(case, reference, prediction))
        return sorted(pairings, key=lambda pairing: pairing.case.id)

    def _edition_with_our_tissues(self) -> Edition | None:
        """For a stock run on renamed cases. Both sides are in nnU-Net's order, so only the tissues matter."""
        tissues = set(self.tissues.tissues.values())
        fitting = (EDITIONS[name] for name in PLAIN_EDITIONS if tissues <= EDITIONS[name].labels.keys())
        return next(fitting, None)

    def read(self, case: Case) -> Image:
        modalities = self.scheme.modalities
        meaning = meaning_of(case.images[0])
        is_stacked = meaning is not None and meaning.role == STACKED
        files = cases.CaseFiles(case.id, dict(zip(modalities, case.images, strict=False)), None, is_stacked)
        return cases.read_case(files, modalities)

    def read_labels(self, path: Path, *, needs_spacing: bool = False) -> Image:
        return nifti.read_labels(path, needs_spacing=needs_spacing).as_image()

    def write(self, path: Path, labels: np.ndarray, like: Image, scheme: Scheme) -> None:
        nifti.write_labels(path, labels, like.geometry, Mark(False, EDITIONS[scheme.name]).note(labels))

    def mark_validation(self, path: Path) -> None:
        assert self.description
        if "edition" in self.description.ours and self.description.ours.get("target") != "whole-tumour":
            edition = EDITIONS[self.description.ours["edition"]]
            volume = nifti.read_labels(path)
            nifti.write_labels(path, volume.voxels, volume, Mark(True, edition).note(volume.voxels))

    def output_description(self, folder: Path) -> dict[str, Mapping]:
        if (found := description_for(folder)) and not found.is_decathlon:
            raise InputError(
                f"Predictions in {folder} would pass for ones in nnU-Net's label order ({found.place}). "
                "Use another folder."
            )
        return {}

    def translate(self, labels: np.ndarray, source: Scheme, target: Scheme, holder: object) -> np.ndarray:
        return to_edition(labels, source, EDITIONS[target.name], holder)

    def scoring(self, pairings: Sequence[Pairing], tolerance: float | None = None) -> Scoring:
        files = [file for each in pairings for file in (each.prediction, each.reference) if file]
        scoring = choose_scoring(
            {each.case.id: EDITIONS[each.case.scheme.name] for each in pairings},
            self.options.scoring,
            self.options.task,
            only_whole_tumour=any(is_whole_tumour(file.scheme) for file in files),
            tolerance=tolerance,
        )
        # An adult model cannot tell the paediatric parts of the core apart.
        if any("NCR" in file.scheme.labels.values() for file in files):
            return replace(scoring, regions=tuple(r for r in scoring.regions if r not in ("NET", "CC")))
        return scoring

    def legend(self, scheme: Scheme) -> dict[int, Key]:
        return {value: KEYS[tissue] for value, tissue in scheme.labels.items()}

    def describe(self, scheme: Scheme) -> str:
        return f"edition {scheme.name}"


def _edition_among(orders: Mapping[str, LabelOrder]) -> Edition | None:
    return next((order.edition for order in orders.values() if order.tissues), None)


def _label_file(path: Path, order: LabelOrder, edition: Edition, hint: str = "") -> LabelFile:
    return LabelFile(path, order.scheme_for(edition), str(order), "" if order.is_nnunet else hint)
