"""The GPU path on simulated tensors. These are counts, not timings."""

import numpy as np
import pytest
import torch

from benchmarks import counts
from nnunet_axial.training.simulation import simulated


def test_the_simulation_counts_what_can_be_counted_by_hand():
    with simulated(on_accelerator=True) as counted:
        first, second = torch.empty(1000), torch.empty(1000)
        total = (first + second).view(10, 100)
        del first, second
    assert (counted.moved_bytes, counted.peak_bytes, counted.live_bytes) == (12_000, 12_000, total.nbytes)


def test_every_kind_of_wait_is_seen():
    def work():
        on_card = torch.ones(3).to(counts.META)
        on_card.sum().item()
        on_card.cpu()
        torch.ones(3).to(counts.META, non_blocking=True)

    assert len(counts.waits_in(work)) == len(counts.waits_in(torch.inference_mode()(work))) == 3


@pytest.mark.parametrize(("variant", "most"), [("aabts", 1.5), ("nnunet", 1.01)])
def test_a_forward_pass_moves_little_more_than_stocks(variant, most):
    assert counts.forward_bytes(variant) <= most * counts.forward_bytes("nnunet", tuned=False)


@pytest.mark.parametrize("variant", ["aabts", "aabts-quick"])
def test_a_step_moves_and_keeps_little_more_than_stocks(variant):
    ours, stock = counts.step(variant), counts.step("nnunet")
    assert ours.moved_bytes <= 1.6 * stock.moved_bytes
    assert ours.peak_bytes <= 1.4 * stock.peak_bytes


def test_the_loss_keeps_no_more_than_stocks():
    assert counts.kept_by_loss(is_ours=True) <= 1.1 * counts.kept_by_loss(is_ours=False)


def test_a_step_never_waits_for_the_device():
    assert counts.step_waits("aabts", steps=3) == []


def test_nnunets_augmentation_never_waits_for_the_device(monkeypatch):
    np.random.seed(0)
    torch.manual_seed(0)
    always = lambda self, **data: {"apply_transform": True}  # noqa: E731
    monkeypatch.setattr("batchgeneratorsv2.transforms.utils.random.RandomTransform.get_parameters", always)
    assert set(counts.step_waits("aabts-nnunet", steps=2)) == {"the gradient scaler"}


def test_a_prediction_waits_for_the_case_and_not_for_each_tile():
    assert counts.prediction_waits(True, length=32) == counts.prediction_waits(True, length=16)
