"""Whether a scan is of the kind that a model was trained on, judged by that model's own training data."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from nnunet_axial.data.formats import stored_orientation
from nnunet_axial.data.images import FLAT_DEPTH, Image, describe_shape
from nnunet_axial.data.run_folders import RunFolder
from nnunet_axial.errors import InputError
from nnunet_axial.storage import read_mapping

WAY_ON = "To predict it as it is, pass --allow-unfamiliar."
SAMPLED_VOXELS = 2**18
SAMPLED_HEADERS = 100
LEAST_BACKGROUND = 0.05  # as a share of the voxels; even a box cut close around an organ has more
SPACING_FACTOR = 10
# How much larger than the training scans a masked one may be. The largest of these limits holds.
TIMES_LARGEST, TIMES_MEDIAN, DEVIATIONS = 1.15, 1.35, 4
SCALED_BY_CASE = ("ZScoreNormalization", "RescaleTo01Normalization")


@dataclass(frozen=True)
class TrainingData:
    """What nnU-Net's plans and fingerprint say of it. Any model has the first, and nearly any the second."""

    channels: Sequence[str]
    normalisations: Sequence[str]
    is_masked: bool  # the scans had a background of zeros, which the normalisation leaves out
    intensities: Mapping[str, Mapping[str, float]]  # of the foreground, by channel number
    voxel_sizes: np.ndarray  # all that occur, along any axis
    box_volumes: np.ndarray  # of the box around each scan's non-zero voxels

    @classmethod
    def of(cls, run: RunFolder, configuration: Mapping[str, Any], channels: Sequence[str]) -> "TrainingData":
        path = run.path / "dataset_fingerprint.json"
        fingerprint = read_mapping(path) if path.is_file() else {}
        try:
            spacings = np.reshape(fingerprint.get("spacings", ()), (-1, 3)).astype(float)
            boxes = np.reshape(fingerprint.get("shapes_after_crop", ()), (-1, 3)) * spacings
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not as nnU-Net writes it.") from error
        return cls(
            channels,
            configuration["normalization_schemes"],
            any(configuration["use_mask_for_norm"]),
            run.plans.get("foreground_intensity_properties_per_channel", {}),
            np.array([*configuration["spacing"], *spacings.ravel()]),
            boxes.prod(axis=1),
        )

    def admit(self, image: Image) -> Image:
        """The image, with its background at zero where the model needs that; or a refusal."""
        self._check_spacing(image)
        sample = _sample(image)
        if not image.is_2d:  # a blank or grey picture is ordinary
            self._check_channels(image.voxels, sample)
        for number, channel in enumerate(sample):
            self._check_scale(number, channel, image.is_2d)
        if self.is_masked and not image.is_2d:
            image = self._with_zero_background(image, sample)
            self._check_masked(image)
        return image

    def _check_spacing(self, image: Image) -> None:
        known = self.voxel_sizes[self.voxel_sizes < FLAT_DEPTH * self.voxel_sizes.min()]
        spacing = sorted(image.spacing[:2] if image.is_2d else image.spacing)
        # A 2D model takes slices at any distance.
        if spacing[0] < known.min() / SPACING_FACTOR or spacing[1] > known.max() * SPACING_FACTOR:
            raise InputError(
                f"{image.path} has voxels of {describe_shape(image.spacing)} {image.unit}, but the model's "
                f"were {known.min():g} to {known.max():g} long. Check its header's unit and spacing. {WAY_ON}"
            )

    def _check_channels(self, voxels: np.ndarray, sample: np.ndarray) -> None:
        """The sample settles nearly every case, and the whole scan the others."""
        scans = [number for number, kind in enumerate(self.normalisations) if kind != "NoNormalization"]
        for number in scans:
            if np.ptp(sample[number]) == 0 and np.ptp(voxels[number]) == 0:
                raise InputError(
                    f"its {self.channels[number]} channel is empty: every voxel is "
                    f"{sample[number].flat[0]:g}. The model needs a real scan there. {WAY_ON}"
                )
        for first, second in combinations(scans, 2):
            differed = self.intensities.get(str(first)) != self.intensities.get(str(second))
            if differed and all(np.array_equal(each[first], each[second]) for each in (sample, voxels)):
                raise InputError(
                    f"its {self.channels[first]} and {self.channels[second]} channels are the same scan. "
                    f"The model needs each of them. {WAY_ON}"
                )

    def _check_scale(self, number: int, channel: np.ndarray, is_2d: bool) -> None:
        """Some normalisations take a value at its word, as Hounsfield units."""
        kind, known = self.normalisations[number], self.intensities.get(str(number))
        lowest, highest = float(channel.min()), float(channel.max())
        if kind == "RGBTo01Normalization":
            low, high, fits = 0.0, 255.0, lowest >= 0 and highest <= 255
        elif kind == "CTNormalization" and known and not is_2d:
            low, high = known["percentile_00_5"], known["percentile_99_5"]
            overlap = min(highest, high) - max(lowest, low)
            has_lost_negatives = lowest >= 0 and (low < -10 or known.get("min", 0) < -200)
            fits = overlap >= 0.1 * (high - low) and not has_lost_negatives
        else:
            return
        if not fits:
            raise InputError(
                f"its {self.channels[number]} values run from {lowest:g} to {highest:g}, but the model knows "
                f"what it segments by values of {low:g} to {high:g}. Give it the scan before any windowing "
                f"or rescaling. {WAY_ON}"
            )

    def _with_zero_background(self, image: Image, sample: np.ndarray) -> Image:
        """A z-score moves the background too. Moving it back changes nothing else that the model sees."""
        corners = sample[:, 0, 0, 0]
        is_flat = (sample == corners[:, None, None, None]).mean(axis=(1, 2, 3)) > LEAST_BACKGROUND
        shifts = corners * is_flat * [kind in SCALED_BY_CASE for kind in self.normalisations]
        return replace(image, voxels=image.voxels - shifts[:, None, None, None]) if shifts.any() else image

    def _check_masked(self, image: Image) -> None:
        is_inside = np.asarray(_sample(image).any(axis=0))
        others = ((1, 2), (0, 2), (0, 1))
        spans = [np.ptp(np.flatnonzero(is_inside.any(axis=axes))) + 1 for axes in others if is_inside.any()]
        volume = np.prod(np.divide(spans or 0, is_inside.shape) * image.shape) * image.voxel_size
        has_background = 1 - is_inside.mean() > LEAST_BACKGROUND
        if has_background and volume <= self._largest_box():
            return
        if not has_background and len(self.box_volumes) and volume <= self.box_volumes.max():
            return
        found = "has no such background"
        if has_background:
            found = (
                f"spans {volume / 1000:,.0f} mL, and theirs at most {self.box_volumes.max() / 1000:,.0f} mL"
            )
        raise InputError(
            f"the model was trained on masked scans, such as skull-stripped ones, with 0 all around. This "
            f"one {found}. Mask it as those were. {WAY_ON}"
        )

    def _largest_box(self) -> float:
        if not len(self.box_volumes):
            return np.inf
        logs = np.log(self.box_volumes)
        by_spread = np.exp(logs.mean() + DEVIATIONS * logs.std())
        return max(
            TIMES_LARGEST * self.box_volumes.max(), TIMES_MEDIAN * np.median(self.box_volumes), by_spread
        )


def _sample(image: Image) -> np.ndarray:
    axes = 2 if image.is_2d else 3
    step = max(1, int((image.voxels[0].size / SAMPLED_VOXELS) ** (1 / axes)))
    return image.voxels[:, ::step, ::step, ::step]


def commonest_first(orientations: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(name for name, _ in Counter(filter(None, orientations)).most_common())


def training_orientations(run: RunFolder) -> tuple[str, ...]:
    """Empty if nothing tells. A validation's files have the geometry of the dataset's scans."""
    if run.plans.get("image_reader_writer", "").endswith("WithReorient"):
        return ("RAS",)
    if "orientations" in run.notes:
        return tuple(run.notes["orientations"])
    paths = [path for fold in (*map(str, run.folds), "all") for path in run.validation_files(fold).values()]
    paths = paths or sorted(run.dataset_folder("nnUNet_raw").glob("imagesTr/[!.]*_0000.*"))
    return commonest_first(map(stored_orientation, paths[:: len(paths) // SAMPLED_HEADERS + 1]))
