"""A training step and a prediction on made-up data, to check and time a device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import Tensor, nn

from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.devices import tuned_convolutions
from nnunet_axial.inference.models import run_network
from nnunet_axial.inference.tiling import Tiling
from nnunet_axial.recipes.plans import plain_configuration
from nnunet_axial.recipes.settings import AabtsRecipe, StockRecipe
from nnunet_axial.training.footprint import stock_loss
from nnunet_axial.training.losses import SegmentationLoss

CHANNELS, REGIONS = 4, 3
CPU = torch.device("cpu")
LOSS_SCALE = 1024  # as a gradient scaler would, so that float16 keeps small gradients
HEAD_WEIGHTS = (1, 0.5, 0.25, 0.125)


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradient: Tensor
    probabilities: Tensor


@dataclass(frozen=True)
class Agreement:
    loss_error: float  # relative
    gradient_cosine: float
    probability_error: float  # the mean

    @property
    def is_close(self) -> bool:
        return self.loss_error < 0.02 and self.gradient_cosine > 0.95 and self.probability_error < 0.01


def agreement_with_cpu(device: torch.device) -> Agreement:
    """Of a small AABTS-Net, in the precision that the device gets, with the same in float32 on the CPU."""
    found, exact = _outcome(AabtsRecipe(), device), _outcome(AabtsRecipe(precision="fp32"), CPU)
    return Agreement(
        abs(found.loss / exact.loss - 1),
        float(torch.cosine_similarity(found.gradient.double(), exact.gradient.double(), 0)),
        float((found.probabilities - exact.probabilities).abs().mean()),
    )


def _outcome(recipe: AabtsRecipe, device: torch.device) -> Outcome:
    configuration = plain_configuration(24, (16, 32, 64))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = build_network(recipe, configuration, CHANNELS, REGIONS, True).to(device)
        images, volume = torch.randn(2, CHANNELS, 24, 24, 24), torch.randn(CHANNELS, 24, 30, 24)
    loss = _our_loss(network, images.to(device))
    (loss * LOSS_SCALE).backward()
    gradient = torch.cat(
        [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
    )
    logits = _our_prediction(network, volume, configuration["patch_size"], device)
    return Outcome(loss.item(), gradient.cpu(), logits.float().sigmoid())


def _our_loss(network: nn.Module, images: Tensor) -> Tensor:
    target = (images[:, :REGIONS] > 0.5).float()
    return SegmentationLoss("dice-bce", HEAD_WEIGHTS, REGIONS, True)(network(images), target)


@torch.inference_mode()
def _our_prediction(network: Any, volume: Tensor, patch: list[int], device: torch.device) -> Tensor:
    network.eval().decoder.deep_supervision = False
    return Tiling(volume, [partial(run_network, network)], patch, (0, 1, 2), device).predict().cpu()


@dataclass(frozen=True)
class Race:
    work: str
    stock_seconds: float
    our_seconds: float


def race_against_stock(device: torch.device, length: int) -> list[Race]:
    """AABTS-Net beside nnU-Net's U-Net, both eager, on patches of this length and without a loader."""
    stages = length.bit_length() - 2
    configuration = plain_configuration(length, (32, 64, 128, 256, 320, 320)[:stages])
    patch = configuration["patch_size"]
    stock: Any = build_network(StockRecipe(), configuration, CHANNELS, REGIONS, True).to(device)
    ours = build_network(AabtsRecipe(), configuration, CHANNELS, REGIONS, True).to(device)
    images, volume = (
        torch.randn(2, CHANNELS, *patch, device=device),
        torch.randn(CHANNELS, *patch[:2], 2 * length),
    )

    def stock_step() -> None:
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = stock_loss(stock(images), has_regions=True)
        loss.backward()

    predictor = nnUNetPredictor(
        device=device, perform_everything_on_device=device.type == "cuda", allow_tqdm=False
    )
    predictor.network, predictor.allowed_mirroring_axes = stock, (0, 1, 2)
    predictor.configuration_manager = SimpleNamespace(patch_size=patch)
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=REGIONS)
    with tuned_convolutions():
        steps = _seconds(stock_step, device), _seconds(lambda: _our_loss(ours, images).backward(), device)
        stock.decoder.deep_supervision = False
        theirs = _seconds(lambda: predictor.predict_sliding_window_return_logits(volume).cpu(), device)
        own = _seconds(lambda: _our_prediction(ours, volume, patch, device), device)
    return [Race(f"Forward and backward, 2 x {length}³", *steps), Race("Three mirrored tiles", theirs, own)]


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The shortest, since the first call also tunes the convolutions."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        torch.ones((), device=device).item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
