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

from nnunet_axial.brats.editions import Edition
from nnunet_axial.data.nifti import Volume
from nnunet_axial.evaluation.style import paper_style
from nnunet_axial.scoring.morphology import bounding_box

TISSUES = {
    "ED": ("Oedema", "#009E73"),
    "NCR": ("Necrotic or non-enhancing core", "#D55E00"),
    "NET": ("Non-enhancing tumour", "#D55E00"),
    "ET": ("Enhancing tumour", "#F0E442"),
    "RC": ("Resection cavity", "#56B4E9"),
    "CC": ("Cystic component", "#56B4E9"),
    "GTV": ("Gross tumour volume", "#F0E442"),
}
OPACITY = 0.65
PANEL_INCHES = 1.75


@paper_style()
def save_overlay(
    out: Path | IO[bytes],
    scan: Volume,
    reference: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    edition: Edition,
    scan_title: str = "Scan",
) -> None:
    """Write a PNG. The label maps lie on the scan's grid, in the edition's values; `predictions` is by title.

    The axial slice is the one with the most tumour and error, with the patient's right on the left.
    """
    to_ras = io_orientation(scan.affine)
    if np.isnan(to_ras).any():
        to_ras = io_orientation(np.eye(4))
    image, true, *predicted = (
        apply_orientation(voxels, to_ras)[::-1, ::-1]
        for voxels in (scan.voxels, reference, *predictions.values())
    )
    interest = (true > 0).sum(axis=(0, 1)) + np.mean(
        [(each != true).sum(axis=(0, 1)) for each in predicted], axis=0
    )
    level = int(interest.argmax()) if interest.any() else true.shape[2] // 2
    slabs = [volume[:, :, level : level + 1] for volume in (image, true, *predicted)]
    box = bounding_box(*slabs, margin=3) if slabs[0].any() else np.s_[:, :, :]
    background, *label_slices = (slab[box][:, :, 0].T for slab in slabs)

    width_mm, height_mm, _ = np.array(scan.spacing_mm)[np.argsort(to_ras[:, 0])]
    darkest, brightest = np.percentile(background, [0.5, 99.8])
    colours = np.zeros((256, 4))
    for tissue, value in edition.labels.items():
        colours[value] = to_rgba(TISSUES[tissue][1], OPACITY)

    titles = [scan_title, "Reference", *predictions]
    figure = Figure(figsize=(PANEL_INCHES * len(titles), PANEL_INCHES * 1.15 + 0.5))
    for axes, title, labels in zip(
        figure.subplots(1, len(titles)), titles, [None, *label_slices], strict=True
    ):
        shown = {"aspect": height_mm / width_mm, "interpolation": "nearest"}
        axes.imshow(background, cmap="gray", vmin=darkest, vmax=max(brightest, darkest + 1e-6), **shown)
        if labels is not None:
            axes.imshow(colours[labels], **shown)
        axes.set_title(fill(title, 26), fontsize=8)
        axes.set_axis_off()
    keys = [Patch(color=TISSUES[tissue][1], label=TISSUES[tissue][0]) for tissue in edition.labels]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), fontsize=7, handlelength=1)
    figure.savefig(out, format="png", bbox_inches="tight")
