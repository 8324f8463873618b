"""Post-processing rules, each of which relabels what is smaller than a threshold."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from nnunet_axial.data.images import Spacing
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.scoring.morphology import LabelBoxes, components, mask_of

VOXEL_LADDER = (3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000)


@dataclass(frozen=True)
class Pieces:
    """The voxels of a region, each with the size of the piece that it belongs to."""

    places: tuple[np.ndarray, ...]
    sizes: np.ndarray
    new_value: int

    def relabel(self, labels: np.ndarray, threshold: float) -> None:
        is_small = self.sizes < threshold
        labels[tuple(along[is_small] for along in self.places)] = self.new_value


@dataclass(frozen=True)
class Rule:
    region: str
    by_component: bool
    becomes: tuple[str, ...]
    """The first of these labels that the scheme has; else background. Larger regions stay as they are."""
    verdict: str
    ladder_mm3: tuple[float, ...] = ()
    """The thresholds to try. Without any, they follow the size of a voxel."""

    def describe(self, threshold: float, unit: str) -> str:
        limit = f"under {threshold:g} {unit}"
        subject = f"components {limit}" if self.by_component else f"{limit} in all"
        return f"{self.region} {subject} {self.verdict}"

    def thresholds(self, voxel_size: float) -> tuple[float, ...]:
        """Rising from 0, which switches the rule off."""
        scaled = (float(f"{voxels * voxel_size:.2g}") for voxels in VOXEL_LADDER)
        return (0, *(self.ladder_mm3 or scaled))

    def pieces(self, labels: np.ndarray, boxes: LabelBoxes, scheme: Scheme, spacing: Spacing) -> Pieces:
        values = scheme.regions.get(self.region, ())
        box = boxes.around(values)
        mask = mask_of(labels[box], values)
        numbered = components(mask)[0] if self.by_component else mask.view(np.uint8)
        owners = numbered[mask]
        sizes = np.bincount(owners)[owners] * math.prod(spacing)
        places = tuple(along + (side.start or 0) for along, side in zip(np.nonzero(mask), box, strict=True))
        value_of = {name: value for value, name in scheme.labels.items()}
        new_value = next((value_of[name] for name in self.becomes if name in value_of), 0)
        return Pieces(places, sizes, new_value)


@dataclass(frozen=True)
class Rules:
    thresholds_mm3: Mapping[str, float] = field(default_factory=dict)
    """By the name of the rule. They are in `unit`, which for a 3D scan is mm³."""
    tuned_for: str = ""
    unit: str = "mm³"
    known: Mapping[str, Rule] = field(default_factory=dict, compare=False, repr=False)
    """The convention's rules, in the order in which they are applied."""

    def _steps(self) -> list[tuple[Rule, float]]:
        thresholds = self.thresholds_mm3
        return [(rule, thresholds[name]) for name, rule in self.known.items() if name in thresholds]

    def apply(self, labels: np.ndarray, scheme: Scheme, spacing: Spacing) -> np.ndarray:
        """`labels` are in the scheme's values, and are left as they are."""
        result = labels.copy(order="K")
        boxes = None
        for rule, threshold in self._steps():
            boxes = boxes or LabelBoxes(result)
            pieces = rule.pieces(result, boxes, scheme, spacing)
            pieces.relabel(result, threshold)
            if pieces.new_value:  # that value's box may have grown
                boxes = None
        return result

    def describe(self) -> str:
        steps = "; ".join(rule.describe(threshold, self.unit) for rule, threshold in self._steps())
        return (steps or "no rule") + (f" (tuned for {self.tuned_for})" if self.tuned_for else "")


def component_rules(scheme: Scheme) -> dict[str, Rule]:
    """One for each region, from the largest. A small piece of an inner region joins the one around it."""
    by_size = sorted(scheme.regions, key=lambda name: len(scheme.regions[name]), reverse=True)
    rules = {}
    for name in by_size:
        around = _enclosing_labels(name, reversed(by_size), scheme)
        verdict = f"become {around[0]}" if around else "are removed"
        rules[f"{name}_components"] = Rule(name, True, around, verdict)
    return rules


def _enclosing_labels(region: str, candidates: Iterable[str], scheme: Scheme) -> tuple[str, ...]:
    inner = set(scheme.regions[region])
    enclosing = [name for name in candidates if inner < set(scheme.regions[name])]
    return tuple(name for name in enclosing if name in scheme.labels.values())
