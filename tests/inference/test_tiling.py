from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_axial.inference.screening import predict_fast
from nnunet_axial.inference.tiling import Tiling
from nnunet_axial.inference.windows import window_size
from tests.tiny import CPU

AXES = (0, 1, 2)


@given(
    st.lists(st.integers(3, 22), min_size=3, max_size=3),
    st.sampled_from([(8, 12, 8), (12, 8)]),
    st.booleans(),
)
def test_tiling_equals_nnunets(shape, patch_size, mirrors):
    torch.manual_seed(0)
    network = (torch.nn.Conv3d if len(patch_size) == 3 else torch.nn.Conv2d)(2, 3, 3, padding=1)
    volume, axes = torch.randn(2, *shape), AXES[: len(patch_size)] if mirrors else ()
    stock = nnUNetPredictor(device=CPU, allow_tqdm=False)
    stock.network, stock.allowed_mirroring_axes = network, axes or None
    stock.configuration_manager = SimpleNamespace(patch_size=patch_size)
    stock.label_manager = SimpleNamespace(num_segmentation_heads=3)
    with torch.no_grad():
        tiling = Tiling(volume, [network], patch_size, axes, CPU)
        error = (tiling.predict() - stock.predict_sliding_window_return_logits(volume)).abs()
    # Stock blends in half precision, which runs out of digits in the volume's corners.
    assert error[:, tiling.total_weight[tiling.unpadded] > 1e-4].max() < 0.01


class LopsidedNetwork:
    """Finds bright voxels, with a bias that only mirroring removes."""

    def __init__(self):
        self.shapes = []

    @property
    def voxels(self):
        return sum(map(np.prod, self.shapes))

    def __call__(self, batch):
        self.shapes += [tuple(batch.shape[2:])] * len(batch)
        return 8 * (batch - 0.5) + 2 * (batch.roll(1, -1) - batch.roll(-1, -1))


def with_balls(balls, shape=(48, 48, 48)):
    volume = torch.zeros(1, *shape)
    for centre, radius in balls:
        distance = np.linalg.norm(np.indices(shape).T - centre, axis=-1).T
        volume[0] += torch.from_numpy(np.clip(0.5 + (radius - distance) / 2, 0, 1))
    return volume


MANY = [(centre, 1.5) for centre in product((6, 18, 30, 42), repeat=3)]


@pytest.mark.parametrize(
    "lesions",
    [[((8, 8, 8), 4), ((40, 38, 40), 5)], [((30, 9, 20), 1)], [((24, 24, 24), 13)], MANY, []],
    ids=["two distant", "tiny", "larger than a patch", "many", "none"],
)
@pytest.mark.parametrize("folds", [1, 3])
def test_fast_finds_what_the_full_computation_finds(lesions, folds):
    networks = [LopsidedNetwork() for _ in range(folds)]
    tiling = Tiling(with_balls(lesions), networks, (16, 16, 16), AXES, CPU)
    fast = predict_fast(tiling, torch.sigmoid, (4, 4, 4)) > 0
    looked_again = [(16, 16, 16) in network.shapes for network in networks]
    full = tiling.predict() > 0
    unmirrored = Tiling(tiling.volume, networks, (16, 16, 16), (), CPU).predict() > 0
    assert all(fast[0, *centre] for centre, _ in lesions)
    assert (fast != full).sum() <= 0.8 * (unmirrored != full).sum() + bool(lesions)
    assert sum(looked_again) >= (folds + 1) // 2 if lesions else not any(looked_again)


@given(
    st.lists(st.integers(3, 40), min_size=3, max_size=3),
    st.sampled_from([(8, 16, 8), (16, 8)]),
    st.sampled_from([None, 2, 8]),
    st.integers(1, 3),
)
def test_fast_sees_every_voxel_for_no_more_than_unmirrored_tiles_cost(shape, patch_size, step, folds):
    """Noise is in doubt everywhere, as organs are that fill the volume."""
    torch.manual_seed(0)
    volume, shapes = torch.randn(1, *shape), []

    def network(batch):
        shapes.extend([batch.shape[2:]] * len(batch))
        return batch

    tiling = Tiling(volume, [network] * folds, patch_size, AXES[: len(patch_size)], CPU)
    steps = step and (step,) * len(patch_size)
    torch.testing.assert_close(predict_fast(tiling, torch.sigmoid, steps), volume)
    assert sum(map(np.prod, shapes)) <= folds * len(tiling.tiles) * np.prod(patch_size)
    assert not np.mod(shapes, step).any() if step else set(shapes) == {patch_size}


@pytest.mark.parametrize(("logit", "is_kept"), [(0.5, True), (-0.5, False)])
def test_a_further_look_cannot_erase_a_lesion_that_the_first_found(logit, is_kept):
    def network(batch):
        is_first_look = batch.shape[2:] != (16, 16, 16)
        return torch.where(batch > 0.5, float(logit), -9.0) if is_first_look else torch.full_like(batch, -9)

    volume = with_balls([((9, 30, 9), 2)], (22, 40, 22))
    found = predict_fast(Tiling(volume, [network], (16, 16, 16), AXES, CPU), torch.sigmoid, (2, 2, 2))
    assert torch.equal(found > 0, (volume > 0.5) & is_kept)


def test_a_lesion_is_kept_even_beside_one_that_survives():
    def network(batch):
        is_seen = batch > (0.5 if batch.shape[2:] != (16, 16, 16) else 1.5)
        return torch.where(is_seen, 2.0, torch.where(batch > 0, -1.0, -9.0)) - 8 * (~is_seen & (batch > 0.5))

    volume = torch.zeros(1, 22, 40, 22)
    volume[0, 9, 20:27, 9] = torch.tensor([2, 2, 0.2, 0.2, 0.2, 1, 1])  # a suspect bridge joins the two
    found = predict_fast(Tiling(volume, [network], (16, 16, 16), AXES, CPU), torch.sigmoid, (2, 2, 2))
    assert torch.equal(found > 0, volume > 0.5)


def test_a_window_grows_only_as_far_as_memory_allows():
    sizes = [window_size((280,) * 3, (patch,) * 3, (16,) * 3) for patch in (128, 192, 224)]
    assert sizes == [(160,) * 3, (192,) * 3, (224,) * 3]


def test_fast_falls_back_on_patches_where_a_window_does_not_fit():
    def network(batch):
        if batch.shape[2:] != (16, 16, 16):
            raise torch.OutOfMemoryError
        return batch

    volume = with_balls([((9, 9, 9), 4)], (22, 40, 22))
    tiling = Tiling(volume, [network], (16, 16, 16), AXES, CPU)
    torch.testing.assert_close(predict_fast(tiling, torch.sigmoid, (2, 2, 2)), volume)


def test_many_logits_are_blended_in_half_precision_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    tiling = Tiling(torch.randn(1, 20, 18, 19), [LopsidedNetwork()] * 2, (8, 8, 8), AXES, CPU)
    exact, exact_fast = tiling.predict(), predict_fast(tiling, torch.sigmoid)
    monkeypatch.setattr("nnunet_axial.inference.tiling.MOST_FLOAT32_LOGITS", 0)
    assert tiling.predict().dtype == torch.float16
    torch.testing.assert_close(tiling.predict().float(), exact, rtol=5e-3, atol=5e-3)
    fast = predict_fast(tiling, lambda logits: logits.float().sigmoid())
    torch.testing.assert_close(fast.float(), exact_fast, rtol=5e-3, atol=2e-2)
