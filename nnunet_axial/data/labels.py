"""Arrays of label values."""

from collections.abc import Mapping

import numpy as np

from nnunet_axial.errors import InputError

MAX_LABEL = 2**15 - 1  # nnU-Net keeps labels as int16
SCALING_ERROR = 0.02  # nibabel stores floats as scaled integers, and so turns 2 into 2.00003


def as_labels(voxels: np.ndarray, holder: object) -> np.ndarray:
    """As uint8 where that holds them and else as uint16, whatever type they were stored in."""
    if voxels.dtype == np.uint8:
        return voxels
    label_type = np.uint8 if voxels.max() < 255.5 else np.uint16
    with np.errstate(invalid="ignore"):
        labels = voxels.astype(label_type)
        if (labels == voxels).all():
            return labels
        labels = np.rint(voxels).astype(label_type)
    if (wrong := np.abs(labels - voxels.astype(float)) > SCALING_ERROR).any():
        raise InputError(
            f"{holder} holds {voxels[wrong][0]:g}, but labels are whole numbers from 0 to 65,535."
        )
    return labels


def count_labels(labels: np.ndarray) -> dict[int, int]:
    """Voxels of each value other than 0."""
    flat = labels.ravel(order="K")
    counts = np.bincount(flat[flat != 0])
    return {value: int(count) for value, count in enumerate(counts) if count}


def relabel(labels: np.ndarray, new_values: Mapping[int, int]) -> np.ndarray:
    """Replace values. Those that are not named become background."""
    label_type = np.min_scalar_type(max(new_values.values(), default=0))
    result = np.zeros_like(labels, dtype=label_type)
    for old, new in new_values.items():
        result[labels == old] = new
    return result
