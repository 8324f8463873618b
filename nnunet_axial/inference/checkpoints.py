"""Reading checkpoints, ours and stock nnU-Net's, without running anything that is in them."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_axial.errors import InputError
from nnunet_axial.storage import check_format

CHECKPOINT_KEY = "nnunet_axial"

# Stock checkpoints log their losses as NumPy scalars, under NumPy 1's or NumPy 2's module name.
_scalar: Any = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    _scalar,
    (_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


class DamagedCheckpoint(InputError):
    """A file that was cut short, or that never was a checkpoint."""


def read_checkpoint(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """With `mapped`, a tensor is read only when it is used, which skips the optimiser's."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}.")
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a broken zip or pickle raises nearly anything
        if isinstance(error, pickle.UnpicklingError) and (call := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"{path} is refused: opening it would run code ({call[1]}).") from error
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint.") from error
    if not isinstance(checkpoint, dict):
        checkpoint = {}
    check_format(checkpoint.get(CHECKPOINT_KEY, {}), path)
    if not {"network_weights", "trainer_name", "init_args"} <= checkpoint.keys():
        raise DamagedCheckpoint(f"{path} is not an nnU-Net v2 checkpoint.")
    return checkpoint


def training_cases_of(checkpoint: Mapping[str, Any]) -> list[str]:
    """Empty for a stock checkpoint."""
    return checkpoint.get(CHECKPOINT_KEY, {}).get("training_cases", [])


def weights_digest(path: Path) -> str:
    """From the checksums that its archive already holds, so that nothing large is read."""
    with zipfile.ZipFile(path) as archive:
        checksums = [entry.CRC for entry in archive.infolist()]
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:32]
