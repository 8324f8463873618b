from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_axial.inference.screening import _views_in_turn, predict_fast
from nnunet_axial.inference.tiling import Tiling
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

    passes = 0

    def __call__(self, batch):
        self.passes += len(batch)
        return 8 * (batch - 0.5) + 2 * (batch.roll(1, -1) - batch.roll(-1, -1))


@pytest.mark.parametrize(
    "lesions",
    [[((8, 8, 8), 4), ((40, 38, 40), 5)], [((30, 9, 20), 1)], [((24, 24, 24), 13)], []],
    ids=["two distant", "tiny", "larger than a patch", "none"],
)
@pytest.mark.parametrize("folds", [1, 2])
def test_fast_finds_what_the_full_computation_finds(lesions, folds):
    volume = torch.zeros(1, 48, 48, 48)
    for centre, radius in lesions:
        distance = np.linalg.norm(np.indices((48, 48, 48)).T - centre, axis=-1).T
        volume[0] += torch.from_numpy(np.clip(0.5 + (radius - distance) / 2, 0, 1))
    network = LopsidedNetwork()
    tiling = Tiling(volume, [network] * folds, (16, 16, 16), AXES, CPU)
    fast = predict_fast(tiling, torch.sigmoid) > 0
    spent, full = network.passes, tiling.predict() > 0
    assert all(fast[0, *centre] for centre, _ in lesions)
    assert (fast != full).sum() <= 0.03 * full.sum() + 2 * bool(lesions)
    assert (spent > len(tiling.tiles)) == bool(lesions)
    assert spent < 0.4 * (network.passes - spent)


@given(st.integers(1, 6), st.integers(0, 3), st.integers(0, 20))
def test_fast_would_reach_every_view_exactly_once(folds, axes, number):
    tiling = Tiling(torch.zeros(1, 4, 4, 4), [abs] * folds, (4, 4, 4), AXES[:axes], CPU)
    assert sorted(_views_in_turn(tiling, number)) == sorted(tiling.views)


def test_many_logits_are_blended_in_half_precision_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    tiling = Tiling(torch.randn(1, 20, 18, 19), [LopsidedNetwork()] * 2, (8, 8, 8), AXES, CPU)
    exact, exact_fast = tiling.predict(), predict_fast(tiling, torch.sigmoid)
    monkeypatch.setattr("nnunet_axial.inference.tiling.MOST_FLOAT32_LOGITS", 0)
    assert tiling.predict().dtype == torch.float16
    torch.testing.assert_close(tiling.predict().float(), exact, rtol=5e-3, atol=5e-3)
    fast = predict_fast(tiling, lambda logits: logits.float().sigmoid())
    torch.testing.assert_close(fast.float(), exact_fast, rtol=5e-3, atol=2e-2)
