"""Which small lesions `--fast` loses, of those that nnU-Net's tiles find without mirroring.

python -m benchmarks.lesions RUN LABELLED_CASES [--repeats N] [--lesions N] [--healthy] [--seed N]

Each case's real tumour is shrunk, and pasted into the other cases far from their own. The cases must be
masked, as BraTS's are, and have the model's spacing.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from nnunet_axial import Predictor
from nnunet_axial.data.sources import open_source
from nnunet_axial.inference.decisions import labels_from
from nnunet_axial.inference.models import Model

DIAMETERS_MM = (6, 10, 14, 18, 24)  # of a ball with the lesion's volume
LEAST_DISTANCE_MM, LEAST_GAP_MM = 30, 8  # from the case's own tumour, and between pasted ones
TILES = "Tiles without mirroring"


@dataclass(frozen=True)
class Scan:
    data: Tensor  # as the network reads it
    tumour: np.ndarray


@dataclass(frozen=True)
class Lesion:
    diameter_mm: int
    voxels: tuple[np.ndarray, ...]


def read_scans(predictor: Predictor, source: Path) -> Iterator[Scan]:
    with open_source(source) as files:
        convention = predictor.labelling(None, files.names).convention
        for case in convention.find_cases(files).cases:
            (prepared,) = predictor.prepare(convention.read(case), convention)
            labels = convention.read_labels(case.labels).voxels[0].T
            box = [slice(*span) for span in prepared.properties["bbox_used_for_cropping"]]
            tumour = labels.transpose(predictor.models[0].plans.transpose_forward)[*box] > 0
            if tumour.shape != prepared.data.shape[1:] or prepared.turn.known:
                raise SystemExit(f"{case.id} has another spacing or orientation than the model.")
            yield Scan(prepared.data, tumour)


def shrunk(donor: Scan, diameter: float) -> tuple[Tensor, Tensor]:
    """The tumour's voxels times their opacity, and that opacity."""
    (box,) = ndimage.find_objects(donor.tumour.astype(np.uint8))
    mask = torch.from_numpy(donor.tumour[box]).float()[None]
    factor = (np.pi / 6 * diameter**3 / donor.tumour.sum()) ** (1 / 3)
    size = [max(1, round(length * factor)) for length in mask.shape[1:]]
    return F.adaptive_avg_pool3d(donor.data[:, *box] * mask, size), F.adaptive_avg_pool3d(mask, size)[0]


def healthier_half_twice(scan: Scan) -> Scan:
    columns = np.arange(scan.tumour.shape[-1])
    halves = np.minimum(columns, columns[::-1]), np.maximum(columns, columns[::-1])
    kept = min(halves, key=lambda half: scan.tumour[..., half].sum())
    return Scan(scan.data[..., kept], scan.tumour[..., kept])


def with_lesions(
    host: Scan, donors: list[Scan], count: int, voxel_mm: float, random: np.random.Generator
) -> tuple[Tensor, list[Lesion]]:
    data, lesions = host.data.clone(), []
    room_mm = ndimage.distance_transform_edt(np.pad((data != 0).any(0), 1))[1:-1, 1:-1, 1:-1] * voxel_mm

    def keep_away_from(mask: np.ndarray, gap_mm: float) -> None:
        if mask.any():
            np.minimum(room_mm, ndimage.distance_transform_edt(~mask) * voxel_mm - gap_mm, out=room_mm)

    keep_away_from(host.tumour, LEAST_DISTANCE_MM)
    for diameter in random.choice(DIAMETERS_MM, count):
        values, opacity = shrunk(donors[random.integers(len(donors))], diameter / voxel_mm)
        corners = np.argwhere(room_mm > diameter / 2) - np.array(opacity.shape) // 2
        corners = corners[((corners >= 0) & (corners + opacity.shape <= room_mm.shape)).all(1)]
        if not len(corners) or opacity.max() < 0.5:
            continue
        corner = random.choice(corners)
        box = tuple(slice(start, start + length) for start, length in zip(corner, opacity.shape, strict=True))
        data[:, *box] = data[:, *box] * (1 - opacity) + values
        is_lesion = np.zeros_like(host.tumour)
        is_lesion[box] = opacity >= 0.5
        lesions.append(Lesion(diameter, np.nonzero(is_lesion)))
        keep_away_from(is_lesion, LEAST_GAP_MM)
    return data, lesions


def pasted_scans(
    scans: list[Scan], repeats: int, count: int, voxel_mm: float, healthy: bool, seed: int
) -> Iterator[tuple[Scan, list[Lesion]]]:
    random = np.random.default_rng(seed)
    for host in scans * repeats:
        donors = [scan for scan in scans if scan is not host]
        host = healthier_half_twice(host) if healthy else host
        data, lesions = with_lesions(host, donors, count, voxel_mm, random)
        yield Scan(data, host.tumour), lesions


def false_findings(foreground: np.ndarray, scan: Scan, lesions: list[Lesion]) -> int:
    parts, count = ndimage.label(foreground, np.ones((3, 3, 3)))
    true = np.concatenate([parts[scan.tumour], *(parts[lesion.voxels] for lesion in lesions)])
    return count - np.count_nonzero(np.unique(true))


def foreground_of(model: Model, data: Tensor, **options: bool) -> np.ndarray:
    return labels_from(model.predict_logits(data, **options), model.labels, threshold=0) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("cases", type=Path)
    parser.add_argument("--repeats", type=int, default=4, help="how often each case is a host")
    parser.add_argument("--lesions", type=int, default=4, help="pasted into a host at once")
    parser.add_argument("--healthy", action="store_true", help="mirror each host's healthier half first")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    plain, fast = Predictor(options.run), Predictor(options.run, fast=True)
    tiles = partial(foreground_of, plain.models[0], mirroring=False)
    ways = {
        TILES: tiles,
        "`--fast`": partial(foreground_of, fast.models[0], fast=True),
        # As good a method as the first, so it shows how many are lost by chance.
        "The same tiles on the mirrored scan": lambda data: np.flip(tiles(data.flip(1, 2, 3))),
    }

    scans, voxel_mm = list(read_scans(plain, options.cases)), plain.models[0].configuration.spacing[0]
    diameters, hits, false = [], {name: [] for name in ways}, {name: [] for name in ways}
    for scan, lesions in pasted_scans(
        scans, options.repeats, options.lesions, voxel_mm, options.healthy, options.seed
    ):
        diameters += [lesion.diameter_mm for lesion in lesions]
        for name, predict in ways.items():
            foreground = predict(scan.data)
            hits[name] += [foreground[lesion.voxels].any() for lesion in lesions]
            false[name].append(false_findings(foreground, scan, lesions))

    sizes = [np.equal(diameters, diameter) for diameter in DIAMETERS_MM]
    columns = [*(f"{diameter} mm" for diameter in DIAMETERS_MM), "All", "Lost", "False findings a scan"]
    print("| Lesions |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    print("| Pasted |", " | ".join(str(size.sum()) for size in sizes), f"| {len(diameters)} | | |")
    for name, found in ((name, np.array(own)) for name, own in hits.items()):
        cells = [*(found[size].sum() for size in sizes), found.sum(), (hits[TILES] & ~found).sum()]
        print(f"| {name} |", " | ".join(map(str, cells)), f"| {np.mean(false[name]):.1f} |")


if __name__ == "__main__":
    main()
