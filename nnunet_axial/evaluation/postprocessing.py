"""Post-processing rules, and the file that keeps them with a model."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_axial.brats.editions import Edition
from nnunet_axial.data.nifti import Spacing
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.morphology import bounding_box, components, mask_of
from nnunet_axial.storage import check_format, read_json, version_stamp, write_json

RULES_FILE = "nnunet_axial_postprocessing.json"


@dataclass(frozen=True)
class Rule:
    region: str
    by_component: bool
    becomes: tuple[str, ...]
    """The first of these tissues that the edition has; else background. Larger regions stay as they are."""
    wording: str

    def outcomes(
        self, labels: np.ndarray, edition: Edition, spacing_mm: Spacing, thresholds_mm3: Iterable[float]
    ) -> Iterator[np.ndarray]:
        """A processed copy of `labels` for each threshold."""
        box = bounding_box(labels)
        mask = mask_of(labels[box], edition.regions.get(self.region, ()))
        pieces = (components(mask)[0] if self.by_component else mask.view(np.uint8))[mask]
        volumes_mm3 = np.bincount(pieces)[pieces] * math.prod(spacing_mm)
        value = next((edition.labels[tissue] for tissue in self.becomes if tissue in edition.labels), 0)
        places = np.nonzero(mask)
        for threshold in thresholds_mm3:
            result = labels.copy(order="K")
            result[box][tuple(axis[volumes_mm3 < threshold] for axis in places)] = value
            yield result


# In the order in which they are applied.
RULES = {
    "wt_components": Rule("WT", True, (), "WT components under {:g} mm³ are removed"),
    "gtv_components": Rule("GTV", True, (), "GTV components under {:g} mm³ are removed"),
    "tc_components": Rule("TC", True, ("ED",), "TC components under {:g} mm³ become oedema"),
    "small_et": Rule("ET", False, ("NCR", "NET"), "ET under {:g} mm³ in all becomes non-enhancing core"),
    "et_components": Rule(
        "ET", True, ("NCR", "NET"), "ET components under {:g} mm³ become non-enhancing core"
    ),
}


@dataclass(frozen=True)
class Rules:
    thresholds_mm3: Mapping[str, float] = field(default_factory=dict)
    """By the name of the rule."""
    tuned_for: str = ""

    def apply(self, labels: np.ndarray, edition: Edition, spacing_mm: Spacing) -> np.ndarray:
        """`labels` are in the edition's values, and are left as they are."""
        for name, rule in RULES.items():
            if name in self.thresholds_mm3:
                (labels,) = rule.outcomes(labels, edition, spacing_mm, [self.thresholds_mm3[name]])
        return labels

    def describe(self) -> str:
        limits = self.thresholds_mm3
        steps = [rule.wording.format(limits[name]) for name, rule in RULES.items() if name in limits]
        return ("; ".join(steps) or "no rule") + (f" (tuned for {self.tuned_for})" if self.tuned_for else "")


def save_rules(rules: Rules, model_folder: Path) -> Path:
    path = model_folder / RULES_FILE
    write_json(
        path, {**version_stamp(), "thresholds_mm3": rules.thresholds_mm3, "tuned_for": rules.tuned_for}
    )
    return path


def load_rules(model_folder: Path) -> Rules | None:
    """None if the model has not been tuned, or if no rule helped."""
    path = model_folder / RULES_FILE
    if not path.exists():
        return None
    content = read_json(path)
    if not isinstance(content, dict):
        content = {}
    check_format(content, path)
    thresholds = content.get("thresholds_mm3")
    if not isinstance(thresholds, dict) or not all(
        name in RULES and type(limit) in (int, float) and 0 <= limit < math.inf
        for name, limit in thresholds.items()
    ):
        raise InputError(
            f"{path} needs `thresholds_mm3`, with a volume for any of: {', '.join(RULES)}. "
            "Run `nnunet-axial tune` again, or delete the file."
        )
    return Rules(thresholds, str(content.get("tuned_for", ""))) if thresholds else None
