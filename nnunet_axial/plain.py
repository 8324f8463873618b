"""The convention of any nnU-Net dataset: nnU-Net's file names, readers and label values, as they are."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_axial.data import layout
from nnunet_axial.data.cases import Case, FoundCases, LabelFile, LabelFiles, Pairing
from nnunet_axial.data.channels import in_model_order
from nnunet_axial.data.descriptions import Description, description_for
from nnunet_axial.data.formats import Formats
from nnunet_axial.data.images import Image
from nnunet_axial.data.labels import count_labels
from nnunet_axial.data.legends import Key, legend_of
from nnunet_axial.data.parallel import map_cases
from nnunet_axial.data.records import holds_edition_labels
from nnunet_axial.data.schemes import Scheme, check_regions, read_scheme
from nnunet_axial.data.sources import Source
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.rules import Rule, component_rules
from nnunet_axial.scoring.scorings import PLAIN, CaseRules, RegionRules, Scoring
from nnunet_axial.terminal import some_of

MAX_UNNAMED_LABELS = 1000  # with more, the files are probably scans
VOLUME_ENDINGS = {".nii", ".nii.gz", ".nrrd", ".mha", ".gipl"}
PICTURE_ENDINGS = {".png", ".bmp", ".tif"}


@dataclass(frozen=True)
class Plain:
    reason: str
    description: Description | None

    name = "plain"
    default_scoring = PLAIN
    glossary = ""
    shown_channel = 0
    usual_orientations = ()

    @cached_property
    def scheme(self) -> Scheme:
        assert self.description
        scheme = read_scheme(self.description.content, self.description.path)
        check_regions(self.description.content, self.description.path)
        return scheme

    @property
    def ending(self) -> str:
        assert self.description
        return self.description.file_ending

    @property
    def rules(self) -> Mapping[str, Rule]:
        return component_rules(self.scheme)

    @cached_property
    def _formats(self) -> Formats:
        return Formats(self.description)

    def _endings(self) -> set[str]:
        """The dataset's own, and those that the same reader takes."""
        assert self.description
        reader = self.description.plans.get("image_reader_writer", "SimpleITKIO")
        if reader.startswith("Nibabel"):
            return {".nii", ".nii.gz"}
        if reader == "Tiff3DIO":
            return {".tif", ".tiff"}
        return next(
            (group for group in (VOLUME_ENDINGS, PICTURE_ENDINGS) if self.ending in group), {self.ending}
        )

    def written_scheme(self) -> Scheme:
        return self.scheme

    def reported_regions(self, written: Scheme) -> list[str]:
        return list(written.regions)

    def find_cases(self, source: Source) -> FoundCases:
        found = layout.find_cases(source, self.scheme, self._endings())
        return in_model_order(found, self.scheme.modalities, str.casefold)

    def find_references(self, source: Source) -> LabelFiles:
        return layout.find_label_files(
            source, layout.REFERENCE, self._endings() if self.description else None
        )

    def find_predictions(self, source: Source, case_ids: Collection[str]) -> LabelFiles:
        return layout.find_label_files(
            source, layout.PREDICTION, self._endings() if self.description else None
        )

    def pair(
        self, predictions: Mapping[str, Path], references: Mapping[str, Path], *, is_run: bool = False
    ) -> list[Pairing]:
        files = [*references.values(), *predictions.values()]
        if self.description:
            scheme, origin = self.scheme, f"the labels of {self.description.path}"
            for folder in dict.fromkeys(path.parent for path in files):
                self._check_same_labels(description_for(folder))
        else:
            scheme, origin = (
                self._scheme_of_values(files),
                "each value is a class (no dataset.json names them)",
            )
        pairings = []
        for case_id, path in references.items():
            case = Case(case_id, (), path, scheme)
            prediction = LabelFile(predictions[case_id], scheme, origin) if case_id in predictions else None
            pairings.append(Pairing(case, LabelFile(path, scheme, origin), prediction))
        return pairings

    def _check_same_labels(self, other: Description | None) -> None:
        """Another dataset may name more classes or fewer, but a name must not stand for other values."""
        if other is None:
            return
        ours = {name.casefold(): values for name, values in self.scheme.regions.items()}
        for name, values in read_scheme(other.content, other.path).regions.items():
            if (own := ours.get(name.casefold(), values)) != values:
                raise InputError(
                    f"{other.path} gives {name} the values {list(values)}, but {self.scheme.name} gives it "
                    f"{list(own)}. Relabel one side."
                )

    def _scheme_of_values(self, files: Sequence[Path]) -> Scheme:
        def values_in(path: Path) -> Collection[int]:
            with suppress(InputError):  # it is reported when it is scored
                return count_labels(self.read_labels(path).voxels).keys()
            return ()

        found = map_cases(values_in, {str(path): path for path in files}, "Finding the labels")
        values = sorted({value for of_file in found.results.values() for value in of_file}) or [1]
        if len(values) > MAX_UNNAMED_LABELS:
            raise InputError(
                f"{files[0].parent} and its predictions hold {len(values)} values. Are they scans?"
            )
        labels = {value: f"label {value}" for value in values}
        return Scheme("the files", (), labels, {name: (value,) for value, name in labels.items()})

    def read(self, case: Case) -> Image:
        image = self._formats.read(case.images, len(self.scheme.modalities))
        if len(image.voxels) != len(self.scheme.modalities):
            names = ", ".join(map(str, case.images))
            raise InputError(
                f"there are {len(image.voxels)} channel(s) in {names}, but the model needs "
                f"{layout.describe_channels(self.scheme)}."
            )
        return image

    def read_labels(self, path: Path, *, needs_spacing: bool = False) -> Image:
        return self._formats.read_labels(path, needs_spacing)

    def write(self, path: Path, labels: np.ndarray, like: Image, scheme: Scheme) -> None:
        self._formats.write_labels(path, labels, like)

    def mark_validation(self, path: Path) -> None:
        """A dataset has only one order of its labels."""

    def output_description(self, folder: Path) -> dict[str, Mapping]:
        assert self.description
        if (folder / "dataset.json").exists():
            other = description_for(folder)
            if other and read_scheme(other.content, other.path).regions != self.scheme.regions:
                raise InputError(
                    f"{other.path} describes other labels than this model's. Use another folder."
                )
            return {}
        if holds_edition_labels(folder):
            raise InputError(f"{folder} holds predictions in the labels of BraTS. Use another folder.")
        return {"plans.json": self.description.plans, "dataset.json": self.description.without_cases()}

    def translate(self, labels: np.ndarray, source: Scheme, target: Scheme, holder: object) -> np.ndarray:
        if unknown := sorted(count_labels(labels).keys() - source.labels.keys()):
            values = some_of([str(value) for value in unknown], 5)
            raise InputError(f"{holder} holds label {values}, which {source.name} does not list.")
        return labels

    def scoring(self, pairings: Sequence[Pairing], tolerance: float | None = None) -> Scoring:
        regions = pairings[0].case.scheme.regions
        return Scoring(
            PLAIN,
            tuple(regions),
            of_case=dict.fromkeys((pairing.case.id for pairing in pairings), CaseRules(regions)),
            whole_regions=RegionRules(leaves_out_absent=True, misses_in_voxels=False, tolerance=tolerance),
            source="nnU-Net's Dice, which leaves out a class that is in neither map",
        )

    def legend(self, scheme: Scheme) -> dict[int, Key]:
        return legend_of(scheme)

    def describe(self, scheme: Scheme) -> str:
        return some_of([f"{value} {name}" for value, name in scheme.labels.items()])
