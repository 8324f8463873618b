"""nnU-Net's three folders, and the datasets in them."""

import os
import re
from pathlib import Path
from typing import Literal

from nnunet_axial.errors import InputError

Root = Literal["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"]


def nnunet_folder(root: Root) -> Path:
    if not os.environ.get(root):
        raise InputError(f"The environment variable {root} is not set. Run: export {root}=/path/to/{root}")
    return Path(os.environ[root])


def datasets_numbered(root: Root, dataset_id: int) -> list[Path]:
    return sorted(path for path in nnunet_folder(root).glob(f"Dataset{dataset_id:03d}_*") if path.is_dir())


def dataset_number(dataset: int | str) -> int:
    if not (match := re.fullmatch(r"(?:Dataset)?(\d{1,3})(?:_.*)?", str(dataset))):
        raise InputError(f"{dataset!r} is not a dataset's number, such as 137, or its name.")
    return int(match[1])
