"""The scores of one predicted label map against its reference."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nnunet_axial.data.images import Spacing
from nnunet_axial.data.schemes import Regions
from nnunet_axial.scoring import surfaces
from nnunet_axial.scoring.instances import PENALTY, instance_scores
from nnunet_axial.scoring.lesions import Lesions, Matching, merge_through_tissues
from nnunet_axial.scoring.metrics import METRICS
from nnunet_axial.scoring.morphology import LabelBoxes, bounding_box, mask_of
from nnunet_axial.scoring.scorings import InstanceRules, LesionRules, RegionRules

Masks = dict[str, np.ndarray]
Scores = dict[tuple[str, str], float]
"""Values by (region, metric)."""

CROP_MARGIN = 6  # beyond the widest dilation, so cropping changes no score
OFFICIAL = RegionRules()


@dataclass(frozen=True)
class Pair:
    """Two label maps, cropped to what they hold, and the image that they were cropped from."""

    prediction: np.ndarray
    reference: np.ndarray
    spacing: Spacing
    image_shape: tuple[int, ...]
    ignored_voxels: int = 0

    @classmethod
    def cropped(
        cls, prediction: np.ndarray, reference: np.ndarray, spacing: Spacing, ignore: int | None = None
    ) -> "Pair":
        """Where the reference has the label `ignore`, both maps are cleared."""
        ignored_voxels = 0
        if ignore is not None:
            is_annotated = reference != ignore
            prediction, reference = prediction * is_annotated, reference * is_annotated
            ignored_voxels = is_annotated.size - int(np.count_nonzero(is_annotated))
        box = bounding_box(prediction, reference, margin=CROP_MARGIN)
        crops = np.ascontiguousarray(prediction[box]), np.ascontiguousarray(reference[box])
        return cls(*crops, spacing, reference.shape, ignored_voxels)

    @property
    def counted_voxels(self) -> int:
        return math.prod(self.image_shape) - self.ignored_voxels

    @property
    def flat_axes(self) -> tuple[int, ...]:
        """The depth of a 2D image. Along it every pixel would count as surface."""
        return tuple(axis for axis, length in enumerate(self.image_shape) if length == 1)[-1:]

    def miss_distance(self, rules: RegionRules = OFFICIAL) -> float:
        """The image's diagonal."""
        if rules.misses_in_voxels:
            return math.hypot(*self.image_shape)
        return math.hypot(*np.delete(np.multiply(self.image_shape, self.spacing), self.flat_axes))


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


def surface_scores(
    prediction: np.ndarray, reference: np.ndarray, pair: Pair, rules: RegionRules
) -> dict[str, float]:
    if not (prediction.any() and reference.any()):
        is_miss = bool(prediction.any() or reference.any())
        scores = dict.fromkeys(("hd95", "hausdorff"), pair.miss_distance(rules) * is_miss)
        return scores if rules.tolerance is None else scores | {"surface_dice": float(not is_miss)}
    masks = prediction.squeeze(pair.flat_axes), reference.squeeze(pair.flat_axes)
    spacing = np.delete(pair.spacing, pair.flat_axes).tolist()
    first, second = (surfaces.voxel_surface(mask, spacing) for mask in masks)
    hd95, maximum = surfaces.pooled_hd95_and_maximum_mm(first, second)
    scores = {"hd95": hd95, "hausdorff": maximum}
    if rules.tolerance is not None:
        first, second = (surfaces.corner_surface(mask, spacing) for mask in masks)
        scores["surface_dice"] = surfaces.weighted_surface_dice(first, second, rules.tolerance)
    return scores


def whole_region_scores(
    prediction: np.ndarray, reference: np.ndarray, pair: Pair, rules: RegionRules
) -> dict[str, float]:
    scores = overlap_scores(prediction, reference, pair.counted_voxels)
    scores |= surface_scores(prediction, reference, pair, rules)
    is_absent = not (prediction.any() or reference.any())
    return dict.fromkeys(scores, math.nan) if is_absent and rules.leaves_out_absent else scores


def region_mask_pairs(pair: Pair, regions: Regions) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each region's predicted and true mask, in a box of its own, so that many regions cost little more."""
    boxes = LabelBoxes(pair.prediction, pair.reference)
    for region, values in regions.items():
        box = boxes.around(values, margin=1)
        yield region, mask_of(pair.prediction[box], values), mask_of(pair.reference[box], values)


def reference_lesions(masks: Masks, rules: LesionRules) -> dict[str, Lesions]:
    groups = {region: Lesions.grouped(mask, rules.dilations[region]) for region, mask in masks.items()}
    return merge_through_tissues(groups, rules.merges)


def match_lesions(
    masks: Masks, references: Mapping[str, Lesions], rules: LesionRules, spacing_mm: Spacing
) -> dict[str, Matching]:
    if rules.groups_predictions:
        voxel = math.prod(spacing_mm) if rules.filters_by_volume else 1
        groups = {
            region: Lesions.grouped(mask, rules.dilations[region]).larger_than(
                rules.thresholds[region] / voxel
            )
            for region, mask in masks.items()
        }
    else:
        groups = {region: Lesions.grouped(mask, 0) for region, mask in masks.items()}
    return {
        region: Matching(
            candidates, references[region], spacing_mm, rules.thresholds[region], rules.penalises_false
        )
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


def score_pair(
    pair: Pair,
    regions: Regions,
    lesions: LesionRules | InstanceRules | None = None,
    rules: RegionRules = OFFICIAL,
) -> Scores:
    """The whole-region metrics, and with `lesions` the lesion-wise ones too. Instances have their own."""
    by_region = {}
    if isinstance(lesions, InstanceRules):
        as_in_file = Pair(pair.prediction.T.copy(), pair.reference.T.copy(), pair.spacing, pair.image_shape)
        for region, prediction, reference in region_mask_pairs(as_in_file, regions):
            by_region[region] = instance_scores(prediction, reference, pair.spacing, lesions)
    elif lesions:
        predicted, true = region_masks(pair.prediction, regions), region_masks(pair.reference, regions)
        matchings = match_lesions(predicted, reference_lesions(true, lesions), lesions, pair.spacing)
        for region, matching in matchings.items():
            by_region[region] = lesion_scores(matching, lesions, pair.miss_distance(rules))
            by_region[region] |= whole_region_scores(predicted[region], true[region], pair, rules)
    else:
        for region, prediction, reference in region_mask_pairs(pair, regions):
            by_region[region] = whole_region_scores(prediction, reference, pair, rules)
    return {
        (region, metric): values[metric]
        for region, values in by_region.items()
        for metric in METRICS
        if metric in values
    }


def worst_scores(
    pair: Pair,
    regions: Regions,
    lesions: LesionRules | InstanceRules | None = None,
    rules: RegionRules = OFFICIAL,
) -> Scores:
    """For a missing prediction. An empty one would score perfectly wherever the reference is empty too."""
    scores = score_pair(pair, regions, lesions, rules)
    if isinstance(lesions, InstanceRules):
        return {(region, metric): PENALTY * metric.endswith("hd95") for region, metric in scores}
    for (region, metric), value in scores.items():
        if math.isnan(value):
            continue
        if METRICS[metric].kind == "share":
            scores[region, metric] = 0.0
        elif METRICS[metric].kind == "distance":
            penalty = lesions.penalty if lesions and metric == "lesion_hd95" else None
            scores[region, metric] = penalty or pair.miss_distance(rules)
    return scores
