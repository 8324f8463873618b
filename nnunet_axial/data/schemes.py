"""What the channels and labels of an nnU-Net dataset mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_axial.data.labels import MAX_LABEL
from nnunet_axial.errors import InputError

Regions = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Scheme:
    name: str  # for messages
    modalities: tuple[str, ...]
    labels: Mapping[int, str] = field(hash=False)  # without the background
    regions: Regions = field(hash=False)  # a plain label is a region of one value
    ignore: int | None = None

    @property
    def label_type(self) -> np.dtype:
        return np.min_scalar_type(max(self.labels, default=0))


def read_scheme(dataset_json: Mapping[str, Any], source: Path) -> Scheme:
    """In the dataset's own names and values. nnU-Net's `LabelManager` would load PyTorch."""
    regions = {name: tuple(sorted(values)) for name, values in foreground_of(dataset_json, source).items()}
    if not regions:
        raise InputError(f"{source} has no label other than the background.")
    # nnU-Net paints regions in their order, so a value shows as the last one that holds it.
    labels = {value: name for name, values in regions.items() for value in values if value}
    modalities = channel_names(dataset_json)
    return Scheme(str(source), modalities, dict(sorted(labels.items())), regions, ignore_label(dataset_json))


def channel_names(dataset_json: Mapping[str, Any]) -> tuple[str, ...]:
    listed = dataset_json.get("channel_names") or dataset_json.get("modality") or {}
    entries = listed.items() if isinstance(listed, Mapping) else enumerate(listed)
    by_number = {str(number): str(name) for number, name in entries}
    return tuple(by_number.get(str(number), "?") for number in range(len(by_number)))


def ignore_label(dataset_json: Mapping[str, Any]) -> int | None:
    value = dataset_json["labels"].get("ignore")
    return None if value is None else int(value)


def has_regions(dataset_json: Mapping[str, Any]) -> bool:
    entries = dataset_json["labels"].values()
    return any(isinstance(entry, list | tuple) and len(entry) > 1 for entry in entries)


def foreground_of(dataset_json: Mapping[str, Any], source: Path) -> dict[str, set[int]]:
    try:
        named = {name: _values_of(entry) for name, entry in dataset_json["labels"].items()}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{source} does not list `labels` by name, as nnU-Net v2 does.") from error
    for name, values in named.items():
        if not values or min(values) < 0 or max(values) > MAX_LABEL:
            raise InputError(f"{source}: the label {name} needs values from 0 to {MAX_LABEL:,}.")
    return {name: values for name, values in named.items() if name != "ignore" and values != {0}}


def _values_of(entry: Any) -> set[int]:
    listed = entry if isinstance(entry, list | tuple) else [entry]
    return {int(value) for value in listed}


def check_regions(dataset_json: Mapping[str, Any], source: Path) -> None:
    """Refuse a `regions_class_order` under which a perfect prediction would be written wrongly."""
    regions = foreground_of(dataset_json, source)
    if not has_regions(dataset_json):
        return  # exclusive labels: nnU-Net does not use the order
    order = dataset_json.get("regions_class_order")
    if not isinstance(order, list | tuple) or len(order) != len(regions):
        raise InputError(f"{source}: regions_class_order needs one label for each of {', '.join(regions)}.")

    def regions_of(value: int) -> list[str]:
        return [name for name, values in regions.items() if value in values]

    painted_by = dict(zip(regions, order, strict=True))
    # Labels that lie in the same regions cannot be told apart, so any one of them is right.
    for value in sorted(set().union(*regions.values()) - {0}):
        written = painted_by[regions_of(value)[-1]]
        if regions_of(written) != regions_of(value):
            raise InputError(
                f"{source}: regions_class_order {list(order)} turns label {value} into label {written}. "
                "List the regions from the largest to the smallest, and give each the label that is left "
                "of it once the later ones are painted."
            )
