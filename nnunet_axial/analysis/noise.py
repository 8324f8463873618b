"""Dice under added Gaussian noise: Table 5 of the LGMSU-Net paper."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nnunet_axial.brats.cases import find_cases, read_case, read_volumes
from nnunet_axial.brats.editions import check_label_values, stated_edition
from nnunet_axial.brats.filenames import LABELS
from nnunet_axial.data.nifti import count_labels
from nnunet_axial.errors import refuse_faults
from nnunet_axial.inference.batch import editions_to_write
from nnunet_axial.inference.predictor import Predictor
from nnunet_axial.scoring.morphology import mask_of
from nnunet_axial.scoring.scores import overlap_scores
from nnunet_axial.terminal import track


class NoisyDice(NamedTuple):
    case: str
    region: str
    sigma: float
    dice: float


def add_noise(normalised: Tensor, sigma: float, seed: int) -> Tensor:
    """The zero background of a skull-stripped scan stays zero."""
    noise = torch.randn(normalised.shape, generator=torch.Generator().manual_seed(seed))
    return normalised + sigma * noise * (normalised != 0).any(0)


def dice_under_noise(
    predictor: Predictor, source: Path, sigmas: Sequence[float], edition: str | None = None, seed: int = 0
) -> Iterator[NoisyDice]:
    """Each sigma is in standard deviations of the scan. A case gets the same noise from every model."""
    modalities = predictor.scheme.modalities
    with find_cases(source, modalities) as found:
        unlabelled = [
            f"{case.id}: no label file to score against." for case in found.cases if not case.labels
        ]
        refuse_faults(found.faults + unlabelled)
        editions = editions_to_write(predictor, found.cases, stated_edition(edition))
        for case in track(found.cases, "Predicting"):
            own, scan = editions[case.id], read_case(case, modalities)
            reference = read_volumes(case, modalities[:1], with_labels=True)[LABELS].voxels
            check_label_values(count_labels(reference), own, case.labels)
            prepared = predictor.prepare(scan.channels, scan.spacing_mm)
            case_seed = zlib.crc32(f"{seed} {case.id}".encode())
            for sigma in sigmas:
                noisy = [(add_noise(data, sigma, case_seed), properties) for data, properties in prepared]
                prediction = predictor.finish(predictor.compute(noisy), scan.spacing_mm, own, False)
                for region in prediction.volumes_ml:
                    found_mask, true = (
                        mask_of(each, own.regions[region]) for each in (prediction.labels, reference)
                    )
                    yield NoisyDice(
                        case.id, region, sigma, overlap_scores(found_mask, true, true.size)["dice"]
                    )
