"""Predictions beside their references, both in the label values of the case's edition."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from joblib import Parallel, delayed

from nnunet_axial.brats.editions import Edition, editions_of
from nnunet_axial.brats.label_order import LabelOrder, OrderName, label_order
from nnunet_axial.brats.schemes import Scheme
from nnunet_axial.brats.scorings import Scoring, choose_scoring
from nnunet_axial.data.nifti import Volume, affine_mismatch, label_values_in, read_labels, shape_mismatch
from nnunet_axial.errors import InputError, refuse_faults
from nnunet_axial.scoring.scores import Pair
from nnunet_axial.terminal import track

Result = TypeVar("Result")

CASES_WORTH_PROCESSES = 100


@dataclass(frozen=True)
class LabelFile:
    path: Path
    order: LabelOrder

    def labels(self, voxels: np.ndarray, edition: Edition) -> np.ndarray:
        return self.order.to_edition(voxels, edition, self.path)

    def read(self, edition: Edition) -> np.ndarray:
        return self.labels(read_labels(self.path).voxels, edition)


@dataclass(frozen=True)
class PairedCase:
    id: str
    prediction: LabelFile | None
    reference: LabelFile
    edition: Edition
    ignore_affine: bool = False

    def read(self, *, spacing_from_affine: bool = False) -> Pair:
        """A missing prediction reads as an empty one."""
        reference = geometry = read_labels(self.reference.path)
        if self.prediction:
            prediction = read_labels(self.prediction.path)
            geometry = self._trusted_geometry(prediction, reference)
        x, y, z = np.linalg.norm(geometry.affine[:3, :3], axis=0).astype(np.float32).tolist()
        spacing_mm = (x, y, z) if spacing_from_affine else geometry.spacing_mm
        predicted = prediction.voxels if self.prediction else np.zeros_like(reference.voxels)
        pair = Pair.cropped(predicted, reference.voxels, spacing_mm)
        true = self.reference.labels(pair.reference, self.edition)
        return replace(pair, prediction=self._predicted_labels(pair.prediction), reference=true)

    def _predicted_labels(self, voxels: np.ndarray) -> np.ndarray:
        try:
            return self.prediction.labels(voxels, self.edition) if self.prediction else voxels
        except InputError as error:
            if self.prediction and self.prediction.order.is_nnunet:
                raise
            raise InputError(f"{error} If it is in nnU-Net's label order, pass --labels nnunet.") from error

    def _trusted_geometry(self, prediction: Volume, reference: Volume) -> Volume:
        if mismatch := shape_mismatch(prediction, reference):
            raise InputError(mismatch)
        if (mismatch := affine_mismatch(prediction, reference)) and not self.ignore_affine:
            raise InputError(
                f"{mismatch} If the voxels line up all the same, `evaluate --ignore-affine` compares them "
                "voxel for voxel."
            )
        return reference if mismatch else prediction


def _schemes(files: Mapping[str, LabelFile]) -> list[Scheme]:
    return [file.order.scheme for file in files.values() if file.order.scheme]


def pair_cases(
    predictions: Mapping[str, Path],
    references: Mapping[str, Path],
    *,
    edition: Edition | None = None,
    fallback: Edition | None = None,
    labels: OrderName | None = None,
    ignore_affine: bool = False,
) -> list[PairedCase]:
    """One entry for each reference. `edition` and `labels` are what the user stated."""
    order_of = cache(label_order)
    true = {case: LabelFile(path, order_of(path.parent)) for case, path in references.items()}
    predicted = {case: LabelFile(path, order_of(path.parent, labels)) for case, path in predictions.items()}
    converted_from = next((scheme.edition for scheme in _schemes(true)), None)
    trained_on = next((scheme.edition for scheme in _schemes(predicted)), None)
    editions = editions_of(
        references,
        lambda case: label_values_in(references[case]),
        named=edition,
        prefer=converted_from or trained_on or fallback,
    )
    if converted_from and not edition:
        # The dataset knows its tissues better than an id does: it may have been converted with --edition.
        for case, found in editions.items():
            editions[case] = found if found.labels.keys() == converted_from.labels.keys() else converted_from
    return [PairedCase(case, predicted.get(case), true[case], editions[case], ignore_affine) for case in true]


def scoring_for(cases: Sequence[PairedCase], name: str | None = None, task: str | None = None) -> Scoring:
    files = [file for case in cases for file in (case.prediction, case.reference) if file]
    only_whole_tumour = any(file.order.scheme and file.order.scheme.is_whole_tumour for file in files)
    editions = {case.id: case.edition for case in cases}
    return choose_scoring(editions, name, task, only_whole_tumour=only_whole_tumour)


def for_each_case(
    function: Callable[[PairedCase], Result],
    cases: Sequence[PairedCase],
    description: str,
    workers: int | None,
) -> dict[str, Result]:
    """Results by case id, or one error that lists the faults of all the cases."""

    def attempt(case: PairedCase) -> Result | InputError:
        try:
            return function(case)
        except InputError as error:
            return InputError(f"{case.id}: {error}")

    # Part of the work holds the GIL, so only processes fill many cores. They take a second to start.
    backend = "loky" if len(cases) >= CASES_WORTH_PROCESSES else "threading"
    running = Parallel(workers or -1, backend, return_as="generator")(map(delayed(attempt), cases))
    results = list(track(running, description, len(cases)))
    refuse_faults([str(result) for result in results if isinstance(result, InputError)])
    return {case.id: result for case, result in zip(cases, results, strict=True)}
