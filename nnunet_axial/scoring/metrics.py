"""Every metric's name, unit and direction."""

from dataclasses import dataclass, replace
from math import isnan
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from nnunet_axial.scoring.statistics import Difference

ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Metric:
    title: str
    kind: Literal["share", "distance", "count"]
    higher_is_better: bool
    decimals: int
    is_perfect_if_undefined: bool = True
    """Whether it has no value only where the reference lacks what it measures."""
    has_image_unit: bool = True

    def heading(self, unit: str | None) -> str:
        return (
            f"{self.title} ({unit})"
            if self.kind == "distance" and unit and self.has_image_unit
            else self.title
        )

    @property
    def perfect(self) -> float:
        """For a region that is rightly absent."""
        return float(self.kind == "share")

    def format(self, value: float, sign: str = "") -> str:
        return ABSENT if isnan(value) else f"{value:{sign}z.{self.decimals}f}"

    def format_interval(self, change: "Difference") -> str:
        """Empty where there are too few patients for one."""
        if isnan(change.low):
            return ""
        return f"{self.format(change.low, '+')} to {self.format(change.high, '+')}"

    def format_change(self, change: "Difference") -> str:
        interval = self.format_interval(change)
        return self.format(change.mean, "+") + (interval and f" (95% CI {interval})")


def _instance_metrics() -> dict[str, Metric]:
    """Those of BraTS 2026. Any of them may be undefined by itself."""
    measures = {
        "dice": Metric("Dice", "share", True, 4),
        "nsd": Metric("NSD", "share", True, 4),
        "hd95": Metric("HD95", "distance", False, 2),
    }
    detection = {
        "f1": Metric("F1", "share", True, 4),
        "precision": Metric("Precision", "share", True, 4, is_perfect_if_undefined=False),
        "recall": Metric("Recall", "share", True, 4),
        "tp": Metric("Hits", "count", True, 2),
        "fp": Metric("False positives", "count", False, 2),
        "fn": Metric("Misses", "count", False, 2),
    }
    spreads = {
        f"{key}_std": Metric(
            f"Spread of the {own.title}", own.kind, False, own.decimals, is_perfect_if_undefined=False
        )
        for key, own in measures.items()
    }
    groups = {
        "large": ("large lesions", measures | detection | spreads),
        "global": ("whole regions", measures),
        "small": ("small lesions", detection),
        "matched": ("matched lesions", measures | spreads),
        "all": ("all lesions", detection),
    }
    metrics = {
        f"{prefix}_{key}": replace(metric, title=f"{metric.title} of {subject}")
        for prefix, (subject, own) in groups.items()
        for key, metric in own.items()
    }
    in_voxels = replace(metrics["global_hd95"], title="HD95 of whole regions (voxels)", has_image_unit=False)
    return metrics | {"global_hd95": in_voxels}


INSTANCE_METRICS = _instance_metrics()
METRICS = INSTANCE_METRICS | {
    "lesion_dice": Metric("Lesion-wise Dice", "share", True, 4),
    "lesion_hd95": Metric("Lesion-wise HD95", "distance", False, 2),
    "lesion_nsd_0.5": Metric("Lesion-wise NSD at 0.5 mm", "share", True, 4),
    "lesion_nsd_1.0": Metric("Lesion-wise NSD at 1 mm", "share", True, 4),
    "lesion_tp": Metric("Lesions found", "count", True, 2),
    "lesion_fn": Metric("Lesions missed", "count", False, 2),
    "lesion_fp": Metric("False lesions", "count", False, 2),
    "dice": Metric("Dice", "share", True, 4),
    "hd95": Metric("HD95", "distance", False, 2),
    "surface_dice": Metric("Surface Dice", "share", True, 4),
    "sensitivity": Metric("Sensitivity", "share", True, 4),
    "specificity": Metric("Specificity", "share", True, 5),
    "precision": Metric("Precision", "share", True, 4),
    "iou": Metric("IoU", "share", True, 4),
    "hausdorff": Metric("Hausdorff distance", "distance", False, 2),
}
