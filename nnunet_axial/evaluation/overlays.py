"""A slice of a scan, beside the same slice under the reference and under each prediction."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import fill
from typing import IO

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from nibabel.orientations import apply_orientation, io_orientation

from nnunet_axial.data.images import Image
from nnunet_axial.data.labels import count_labels
from nnunet_axial.data.legends import Key
from nnunet_axial.evaluation.style import paper_style
from nnunet_axial.scoring.morphology import bounding_box

OPACITY = 0.65
PANEL_INCHES = 1.75
MAX_KEYS = 24
THICK_SLICES = 2  # times the finest spacing


@paper_style()
def save_overlay(
    out: Path | IO[bytes],
    scan: Image,
    reference: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    legend: Mapping[int, Key],
    scan_title: str = "Scan",
) -> None:
    """Write a PNG of the slice with the most labels and error. `predictions` is by title.

    The scan has one channel, or three for colour. The label maps lie on its grid, in the legend's values.
    """
    orientation = _screen_orientation(scan)
    turned = [
        apply_orientation(voxels, orientation) for voxels in (*scan.voxels, reference, *predictions.values())
    ]
    level = _busiest_level(*turned[len(scan.voxels) :])
    slabs = [volume[:, :, level : level + 1] for volume in turned]
    box = bounding_box(*slabs, margin=3) if slabs[0].any() else np.s_[:, :, :]
    slices = [slab[box][:, :, 0].T for slab in slabs]
    channels, label_slices = slices[: len(scan.voxels)], slices[len(scan.voxels) :]
    background = _windowed(np.dstack(channels), np.any(label_slices, axis=0))

    colours = np.zeros((max(int(np.max(label_slices)), *legend) + 1, 4))
    for value, key in legend.items():
        colours[value] = to_rgba(key.colour, OPACITY)
    width, height, _ = np.array(scan.spacing)[np.argsort(orientation[:, 0])]
    aspect = height / width
    tallness = np.clip(aspect * background.shape[0] / background.shape[1], 0.4, 1.5)

    titles = [scan_title, "Reference", *predictions]
    keys = _keys_for(np.array(label_slices), legend)
    key_columns = min(len(keys), len(titles)) or 1
    key_inches = 0.16 * -(-len(keys) // key_columns)
    figure = Figure(figsize=(PANEL_INCHES * len(titles), PANEL_INCHES * tallness + 0.4 + key_inches))
    for axes, title, labels in zip(
        figure.subplots(1, len(titles)), titles, [None, *label_slices], strict=True
    ):
        axes.imshow(background, aspect=aspect, interpolation="nearest")
        if labels is not None:
            axes.imshow(colours[labels], aspect=aspect, interpolation="nearest")
        axes.set_title(fill(title, 26), fontsize=8)
        axes.set_axis_off()
    if keys:
        patches = [Patch(color=key.colour) for key in keys]
        shown = figure.legend(
            patches, ["key"] * len(keys), loc="outside lower center", ncols=key_columns, fontsize=7
        )
        for text, key in zip(shown.get_texts(), keys, strict=True):
            text.set_text(key.name)
    figure.savefig(out, format="png", bbox_inches="tight")


def _screen_orientation(scan: Image) -> np.ndarray:
    """To (rightwards, downwards, through the slices).

    Axial with the patient's right on the left, unless the scan has thick slices in another plane.
    """
    as_stored = io_orientation(np.eye(4))
    if scan.affine is None or scan.shape[2] == 1 or np.isnan(to_ras := io_orientation(scan.affine)).any():
        return as_stored
    thickest = int(np.argmax(scan.spacing))
    through = int(to_ras[thickest, 0]) if max(scan.spacing) >= THICK_SLICES * min(scan.spacing) else 2
    screen_axes = [axis for axis in range(3) if axis != through] + [through]
    places = [screen_axes.index(int(axis)) for axis in to_ras[:, 0]]
    return np.column_stack([places, -to_ras[:, 1]])


def _busiest_level(true: np.ndarray, *predicted: np.ndarray) -> int:
    errors = [(each != true).sum(axis=(0, 1)) for each in predicted]
    interest = (true > 0).sum(axis=(0, 1)) + np.mean(errors, axis=0)
    return int(interest.argmax()) if interest.any() else true.shape[2] // 2


def _windowed(pixels: np.ndarray, is_labelled: np.ndarray) -> np.ndarray:
    """(rows, columns, channels) as RGB, with the contrast spent on what lies around the labels."""
    margin = max(is_labelled.shape) // 12
    near = pixels[bounding_box(is_labelled[..., None], margin=margin)[:2]] if is_labelled.any() else pixels
    darkest, brightest = np.percentile(near, [2, 99.8])
    shades = np.clip((pixels - darkest) / max(brightest - darkest, 1e-6), 0, 1)
    return np.broadcast_to(shades, (*shades.shape[:2], 3))


def _keys_for(labels: np.ndarray, legend: Mapping[int, Key]) -> list[Key]:
    """Of the labels in the picture; of the largest, if there are many."""
    counts = count_labels(labels)
    largest = sorted(counts.keys() & legend.keys(), key=counts.__getitem__, reverse=True)[:MAX_KEYS]
    return list(dict.fromkeys(legend[value] for value in sorted(largest)))
