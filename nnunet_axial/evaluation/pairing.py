"""A prediction beside its reference, both in the label values in which the case is scored."""

from dataclasses import dataclass, replace

import numpy as np

from nnunet_axial.conventions import Convention
from nnunet_axial.data.cases import LabelFile, Pairing
from nnunet_axial.data.images import Image, Spacing, affine_mismatch, shape_mismatch
from nnunet_axial.data.orientations import turned
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.scores import Pair


@dataclass(frozen=True)
class PairReader:
    convention: Convention
    ignore_affine: bool = False
    measures_affine: bool = False

    def read(self, pairing: Pairing) -> tuple[Pair, Image]:
        """Also the reference as it is stored. A missing prediction reads as an empty one."""
        reference = self.convention.read_labels(pairing.reference.path, needs_spacing=True)
        true = reference.voxels[0]
        predicted = (
            self._prediction(pairing.prediction, reference) if pairing.prediction else np.zeros_like(true)
        )
        pair = Pair.cropped(predicted, true, self._spacing(reference), pairing.reference.scheme.ignore)
        pair = replace(pair, reference=self.translate(pair.reference, pairing.reference, pairing))
        if pairing.prediction:
            pair = replace(pair, prediction=self.translate(pair.prediction, pairing.prediction, pairing))
        return pair, reference

    def translate(self, labels: np.ndarray, file: LabelFile, pairing: Pairing) -> np.ndarray:
        try:
            return self.convention.translate(labels, file.scheme, pairing.case.scheme, file.path)
        except InputError as error:
            raise InputError(f"{error} {file.hint}".strip()) from error

    def _prediction(self, file: LabelFile, reference: Image) -> np.ndarray:
        prediction = self.convention.read_labels(file.path)
        if not self.ignore_affine:
            prediction = turned(prediction, reference.orientation)
        if mismatch := shape_mismatch(prediction, reference):
            raise InputError(mismatch)
        if not self.ignore_affine and (mismatch := affine_mismatch(prediction, reference)):
            raise InputError(
                f"{mismatch} If the voxels line up all the same, `evaluate --ignore-affine` compares them "
                "voxel for voxel."
            )
        return prediction.voxels[0]

    def _spacing(self, reference: Image) -> Spacing:
        if not self.measures_affine or reference.affine is None:
            return reference.spacing
        x, y, z = np.linalg.norm(reference.affine[:3, :3], axis=0).astype(np.float32).tolist()
        return x, y, z


def by_case(pairings: list[Pairing]) -> dict[str, Pairing]:
    return {pairing.case.id: pairing for pairing in pairings}
