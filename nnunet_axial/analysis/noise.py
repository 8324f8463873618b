"""Dice under added Gaussian noise: Table 5 of the LGMSU-Net paper."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nnunet_axial.conventions import Convention
from nnunet_axial.data.cases import Case, Pairing
from nnunet_axial.data.images import shape_mismatch
from nnunet_axial.data.orientations import turned
from nnunet_axial.data.sources import open_source
from nnunet_axial.errors import InputError, faults_of, refuse_faults
from nnunet_axial.inference.models import Model
from nnunet_axial.inference.predictor import Labelling, Predictor
from nnunet_axial.scoring.scores import Pair, overlap_scores, region_mask_pairs
from nnunet_axial.terminal import track

STANDARDISED = ("ZScoreNormalization", "CTNormalization")  # these leave a standard deviation of 1


@dataclass(frozen=True)
class NoisyDice:
    case: str
    region: str
    sigma: float
    dice: float


@dataclass(frozen=True)
class NoiseStudy:
    convention: Convention
    scores: list[NoisyDice]
    seen: set[str]  # cases of patients that the model trained on
    faults: list[str]  # of the cases that have no scores


def add_noise(data: Tensor, model: Model, sigma: float, seed: int) -> Tensor:
    """A background that the normalisation left at zero stays zero, as does a cascade's earlier prediction."""
    schemes = model.configuration.normalization_schemes
    image = data[: len(schemes)]
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(seed))
    for own, channel, scheme in zip(noise, image, schemes, strict=True):
        own *= sigma if scheme in STANDARDISED else sigma * channel.std()
    if any(model.configuration.use_mask_for_norm):
        noise *= (image != 0).any(0)
    return torch.cat([image + noise, data[len(schemes) :]])


def dice_under_noise(
    predictor: Predictor,
    source: Path | str,
    sigmas: Sequence[float],
    edition: str | None = None,
    seed: int = 0,
    patients: Path | str | None = None,
) -> NoiseStudy:
    """Each sigma is in standard deviations of the scan. A case gets the same noise from every model."""
    if not all(0 <= sigma < math.inf for sigma in sigmas):
        raise InputError("--sigma must be a number, 0 or above.")
    with open_source(Path(source)) as files:
        labelling = predictor.labelling(edition, files.names)
        convention = labelling.convention
        found = convention.find_cases(files)
        labelled = {case.id: case.labels for case in found.cases if case.labels}
        faults = found.faults + [
            f"{c.id}: no label file to score against." for c in found.cases if not c.labels
        ]
        pairings = {each.case.id: each for each in convention.pair({}, labelled, is_run=True)}
        seen = set(predictor.seen_among(labelled, patients))
        scores: list[NoisyDice] = []
        for case in track([case for case in found.cases if case.labels], "Predicting"):
            try:
                scores += _score_case(predictor, labelling, case, pairings[case.id], sigmas, seed)
            except InputError as error:
                faults += faults_of(case.id, error)
    if not scores:
        refuse_faults(faults)
    return NoiseStudy(convention, scores, seen, faults)


def _score_case(
    predictor: Predictor,
    labelling: Labelling,
    case: Case,
    pairing: Pairing,
    sigmas: Sequence[float],
    seed: int,
) -> list[NoisyDice]:
    convention, file, scheme = labelling.convention, pairing.reference, pairing.case.scheme
    image, reference = convention.read(case), convention.read_labels(file.path)
    reference = turned(reference, image.orientation)
    if mismatch := shape_mismatch(reference, image):
        raise InputError(mismatch)
    regions = {name: scheme.regions[name] for name in convention.reported_regions(scheme)}
    leaves_out_absent = convention.scoring([pairing]).whole_regions.leaves_out_absent
    prepared = predictor.prepare(image, convention)
    case_seed = zlib.crc32(f"{seed} {case.id}".encode())
    scores = []
    for sigma in sigmas:
        logits = predictor.compute(prepared, partial(add_noise, sigma=sigma, seed=case_seed))
        labels = predictor.finish(logits, image, labelling, scheme).labels
        pair = Pair.cropped(labels, reference.voxels[0], image.spacing, file.scheme.ignore)
        pair = replace(pair, reference=convention.translate(pair.reference, file.scheme, scheme, file.path))
        for region, predicted, true in region_mask_pairs(pair, regions):
            is_left_out = leaves_out_absent and not (predicted.any() or true.any())
            dice = math.nan if is_left_out else overlap_scores(predicted, true, pair.counted_voxels)["dice"]
            scores.append(NoisyDice(case.id, region, sigma, dice))
    return scores
