from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.ndimage import gaussian_filter, map_coordinates, zoom

from nnunet_axial.training.augmentation import BatchMaker, Blur, Noise, gamma
from nnunet_axial.training.geometry import Warp, WarpDrawer, elastic_field, rotation
from nnunet_axial.training.resampling import resample
from nnunet_axial.training.samples import Batches, load_batches
from tests.tiny import CPU

LABELS = LabelManager({"background": 0, "whole": [1, 2], "core": [2]}, [1, 2])


class Cases:
    """Channel 0 is smooth noise, whose levels are the labels. The rest hold each voxel's place plus 1."""

    identifiers = ("a", "b")

    def __init__(self, shape=(40, 44, 36), voxel=(20, 22, 18)):
        smooth = gaussian_filter(np.random.default_rng(0).normal(size=shape), 3)
        self.image = np.stack([smooth / smooth.std(), *np.indices(shape) + 1]).astype(np.float32)
        self.labels = np.digitize(self.image[:1], (0, 1)).astype(np.int8)
        self.properties = {"class_locations": {(1, 2): np.array([[0, *voxel]]), 2: []}}

    def load_case(self, name):
        return self.image, self.labels, None, self.properties


def batches(patch_size, cases=None, warp=None, share=1.0, **options):
    drawer = warp if isinstance(warp, WarpDrawer | None) else lambda random: warp
    return Batches(cases or Cases(), patch_size, [0], range(2), share, None, drawer, **options)


def patch_of(patch_size, warp):
    return resample(batches(patch_size, warp=warp)[0][0], patch_size, CPU)


@given(st.floats(-0.6, 0.6), st.floats(0.65, 1.6), st.sampled_from([(16, 20, 12), (32, 40, 32), (16, 24)]))
def test_rotation_and_scaling_equal_batchgenerators_on_the_whole_scan(angle, scale, patch_size):
    cases, axes = Cases(), len(patch_size)
    theirs = SpatialTransform(
        patch_size, 0, False, p_rotation=1, rotation=angle, p_scaling=1, scaling=scale,
        border_mode_seg="constant", padding_value_seg=-1,
    )  # fmt: skip
    image, labels = (torch.tensor(a if axes == 3 else a[:, 20]) for a in (cases.image, cases.labels))
    expected = theirs(image=image, segmentation=labels.short())
    image, labels = patch_of(patch_size, Warp(rotation(np.full(3, angle), axes) * scale))
    torch.testing.assert_close(image, expected["image"], rtol=0, atol=1e-3)
    assert (labels != expected["segmentation"]).float().mean() < 0.01  # ties


def test_rotation_scaling_deformation_and_mirroring_are_one_resampling():
    patch_size = (16, 16, 16)
    field = elastic_field(np.random.default_rng(0), patch_size, 4, 150)
    matrix = rotation(np.array([0.3, -0.2, 0.5]), 3) * (1.6, -0.7, 1.2)
    places = np.tensordot(matrix, np.indices(patch_size) - 7.5, 1) + zoom(field, (1, 2, 2, 2), order=1)
    places += np.array([19.5, 21.5, 17.5])[:, None, None, None]
    expected = map_coordinates(Cases().image[0], places, order=1, mode="grid-constant")
    assert np.abs(field).max() > 2
    np.testing.assert_allclose(patch_of(patch_size, Warp(matrix, field))[0][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "matrix", [[[0, 1], [-1, 0]], [[0, -1], [1, 0]], [[-1, 0], [0, 1]], [[0, 1], [1, 0]]]
)
def test_turns_and_flips_equal_their_resampling(matrix):
    exact, resampled = (patch_of((8, 12), Warp(np.array(matrix) * nudge)) for nudge in (1.0, 1 + 1e-7))
    torch.testing.assert_close(exact, resampled, rtol=0, atol=1e-3)


@given(
    st.integers(0, 999), st.sampled_from([("aabts", (16, 16, 24)), ("aabts", (24, 16)), ("lgmsu", (24, 16))])
)
def test_image_and_labels_stay_aligned(step, case):
    name, patch_size = case
    source = batches(patch_size, warp=WarpDrawer(name, patch_size, (-0.5, 0.5), False), share=0.5)
    for sample in source[step]:
        image, labels = resample(sample, patch_size, CPU)
        agrees = torch.bucketize(image[0], torch.tensor([0.0, 1.0])) == labels[0]
        assert agrees[labels[0] >= 0].float().mean() > 0.85


def test_each_of_the_papers_warps_has_probability_three_tenths():
    drawer, random = WarpDrawer("aabts", (8, 8, 8), (-0.5, 0.5), False), np.random.default_rng(0)
    warps = [drawer(random) for _ in range(1500)]
    scales = np.array([np.linalg.norm(warp.matrix, axis=0) for warp in warps])
    rotated = [np.count_nonzero(warp.matrix) > 3 for warp in warps]
    for happened in (rotated, scales.std(1) > 1e-6, [warp.field is not None for warp in warps]):
        assert np.mean(happened) == pytest.approx(0.3, abs=0.04)
    assert (scales.min(), scales.max()) == pytest.approx((0.65, 1.6), abs=0.01)


def test_thick_slices_are_warped_in_their_plane_only():
    drawer, random = WarpDrawer("aabts", (4, 16, 16), (-3, 3), True), np.random.default_rng(0)
    for warp in (drawer(random) for _ in range(50)):
        assert np.abs(warp.matrix[0]).tolist() == [1, 0, 0]
        assert warp.field is None or not warp.field[0].any()


def test_the_coarse_elastic_field_is_as_strong_as_a_full_one():
    random = np.random.default_rng(0)
    full = gaussian_filter(random.uniform(-1, 1, (900, 900)), 10, mode="constant") * 200
    assert elastic_field(random, (900, 900), 10, 200).std() == pytest.approx(full.std(), rel=0.1)


def test_gamma_is_batchgenerators():
    image = torch.randn(2, 8, 8)
    expected = GammaTransform(1.4, 0, False, 1, 1)(image=image.clone())["image"]
    torch.testing.assert_close(gamma(1.4, True)(image=image)["image"], expected)


@pytest.mark.parametrize("shape", [(4, 12, 14, 9), (2, 20, 17)])
def test_the_blur_is_batchgenerators(shape):
    image, stock = torch.randn(shape), GaussianBlurTransform((0.5, 1), p_per_channel=1, benchmark=False)
    drawn = stock.get_parameters(image=image)
    expected = stock._apply_to_image(image.clone(), **drawn)
    torch.testing.assert_close(Blur(stock)._apply_to_image(image, **drawn), expected)


def test_the_noise_is_as_strong_as_batchgenerators():
    torch.manual_seed(0)
    stock = GaussianNoiseTransform(0.07, synchronize_channels=True)
    ours, theirs = (each(image=torch.zeros(3, 99, 99))["image"].std((1, 2)) for each in (Noise(stock), stock))
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0)


@pytest.mark.parametrize("voxel", [(1, 40, 2), (5, 5, 30)])
def test_patches_lie_where_nnunet_puts_them(voxel):
    cases, patch_size = Cases((8, 44, 36), voxel), (12, 40, 32)
    stock = nnUNetDataLoader(cases, 2, patch_size, patch_size, LABELS, 0.33)
    np.random.seed(0)
    source = batches(patch_size, cases, share=0.33)
    for place, is_foreground in enumerate((False, True)):
        boxes = (
            stock.get_bbox((8, 44, 36), is_foreground, cases.properties["class_locations"])
            for _ in range(400)
        )
        middles = {tuple(source[step][place].image[1:, 6, 20, 16].int().tolist()) for step in range(400)}
        assert middles == {tuple(np.add(lower, (7, 21, 17)).tolist()) for lower, _ in boxes}


def test_a_pass_visits_every_slice_once_over_all_ranks():
    first = replace(batches((44, 36), every_slice=True), places_in_batch=range(0, 4, 2))
    ranks = (first, replace(first, places_in_batch=range(1, 4, 2)))
    steps = range(first.steps_per_pass)
    depths = Counter(int(s.image[1, 0, 0]) for rank in ranks for step in steps for s in rank[step])
    assert depths == dict.fromkeys(range(1, 41), 2)  # two cases


def test_workers_ranks_and_resumes_draw_different_numbers():
    source = batches((8, 8, 8), share=0)

    def corners(source, steps, workers):
        loaded = load_batches(source, steps, workers, False)
        return [tuple(sample.image[1:, 0, 0, 0].tolist()) for batch in loaded for sample in batch]

    with_workers = corners(source, range(6), 2)
    assert with_workers == corners(source, range(3), 0) + corners(source, range(3, 6), 0)
    by_rank = [corners(replace(source, places_in_batch=range(r, 2, 2)), range(6), 0) for r in (0, 1)]
    assert (by_rank[0], by_rank[1]) == (with_workers[::2], with_workers[1::2])
    assert len(set(with_workers)) == 12


@pytest.mark.parametrize(("name", "patch_size"), [("aabts", (8, 8, 8)), ("lgmsu", (8, 8))])
def test_the_pipeline_never_reads_back_from_the_device(name, patch_size):
    source = batches(patch_size, warp=WarpDrawer(name, patch_size, (-1, 1), False))
    make = BatchMaker(name, patch_size, False, [True] * 4, LABELS, torch.device("meta"))
    for step in range(8):
        batch = make(source[step])
        assert batch.image.is_meta and batch.target.shape == (2, 2, *patch_size)


def test_targets_are_regions_and_the_outside_stays_zero():
    make, source = BatchMaker("aabts", (48, 48, 48), False, [True] * 4, LABELS, CPU), batches((48, 48, 48))
    for step in range(6):
        labels, batch = source[step][0].labels[0], make(source[step])
        assert torch.equal(batch.target[0].bool(), torch.stack([labels > 0, labels == 2]))
        assert (labels < 0).any() and not batch.image[0][:, labels < 0].any()


@pytest.mark.parametrize(("name", "patch_size"), [("none", (8, 8, 8)), ("lgmsu", (8, 8))])
def test_only_the_allowed_axes_are_mirrored(name, patch_size):
    draw, random = WarpDrawer(name, patch_size, (0, 0), False, mirror_axes=(0,)), np.random.default_rng(0)
    diagonals = {tuple(np.diag(draw(random).matrix)) for _ in range(60)}
    assert diagonals == {(sign, *[1] * (len(patch_size) - 1)) for sign in (-1, 1)}


def test_many_labels_are_interpolated_as_each_would_be_alone():
    cases = Cases()
    cases.labels = (np.digitize(cases.image[:1], np.linspace(-2, 2, 29)) * 20).astype(np.int16)
    sample = batches((16, 16, 16), cases, Warp(rotation(np.full(3, 0.3), 3)))[0][0]
    indicators = torch.cat([sample.labels == value for value in sample.values]).float()
    shares = resample(sample._replace(image=indicators), (16, 16, 16), CPU)[0]
    expected = torch.tensor(sample.values)[shares.argmax(0)]
    assert len(sample.values) > 16 and torch.equal(resample(sample, (16, 16, 16), CPU)[1][0].long(), expected)
