"""The scores of one predicted label map against its reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_axial.data.nifti import Spacing
from nnunet_axial.scoring.lesions import Lesions, Matching, merge_through_tissues
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.scoring.morphology import bounding_box, mask_of
from nnunet_axial.scoring.scorings import LesionRules, Regions
from nnunet_axial.scoring.surfaces import pooled_hd95_and_maximum_mm, voxel_surface

Masks = dict[str, np.ndarray]
Scores = dict[tuple[str, str], float]
"""Values by (region, metric)."""

CROP_MARGIN = 6  # beyond the widest dilation, so cropping changes no score


@dataclass(frozen=True)
class Pair:
    """Two label maps, cropped to what they hold, and the image that they were cropped from."""

    prediction: np.ndarray
    reference: np.ndarray
    spacing_mm: Spacing
    image_shape: tuple[int, ...]

    @classmethod
    def cropped(cls, prediction: np.ndarray, reference: np.ndarray, spacing_mm: Spacing) -> "Pair":
        box = bounding_box(prediction, reference, margin=CROP_MARGIN)
        crops = np.ascontiguousarray(prediction[box]), np.ascontiguousarray(reference[box])
        return cls(*crops, spacing_mm, reference.shape)

    @property
    def diagonal(self) -> float:
        """In voxels whatever the spacing, as the official programs have it."""
        return math.hypot(*self.image_shape)


def region_masks(labels: np.ndarray, regions: Regions) -> Masks:
    return {region: mask_of(labels, values) for region, values in regions.items()}


def overlap_scores(prediction: np.ndarray, reference: np.ndarray, image_voxels: int) -> dict[str, float]:
    predicted, true = int(np.count_nonzero(prediction)), int(np.count_nonzero(reference))
    shared = int(np.count_nonzero(prediction & reference))
    union = predicted + true - shared

    def share(part: int, whole: int) -> float:
        return part / whole if whole else float(predicted == true)

    return {
        "dice": share(2 * shared, predicted + true),
        "sensitivity": share(shared, true),
        "specificity": share(image_voxels - union, image_voxels - true),
        "precision": share(shared, predicted),
        "iou": share(shared, union),
    }


def distance_scores(prediction: np.ndarray, reference: np.ndarray, pair: Pair) -> dict[str, float]:
    if not (prediction.any() and reference.any()):
        return dict.fromkeys(("hd95", "hausdorff"), pair.diagonal * bool(prediction.any() or reference.any()))
    surfaces = voxel_surface(prediction, pair.spacing_mm), voxel_surface(reference, pair.spacing_mm)
    hd95, maximum = pooled_hd95_and_maximum_mm(*surfaces)
    return {"hd95": hd95, "hausdorff": maximum}


def reference_lesions(masks: Masks, rules: LesionRules) -> dict[str, Lesions]:
    groups = {region: Lesions.grouped(mask, rules.dilations[region]) for region, mask in masks.items()}
    return merge_through_tissues(groups, rules.merges)


def match_lesions(
    masks: Masks, references: Mapping[str, Lesions], rules: LesionRules, spacing_mm: Spacing
) -> dict[str, Matching]:
    if rules.groups_predictions:
        groups = {
            region: Lesions.grouped(mask, rules.dilations[region]).larger_than(rules.thresholds[region])
            for region, mask in masks.items()
        }
    else:
        groups = {region: Lesions.grouped(mask, 0) for region, mask in masks.items()}
    return {
        region: Matching(candidates, references[region], spacing_mm, rules.thresholds[region])
        for region, candidates in merge_through_tissues(groups, rules.merges).items()
        if region not in rules.unreported
    }


def lesion_scores(matching: Matching, rules: LesionRules, diagonal: float) -> dict[str, float]:
    scores = {
        "lesion_dice": matching.dice(),
        "lesion_hd95": matching.hd95_mm(rules.penalty or diagonal),
        "lesion_tp": float(matching.found),
        "lesion_fn": float(matching.missed),
        "lesion_fp": float(matching.false),
    }
    if tolerances := rules.nsd_tolerances_mm:
        scores |= {
            f"lesion_nsd_{t}": nsd for t, nsd in zip(tolerances, matching.nsd(tolerances), strict=True)
        }
    return scores


def score_pair(pair: Pair, regions: Regions, rules: LesionRules | None = None) -> Scores:
    """The whole-region metrics, and with `rules` the lesion-wise ones too."""
    predicted, true = region_masks(pair.prediction, regions), region_masks(pair.reference, regions)
    by_region: dict[str, dict[str, float]] = {region: {} for region in regions}
    if rules:
        matchings = match_lesions(predicted, reference_lesions(true, rules), rules, pair.spacing_mm)
        by_region = {
            region: lesion_scores(found, rules, pair.diagonal) for region, found in matchings.items()
        }
    for region, values in by_region.items():
        values |= overlap_scores(predicted[region], true[region], math.prod(pair.image_shape))
        values |= distance_scores(predicted[region], true[region], pair)
    return {
        (region, metric): values[metric]
        for region, values in by_region.items()
        for metric in METRICS
        if metric in values
    }


def worst_scores(pair: Pair, regions: Regions, rules: LesionRules | None) -> Scores:
    """For a missing prediction. An empty one would score perfectly wherever the reference is empty too."""
    scores = score_pair(pair, regions, rules)
    for region, metric in scores:
        if METRICS[metric].kind == "share":
            scores[region, metric] = 0.0
        elif METRICS[metric].kind == "distance":
            penalty = rules.penalty if rules and metric == "lesion_hd95" else None
            scores[region, metric] = penalty or pair.diagonal
    return scores
