"""What to measure in a case, and by which rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from nnunet_axial.data.schemes import Regions

PLAIN, PANOPTICA = "plain", "panoptica-2026"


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
    measures_affine: bool = False
    """Whether the spacing comes from the affine, and not from the header's voxel sizes."""
    filters_by_volume: bool = False
    """Whether a predicted lesion's threshold is in mm³ too."""
    penalises_false: bool = True

    @property
    def regions(self) -> list[str]:
        return list(self.dilations)


@dataclass(frozen=True)
class InstanceRules:
    """For lesions that are matched one to one."""

    regions: tuple[str, ...]
    splits_by_size: bool = False
    measures_surfaces: bool = True
    """Without it only the counts and the Dice are right, which is far quicker."""
    unreported: ClassVar[tuple[str, ...]] = ()
    measures_affine: ClassVar[bool] = False


@dataclass(frozen=True)
class RegionRules:
    """For the metrics of whole regions. The defaults are those of the official BraTS programs."""

    leaves_out_absent: bool = False
    """Whether a region that is in neither map has no score, in place of a perfect one."""
    misses_in_voxels: bool = True
    """Whether a miss costs the image's diagonal in voxels, whatever their size."""
    tolerance: float | None = None
    """Of the surface Dice, in the image's unit."""


@dataclass(frozen=True)
class CaseRules:
    regions: Regions
    """Each one that the rules need, in the case's values."""
    lesions: LesionRules | InstanceRules | None = None


@dataclass(frozen=True)
class Scoring:
    name: str
    regions: tuple[str, ...]
    """Those that are reported."""
    of_case: Mapping[str, CaseRules]
    whole_regions: RegionRules
    tasks: tuple[str, ...] = ()
    edition: str | None = None
    source: str = "the official rules"
    caveat: str = ""
    """Why these are not the official rules for the cases."""

    @property
    def measures_affine(self) -> bool:
        return any(rules.lesions and rules.lesions.measures_affine for rules in self.of_case.values())

    @property
    def title(self) -> str:
        parts = [self.name]
        if self.tasks:
            parts.append(f"task {', '.join(self.tasks)}")
        if self.whole_regions.tolerance is not None:
            parts.append(f"tolerance {self.whole_regions.tolerance:g}")
        return ", ".join(parts)

    def describe(self) -> str:
        return f"{self.title} ({self.caveat or self.source})"
