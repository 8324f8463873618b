"""Whether a label file is in nnU-Net's order or an edition's. Voxels cannot tell, so its history must."""

import filecmp
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from nnunet_axial.brats.editions import Edition, edition_named
from nnunet_axial.brats.marks import read_mark
from nnunet_axial.brats.schemes import Tissues, read_tissues, standard_tissues
from nnunet_axial.data.descriptions import description_for
from nnunet_axial.data.records import read_record
from nnunet_axial.data.schemes import Scheme
from nnunet_axial.errors import InputError
from nnunet_axial.outputs import digest_of

OrderName = Literal["nnunet", "edition"]
NNUNET_FOLDERS = ("labelsTr", "labelsTs", "gt_segmentations")


@dataclass(frozen=True)
class LabelOrder:
    is_nnunet: bool
    reason: str
    tissues: Tissues | None = None  # of nnU-Net's values, where they are known
    written: Edition | None = None  # whose values we wrote
    doubt: str = ""  # the refusal, for an edition in which the two orders differ

    def __str__(self) -> str:
        whose = f"edition {self.written.name}'s" if self.written else "the edition's"
        whose = "nnU-Net's" if self.is_nnunet else whose
        return f"{whose} label order ({self.reason})"

    @property
    def edition(self) -> Edition | None:
        return self.tissues.edition if self.tissues else None

    def scheme_for(self, edition: Edition) -> Scheme:
        """The values in which a case of this edition is stored."""
        if self.is_nnunet:
            return (self.tissues or standard_tissues(edition)).scheme
        if self.doubt and standard_tissues(edition).tissues != edition.scheme.labels:
            raise InputError(self.doubt)
        return (self.written or edition).scheme


class LabelOrders:
    """`stated` is what the user gave to `option`."""

    def __init__(self, stated: OrderName | None = None, option: str = "--labels") -> None:
        self.stated, self.option = stated, option
        self._description_for = cache(description_for)
        self._of_dataset = cache(self._of_dataset_in)

    def of(self, path: Path) -> LabelOrder:
        of_folder = self._of_dataset(path.parent)
        record = read_record(path)
        # nnUNetv2_predict may since have written over our file, and left its dataset.json.
        if (
            record
            and record.edition
            and self.stated != "nnunet"
            and (not of_folder or record.file == digest_of(path))
        ):
            return LabelOrder(False, "`predict` recorded it", written=edition_named(record.edition))
        if self.stated == "edition":
            return LabelOrder(False, f"{self.option} edition")
        if of_folder:
            return of_folder
        if self.stated == "nnunet":
            return LabelOrder(True, f"{self.option} nnunet")
        return self._by_mark(path) or self._by_original(path) or self._by_default(path)

    def _of_dataset_in(self, folder: Path) -> LabelOrder | None:
        description = self._description_for(folder)
        if not description or description.is_decathlon:
            return None
        return LabelOrder(True, description.place, read_tissues(description.content, description.path))

    def _by_mark(self, path: Path) -> LabelOrder | None:
        if not (found := read_mark(path)):
            return None
        mark, is_intact = found
        if not is_intact:
            return self._in_doubt(f"{path} has been edited since we wrote it")
        if mark.is_nnunet:
            return LabelOrder(True, "the files' headers say so", standard_tissues(mark.edition))
        return LabelOrder(False, "the files' headers say so", written=mark.edition)

    def _by_original(self, path: Path) -> LabelOrder | None:
        """For a copy of a dataset's own label file."""
        raw = os.environ.get("nnUNet_raw")
        for folder in Path(raw).glob("*/labelsT[rs]") if raw else ():
            original = folder / path.name
            is_copy = original.is_file() and path.is_file() and filecmp.cmp(path, original, shallow=False)
            if is_copy and (order := self._of_dataset(folder)):
                return LabelOrder(True, f"the files are copies of those in {folder}", order.tissues)
        return None

    def _by_default(self, path: Path) -> LabelOrder:
        folder = path.parent
        is_validation = folder.name == "validation" and folder.parent.name.startswith("fold_")
        is_nnunets = is_validation or folder.name in NNUNET_FOLDERS or (folder / "summary.json").exists()
        if is_nnunets and not self._description_for(folder):
            return self._in_doubt(f"{folder} looks like a folder of nnU-Net's, but has no dataset.json")
        return LabelOrder(False, "no dataset.json lies beside the files")

    def _in_doubt(self, cause: str) -> LabelOrder:
        remedy = f"Pass {self.option} nnunet or {self.option} edition."
        return LabelOrder(
            False, "the two orders agree", doubt=f"{cause}, so its label order is unclear. {remedy}"
        )
