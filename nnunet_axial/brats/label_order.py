"""Whether label files are in nnU-Net's order or an edition's. Voxels cannot tell, so the place does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nnunet_axial.brats.editions import Edition, check_label_values
from nnunet_axial.brats.schemes import Scheme, read_scheme, standard_scheme
from nnunet_axial.data.nifti import count_labels
from nnunet_axial.errors import InputError
from nnunet_axial.storage import read_json

OrderName = Literal["nnunet", "edition"]


@dataclass(frozen=True)
class LabelOrder:
    is_nnunet: bool
    reason: str
    scheme: Scheme | None = None  # from the dataset.json, where there is one

    def __str__(self) -> str:
        order = "nnU-Net's" if self.is_nnunet else "the edition's"
        return f"{order} label order ({self.reason})"

    def to_edition(self, labels: np.ndarray, edition: Edition, source: Path) -> np.ndarray:
        """The labels of the file `source` in the edition's values. Refuses a value outside the order."""
        if not self.is_nnunet:
            check_label_values(count_labels(labels), edition, source)
            return labels
        try:
            return (self.scheme or standard_scheme(edition)).to_edition(labels, edition)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error


def label_order(folder: Path, stated: OrderName | None = None) -> LabelOrder:
    """The order of the files directly in `folder`. `stated` is the user's `--labels`."""
    if stated == "edition":
        return LabelOrder(False, "--labels edition")
    if found := _dataset_json_for(folder.absolute()):
        path, reason = found
        return LabelOrder(True, reason, read_scheme(read_json(path), path))
    if stated == "nnunet":
        return LabelOrder(True, "--labels nnunet")
    return LabelOrder(False, "no dataset.json lies beside the files")


def _dataset_json_for(folder: Path) -> tuple[Path, str] | None:
    if (path := folder / "dataset.json").is_file():
        return path, "a dataset.json lies beside the files"
    for parent in folder.resolve().parents:
        if (parent / "dataset.json").is_file() and (parent / "plans.json").is_file():
            return parent / "dataset.json", "the files are in a results folder"
    path = folder.parent / "dataset.json"
    is_in_dataset = folder.name in ("labelsTr", "labelsTs", "gt_segmentations") and path.is_file()
    # The Decathlon's download has the same folders, but its dataset.json names no channels.
    if is_in_dataset and "channel_names" in read_json(path):
        return path, "the files are in an nnU-Net dataset"
    return None
