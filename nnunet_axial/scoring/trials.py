"""What each threshold of some post-processing rules would do to one case's score."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnunet_axial.data.schemes import Scheme
from nnunet_axial.scoring import scores
from nnunet_axial.scoring.lesions import Lesions
from nnunet_axial.scoring.morphology import LabelBoxes
from nnunet_axial.scoring.rules import Rule, Rules
from nnunet_axial.scoring.scorings import InstanceRules, LesionRules, Scoring


class Trials:
    """NaN stands for a region that is in neither map."""

    def __init__(
        self, pair: scores.Pair, scheme: Scheme, scoring: Scoring, case_id: str, metric: str
    ) -> None:
        self.pair, self.scheme, self.metric = pair, scheme, metric
        self.rules, self.reported, self.whole_regions = (
            scoring.of_case[case_id],
            scoring.regions,
            scoring.whole_regions,
        )
        self.known: dict[bytes, list[float]] = {}  # most thresholds change nothing in most cases
        self.in_reference = pair.reference != 0

    @cached_property
    def _lesions(self) -> dict[str, Lesions]:
        assert isinstance(self.rules.lesions, LesionRules)
        masks = scores.region_masks(self.pair.reference, self.rules.regions)
        return scores.reference_lesions(masks, self.rules.lesions)

    def scores_by_step(self, earlier: Rules, ladders: Mapping[Rule, Sequence[float]]) -> list[list[float]]:
        """Shape (steps, regions). After the earlier rules, all of these take each step of their ladders."""
        labels = earlier.apply(self.pair.prediction, self.scheme, self.pair.spacing)
        boxes = LabelBoxes(labels)
        pieces = [rule.pieces(labels, boxes, self.scheme, self.pair.spacing) for rule in ladders]
        rows: list[list[float]] = []
        relabelled = -1
        for thresholds in zip(*ladders.values(), strict=True):
            steps = list(zip(pieces, thresholds, strict=True))
            below = sum(int(np.count_nonzero(each.sizes < threshold)) for each, threshold in steps)
            if below != relabelled:
                for each, threshold in steps:
                    each.relabel(labels, threshold)
                row, relabelled = self._scores(labels), below
            rows.append(row)
        return rows

    def _scores(self, labels: np.ndarray) -> list[float]:
        key = hashlib.sha256(np.ascontiguousarray(labels).data).digest()
        if key not in self.known:
            quick_ways = {"dice": self._region_dice, "lesion_dice": self._lesion_dice}
            self.known[key] = quick_ways.get(self.metric, self._any_metric)(labels)
        return self.known[key]

    def _any_metric(self, labels: np.ndarray) -> list[float]:
        lesions = self.rules.lesions
        if isinstance(lesions, InstanceRules):
            lesions = replace(lesions, measures_surfaces=self.metric.endswith(("nsd", "hd95")))
        elif not self.metric.startswith("lesion"):
            lesions = None
        found = scores.score_pair(
            replace(self.pair, prediction=labels), self.rules.regions, lesions, self.whole_regions
        )
        return [found[region, self.metric] for region in self.reported]

    def _lesion_dice(self, labels: np.ndarray) -> list[float]:
        assert isinstance(self.rules.lesions, LesionRules)
        masks = scores.region_masks(labels, self.rules.regions)
        matchings = scores.match_lesions(masks, self._lesions, self.rules.lesions, self.pair.spacing)
        return [matchings[region].dice() for region in self.reported]

    def _region_dice(self, labels: np.ndarray) -> list[float]:
        """From one count of each pair of values, whatever the number of regions."""
        either = self.in_reference | (labels != 0)
        codes = labels[either].astype(np.uint32) << 16 | self.pair.reference[either]
        pairs, counts = np.unique(codes, return_counts=True)
        dice = []
        for region in self.reported:
            values = self.rules.regions[region]
            is_predicted, is_true = np.isin(pairs >> 16, values), np.isin(pairs & 0xFFFF, values)
            total = counts[is_predicted].sum() + counts[is_true].sum()
            dice.append(2 * counts[is_predicted & is_true].sum() / total if total else np.nan)
        return dice
