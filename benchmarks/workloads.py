"""The work that `speed.py` times. Each runs in a process of its own, so none warms or tunes another."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from benchmarks.fixtures import SIZES, make_trainer
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.devices import reuse_freed_memory
from nnunet_axial.inference.models import Model
from nnunet_axial.inference.speedups import sped_up
from nnunet_axial.networks import aabts, folding, lgmsu
from nnunet_axial.recipes.variants import VARIANTS
from nnunet_axial.training.losses import SegmentationLoss
from nnunet_axial.training.optimisers import make_optimizer

SLICE = (240, 240)


def timed(
    work: Callable, repeats: int, warm_ups: int = 1, calls: int = 1, clock=time.perf_counter
) -> list[float]:
    """Seconds for one call, `repeats` times."""
    for _ in range(warm_ups):
        work()
    seconds = []
    for _ in range(repeats):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = clock()
        for _ in range(calls):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append((clock() - start) / calls)
    return seconds


def without_channels_last(network: torch.nn.Module) -> None:
    network.to(memory_format=torch.contiguous_format)
    for module in (aabts, folding, lgmsu):
        mock.patch.object(module, "channels_last", torch.Tensor.contiguous).start()


def forward(device: str, size: str, variant: str) -> list[float]:
    trainer = make_trainer(SIZES[size], variant, device)
    trainer.initialize()
    trainer.set_deep_supervision_enabled(False)
    image = torch.randn(1, 4, *trainer.configuration_manager.patch_size, device=device)
    with torch.inference_mode(), torch.autocast("cuda", enabled=device == "cuda"):
        return timed(lambda: trainer.network.eval()(image), 3)


def step(device: str, size: str, variant: str, channels_last: bool = True, **settings) -> list[float]:
    """With its data loading, once the workers' head start is used up."""
    trainer = make_trainer(SIZES[size], variant, device)
    if settings:
        trainer.recipe = trainer.recipe.model_copy(update=settings)
        trainer.configuration_manager.configuration["recipe"] |= settings
    trainer.on_train_start()
    if not channels_last:
        without_channels_last(trainer.network)
    waited = []

    def work() -> None:
        start = time.perf_counter()
        batch = next(trainer.dataloader_train)
        waited.append(time.perf_counter() - start)
        trainer.train_step(batch)

    warm_ups, calls = (20, 10) if device == "cuda" else (2, 3) if size == "small" else (1, 1)
    seconds = timed(work, 3, warm_ups, calls)
    print(f"waited {sum(waited[warm_ups:]) / sum(seconds) / calls:.0%} for data", file=sys.stderr)
    return seconds


def loader(device: str, size: str, variant: str) -> list[float]:
    """CPU time a sample."""
    os.environ["nnUNet_n_proc_DA"] = "0"
    torch.set_num_threads(1)
    trainer = make_trainer(SIZES[size], variant, "cpu")
    trainer.initialize()
    batches = trainer.get_dataloaders()[0]
    return [
        s / trainer.batch_size for s in timed(lambda: next(batches), 3, calls=12, clock=time.process_time)
    ]


def flat_network(device: str, variant: str, is_plain: bool, training: bool):
    recipe = VARIANTS[variant].recipe.model_copy(update={"precision": "fp32"} if is_plain else {})
    network = build_network(recipe, {"patch_size": SLICE}, 4, 1, training).to(device).train(training)
    if is_plain:
        without_channels_last(network)
    else:
        reuse_freed_memory()
    return network, recipe


@torch.inference_mode()
def flat_forward(device: str, variant: str, batch: int) -> list[float]:
    network, images = (
        flat_network(device, variant, False, False)[0],
        torch.randn(batch, 4, *SLICE, device=device),
    )
    return timed(lambda: network(images), 7, 2, 8 // batch)


def flat_step(device: str, is_plain: bool) -> list[float]:
    network, recipe = flat_network(device, "lgmsu", is_plain, True)
    optimizer = make_optimizer(recipe, network)
    loss = SegmentationLoss(recipe.loss, (0, 0.25, 0.25, 0.25, 0.25), 1, True)
    images = torch.randn(4, 4, *SLICE, device=device)

    def work() -> None:
        optimizer.zero_grad()
        loss(network(images), (images[:, :1] > 1).float()).backward()
        optimizer.step()

    return timed(work, 3)


@torch.inference_mode()
def flat_volume(device: str, precision: str | None) -> list[float]:
    """With no `precision`, by nnU-Net's predictor."""
    network = flat_network(device, "lgmsu", not precision and device == "cpu", False)[0].requires_grad_(False)
    volume, patch_size = torch.randn(4, 140 if device == "cuda" else 12, 170, 140), (192, 160)
    if precision:
        configuration = SimpleNamespace(patch_size=patch_size)
        model = Model(None, configuration, {}, None, [network], (), torch.device(device))
        return timed(partial(sped_up(model, precision, fast=False).predict_logits, volume), 3)
    stock = nnUNetPredictor(use_mirroring=False, device=torch.device(device), allow_tqdm=False)
    stock.network, stock.label_manager = network, SimpleNamespace(num_segmentation_heads=1)
    stock.configuration_manager = SimpleNamespace(patch_size=patch_size)
    return timed(lambda: stock.predict_sliding_window_return_logits(volume), 3)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    measured = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
    print("\nRESULT", json.dumps([measured, gpu_bytes]), flush=True)
