"""Whether label files are in nnU-Net's order or an edition's. Voxels cannot tell, so the place does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnunet_axial.brats.editions import Edition
from nnunet_axial.brats.schemes import Tissues, read_tissues, standard_tissues
from nnunet_axial.data.descriptions import description_for
from nnunet_axial.data.schemes import Scheme

OrderName = Literal["nnunet", "edition"]


@dataclass(frozen=True)
class LabelOrder:
    is_nnunet: bool
    reason: str
    tissues: Tissues | None = None  # from the dataset.json, where there is one

    def __str__(self) -> str:
        order = "nnU-Net's" if self.is_nnunet else "the edition's"
        return f"{order} label order ({self.reason})"

    @property
    def edition(self) -> Edition | None:
        return self.tissues.edition if self.tissues else None

    def scheme_for(self, edition: Edition) -> Scheme:
        """The values in which a case of this edition is stored."""
        if not self.is_nnunet:
            return edition.scheme
        return (self.tissues or standard_tissues(edition)).scheme


def label_order(folder: Path, stated: OrderName | None = None) -> LabelOrder:
    """The order of the files directly in `folder`. `stated` is the user's `--labels`."""
    if stated == "edition":
        return LabelOrder(False, "--labels edition")
    description = description_for(folder)
    if description and not description.is_decathlon:
        return LabelOrder(True, description.place, read_tissues(description.content, description.path))
    if stated == "nnunet":
        return LabelOrder(True, "--labels nnunet")
    return LabelOrder(False, "no dataset.json lies beside the files")
