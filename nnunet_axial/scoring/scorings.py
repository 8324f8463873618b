"""What to measure in a case, and by which rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Regions = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class LesionRules:
    dilations: Mapping[str, int]
    """For each region that is cut into lesions."""
    thresholds: Mapping[str, int]
    """A reference lesion counts if it has more mm³ than this; in 2024, a predicted one more voxels."""
    penalty: float | None
    """The HD95 of a missed or false lesion. None stands for the image's diagonal."""
    groups_predictions: bool = False
    merges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    nsd_tolerances_mm: tuple[float, ...] = ()
    unreported: tuple[str, ...] = ()
