"""The scores of BraTS 2026: plain components, matched one to one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from nnunet_axial.data.images import Spacing
from nnunet_axial.scoring import surfaces
from nnunet_axial.scoring.morphology import components
from nnunet_axial.scoring.scorings import InstanceRules

PENALTY = 373.0
LEAST_DICE = 1e-6  # with which two may pair
DETECTED_DICE, LARGE_MM3 = 0.2, 27
WORST = {"dice": 0.0, "nsd": 0.0, "hd95": PENALTY}
MOST_COSTS = 2**24  # beyond this many, only what overlaps enters the assignment
VOXEL = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Instances:
    numbers: np.ndarray  # 0 for the background
    sizes: np.ndarray  # in voxels, from instance 1

    @classmethod
    def of(cls, mask: np.ndarray) -> "Instances":
        numbers, count = components(mask)
        return cls(numbers, np.bincount(numbers[mask], minlength=count + 1)[1:])

    @cached_property
    def boxes(self) -> list[tuple[slice, ...]]:
        return ndimage.find_objects(self.numbers)


@dataclass(frozen=True)
class Match:
    lesion: int  # both count from 0
    candidate: int
    dice: float


def instance_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: Spacing, rules: InstanceRules
) -> dict[str, float]:
    """Of (z, y, x) masks, so that ties fall in the file's order. NaN stands for an undefined value.

    The spacing stays (x, y, z): the official program reverses it by a slip, and ranks by the result.
    """
    candidates, lesions = Instances.of(prediction), Instances.of(reference)
    shared = prediction & reference
    matches = _match(lesions, candidates, shared)
    hits, false, missed = (
        len(matches),
        len(candidates.sizes) - len(matches),
        len(lesions.sizes) - len(matches),
    )
    scores = _detection("all", hits, false, missed, otherwise=math.nan)
    scores |= _global_scores(prediction, reference, int(np.count_nonzero(shared)), rules)

    def measured(match: Match) -> dict[str, float]:
        distances = _pair_distances(match, lesions, candidates, spacing) if rules.measures_surfaces else {}
        return {"dice": match.dice} | distances

    if not rules.splits_by_size:
        otherwise = WORST if false or missed else dict.fromkeys(WORST, math.nan)
        return scores | _means("matched", list(map(measured, matches)), otherwise)
    is_large = lesions.sizes * math.prod(spacing) >= LARGE_MM3
    for name, is_own in (("large", is_large), ("small", ~is_large)):
        detected = sum(is_own[match.lesion] and match.dice >= DETECTED_DICE for match in matches)
        own = _detection(name, int(detected), false, int(is_own.sum() - detected), otherwise=0)
        scores |= own if is_own.any() else dict.fromkeys(own, math.nan)
    entries = [measured(match) for match in matches if is_large[match.lesion]]
    entries += [WORST] * (int(is_large.sum()) - len(entries) + false)
    return scores | _means("large", entries if is_large.any() else [], dict.fromkeys(WORST, math.nan))


def _match(lesions: Instances, candidates: Instances, shared: np.ndarray) -> list[Match]:
    """The pairs with the largest sum of Dice."""
    width = len(candidates.sizes)
    codes = (lesions.numbers[shared].astype(np.int64) - 1) * width + candidates.numbers[shared] - 1
    overlapping, counts = np.unique(codes, return_counts=True)
    rows, columns = np.divmod(overlapping, max(1, width))
    dice = 2 * counts / (lesions.sizes[rows] + candidates.sizes[columns])
    # SciPy breaks a tie by the whole matrix, so it gets that, as in the official program.
    all_rows, all_columns = np.arange(len(lesions.sizes)), np.arange(width)
    if len(all_rows) * width > MOST_COSTS:
        all_rows, all_columns = np.unique(rows), np.unique(columns)
    scores = np.zeros((len(all_rows), len(all_columns)))
    scores[np.searchsorted(all_rows, rows), np.searchsorted(all_columns, columns)] = dice
    costs = np.where(scores >= LEAST_DICE, 1 - scores, 1 + LEAST_DICE)
    assigned = zip(*linear_sum_assignment(costs), strict=True)
    return [Match(all_rows[i], all_columns[j], float(scores[i, j])) for i, j in assigned if costs[i, j] < 1]


def _detection(name: str, hits: int, false: int, missed: int, otherwise: float) -> dict[str, float]:
    def share(part: int, whole: int) -> float:
        return part / whole if whole else otherwise

    scores = {
        "tp": hits,
        "fp": false,
        "fn": missed,
        "precision": share(hits, hits + false),
        "recall": share(hits, hits + missed),
        "f1": share(2 * hits, 2 * hits + false + missed),
    }
    return {f"{name}_{key}": float(value) for key, value in scores.items()}


def _global_scores(
    prediction: np.ndarray, reference: np.ndarray, shared: int, rules: InstanceRules
) -> dict[str, float]:
    """In voxels, whatever the spacing. Only surface voxels that coincide count as near."""
    total = int(np.count_nonzero(prediction)) + int(np.count_nonzero(reference))
    scores = dict(WORST) if total else dict.fromkeys(WORST, math.nan)
    if shared:
        scores = {"dice": 2 * shared / total}
        scores |= _distances(prediction, reference, VOXEL, 0) if rules.measures_surfaces else {}
    return {f"global_{key}": value for key, value in scores.items()}


def _pair_distances(
    match: Match, lesions: Instances, candidates: Instances, spacing: Spacing
) -> dict[str, float]:
    sides = zip(lesions.boxes[match.lesion], candidates.boxes[match.candidate], strict=True)
    box = tuple(slice(min(one.start, other.start), max(one.stop, other.stop)) for one, other in sides)
    predicted, true = candidates.numbers[box] == match.candidate + 1, lesions.numbers[box] == match.lesion + 1
    return _distances(predicted, true, spacing, min(spacing))


def _distances(
    predicted: np.ndarray, true: np.ndarray, spacing: Spacing, tolerance: float
) -> dict[str, float]:
    first, second = surfaces.voxel_surface(predicted, spacing), surfaces.voxel_surface(true, spacing)
    both = surfaces.distances_for_hd95(first, second)
    near = sum(float(np.mean(one <= tolerance)) for one in both) / 2
    return {"nsd": near, "hd95": float(np.percentile(np.concatenate(both), 95))}


def _means(name: str, entries: Sequence[dict[str, float]], otherwise: dict[str, float]) -> dict[str, float]:
    scores = {}
    for key, value in otherwise.items():
        values = [entry[key] for entry in entries if key in entry]
        scores[f"{name}_{key}"] = float(np.mean(values)) if values else value
        scores[f"{name}_{key}_std"] = float(np.std(values)) if values else math.nan
    return scores
