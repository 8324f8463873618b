"""Brain-like phantoms with tumours, written as a BraTS download. For the demo and for tests."""

from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header
from scipy import ndimage

from nnunet_axial.brats.editions import MODALITIES, Edition, edition_named
from nnunet_axial.brats.filenames import STACKED_MODALITIES
from nnunet_axial.data import headers
from nnunet_axial.data.labels import relabel
from nnunet_axial.data.nifti import write_labels, write_volume

# Brightness in T1, T1ce, T2 and FLAIR.
CONTRASTS = {
    "white matter": (0.75, 0.70, 0.35, 0.45),
    "grey matter": (0.55, 0.55, 0.50, 0.55),
    "fluid": (0.20, 0.20, 1.00, 0.15),
    "ED": (0.55, 0.55, 0.80, 1.00),
    "ET": (0.50, 1.30, 0.65, 0.80),
    "NCR": (0.30, 0.25, 0.95, 0.65),
    "NET": (0.30, 0.25, 0.95, 0.65),
    "GTV": (0.50, 1.30, 0.65, 0.80),
    "RC": (0.10, 0.10, 1.35, 0.30),
    "CC": (0.10, 0.10, 1.35, 0.30),
}
TISSUE_NUMBERS = {tissue: number for number, tissue in enumerate(CONTRASTS)}

_OLD_ENDINGS = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
_NEW_ENDINGS = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")
# The id, then the file endings of the modalities and the labels.
LAYOUTS = {
    "2018": ("Brats18_PHANTOM_{}_1", _OLD_ENDINGS),
    "2019": ("BraTS19_PHANTOM_{}_1", _OLD_ENDINGS),
    "2020": ("BraTS20_Training_{:03d}", _OLD_ENDINGS),
    "2021": ("BraTS2021_{:05d}", _OLD_ENDINGS),
    "2023": ("BraTS-GLI-{:05d}-000", _NEW_ENDINGS),
    "2024": ("BraTS-GLI-{:05d}-100", _NEW_ENDINGS),
    "2024-ped": ("BraTS-PED-{:05d}-000", _NEW_ENDINGS),
    "2024-men-rt": ("BraTS-MEN-RT-{:04d}-1", ("_t1c", "_gtv")),
    "upenn-gbm": ("UPENN-GBM-{:05d}_11", ("_T1", "_T1GD", "_T2", "_FLAIR", "_segm")),
    "decathlon": ("BRATS_{:03d}", ()),
}


def write_phantoms(
    folder: Path,
    count: int,
    *,
    shape: tuple[int, int, int] = (48, 56, 40),
    seed: int = 0,
    first_number: int = 0,
    edition: str = "2021",
) -> list[str]:
    """Write `count` cases and return their ids. A case depends only on the seed, its number and the shape."""
    chosen = edition_named(edition)
    id_form, endings = LAYOUTS[chosen.name]
    header = _header(shape)
    case_ids = []
    for number in range(first_number, first_number + count):
        case_id = id_form.format(number)
        scans, labels = make_phantom(np.random.default_rng([seed, number]), shape, chosen)
        if chosen.name == "decathlon":
            images = [np.stack([scans[name] for name in STACKED_MODALITIES], axis=-1, dtype=np.float32)]
            paths = [folder / part / f"{case_id}.nii.gz" for part in ("imagesTr", "labelsTr")]
        else:
            images = [scans[modality] for modality in chosen.modalities]
            parent = folder / "HGG" if chosen.name in ("2018", "2019") else folder
            paths = [parent / case_id / f"{case_id}{ending}.nii.gz" for ending in endings]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, image in zip(paths[:-1], images, strict=True):
            write_volume(path, image, header)
        write_labels(paths[-1], labels, header)
        case_ids.append(case_id)
    return case_ids


def _header(shape: tuple[int, int, int]) -> Nifti1Header:
    """1 mm voxels in LPS, as in BraTS."""
    affine = np.diag([-1.0, -1.0, 1.0, 1.0])
    affine[1, 3] = shape[1] - 1
    return headers.from_affine(affine, shape)


def make_phantom(
    random: np.random.Generator, shape: tuple[int, int, int], edition: Edition
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """int16 scans by modality, and labels in the edition's values."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)

    def waves(knots: int) -> np.ndarray:
        coarse = random.standard_normal((knots,) * 3)
        return ndimage.zoom(coarse, np.divide(shape, knots), order=1)

    def distance(centre: np.ndarray | tuple[float, ...], radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return np.sqrt(sum(((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True)))

    depth = distance((0, 0, 0), random.uniform(0.82, 0.92, 3)) + 0.02 * waves(5)
    brain = depth < 1
    tissues = np.where(depth + 0.09 * waves(12) > 0.78, TISSUE_NUMBERS["grey matter"], 0)
    for side in (-0.14, 0.14):
        tissues[distance((side, 0, 0.05), (0.09, 0.36, 0.15)) + 0.1 * waves(6) < 1] = TISSUE_NUMBERS["fluid"]

    direction = random.standard_normal(3)
    centre = direction / np.linalg.norm(direction) * random.uniform(0.2, 0.42)
    radii = random.uniform(0.36, 0.5, 3)
    tumour = distance(centre, radii)
    core = tumour + 0.07 * waves(8)
    masks = {"ED": tumour + 0.13 * waves(7) < 1, "ET": core < 0.68, "GTV": core < 0.8}
    masks["NCR"] = masks["NET"] = core < 0.4
    masks["RC"] = masks["CC"] = distance(centre * (1 - 0.4 / np.linalg.norm(centre)), radii * 0.45) < 1
    for tissue, mask in masks.items():
        if tissue in edition.labels:
            tissues[mask & brain] = TISSUE_NUMBERS[tissue]

    scans = {}
    for modality, contrast in zip(MODALITIES, np.array(list(CONTRASTS.values())).T, strict=True):
        image = ndimage.gaussian_filter(contrast[tissues], 0.5) * (1 + 0.05 * waves(3))
        image += random.normal(0, 0.04, shape)
        scans[modality] = (np.maximum(image * random.uniform(400, 1200), 1) * brain).astype(np.int16)
    return scans, relabel(tissues, {TISSUE_NUMBERS[name]: value for name, value in edition.labels.items()})
