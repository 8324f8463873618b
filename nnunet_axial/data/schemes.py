"""What the channels and labels of an nnU-Net dataset mean."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_axial.errors import InputError

DATASET_KEY = "nnunet_axial"  # ours, in dataset.json


def foreground_of(dataset_json: Mapping[str, Any], source: Path) -> dict[str, set[int]]:
    try:
        named = {
            name: {int(value) for value in (values if isinstance(values, list | tuple) else [values])}
            for name, values in dataset_json["labels"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source} does not list `labels` by name, as nnU-Net v2 does.") from error
    return {name: values for name, values in named.items() if name != "ignore" and values != {0}}


def check_regions(dataset_json: Mapping[str, Any], source: Path) -> None:
    """Refuse a `regions_class_order` under which a perfect prediction would be written wrongly."""
    regions = foreground_of(dataset_json, source)
    if not any(isinstance(v, list | tuple) and len(v) > 1 for v in dataset_json["labels"].values()):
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
