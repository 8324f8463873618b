"""What the GPU path moves, keeps and waits for, counted without a GPU: `python -m benchmarks.counts`.

These are counts, not speed.
"""

import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_axial.data.images import Image
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.inference.models import Model
from nnunet_axial.networks.acceleration import channels_last, use_channels_last
from nnunet_axial.recipes.plans import plain_configuration
from nnunet_axial.recipes.variants import VARIANTS
from nnunet_axial.training.augmentation import BatchMaker
from nnunet_axial.training.footprint import Task, step_footprint, stock_loss
from nnunet_axial.training.geometry import WarpDrawer
from nnunet_axial.training.losses import SegmentationLoss
from nnunet_axial.training.optimisers import make_optimizer
from nnunet_axial.training.samples import Batches
from nnunet_axial.training.simulation import simulated
from nnunet_axial.training.tuned_trainer import TunedTrainer
from tests.tiny import make_plans

aten = torch.ops.aten
META = torch.device("meta")
PAPER = plain_configuration(128, (32, 64, 128, 256, 320, 320))
SMALL = plain_configuration(16, (8, 16, 16))
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "inner": 3}


def recipe_of(variant: str, **changes):
    return VARIANTS[variant].recipe.model_copy(update=changes)


def forward_bytes(variant: str, tuned: bool = True) -> int:
    """`tuned` puts a stock network under our predictor, whose tiles arrive channels-last."""
    recipe = recipe_of(variant) if variant == "nnunet" else recipe_of(variant, precision="fp16")
    with simulated(on_accelerator=True) as counts, torch.no_grad():
        network, image = build_network(recipe, PAPER, 4, 3, False), torch.empty(1, 4, *PAPER["patch_size"])
        if tuned:
            network, image = use_channels_last(network), channels_last(image)
        counts.restart()
        with torch.autocast("cpu", torch.float16):
            network(image)
    return counts.moved_bytes


@cache
def step(variant: str, **changes):
    return step_footprint(Task(recipe_of(variant, **changes), PAPER, 4, 3, True), on_gpu=True)


def kept_by_loss(is_ours: bool, classes: int = 105) -> int:
    """For the backward pass, with its reference and without the logits. Measured on real tensors."""
    outputs = [torch.randn(2, classes, *[32 >> level] * 3, requires_grad=True) for level in range(4)]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if is_ours:
            loss = SegmentationLoss("dice-bce", [1] * 4, classes, False)(
                outputs, keep(torch.zeros(outputs[0].shape))
            )
        else:
            loss = stock_loss(outputs, has_regions=False)
    assert loss.requires_grad
    logits = {output.untyped_storage().data_ptr() for output in outputs}
    return sum(size for address, size in kept.items() if address not in logits)


class Waits(TorchDispatchMode):
    """Stands in for a card with the meta device, and lists where the host would wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, source = kwargs or {}, args[0] if args else None
        if func.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # whole only in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        is_on_card = isinstance(source, torch.Tensor) and source.is_meta
        if func is aten._local_scalar_dense.default and is_on_card:
            return self._wait(1)
        if func is aten._to_copy.default and (target := kwargs.get("device")) and target != source.device:
            if is_on_card:
                return self._wait(torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype))
            if not kwargs.get("non_blocking"):
                self._wait(None)
        if func is aten.copy_.default and is_on_card != args[1].is_meta:
            is_queued = is_on_card and (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            return source if is_queued else self._wait(source)
        if (
            func is aten.index.Tensor
            and is_on_card
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        ):
            return self._wait(source.new_empty(1))
        return func(*args, **kwargs)

    def _wait(self, answer):
        caller = next(frame for frame in reversed(traceback.extract_stack()[:-1]) if not _is_plumbing(frame))
        self.places.append(f"{Path(caller.filename).name}: {caller.name}")
        return answer


def _is_plumbing(frame: traceback.FrameSummary) -> bool:
    return frame.filename == __file__ or Path(frame.filename).is_relative_to(Path(torch.__file__).parent)


def waits_in(work: Callable[[], object], repeats: int = 1) -> list[str]:
    """Once it is warm."""
    with Waits() as waits:
        work()
        waits.places.clear()
        for _ in range(repeats):
            work()
    return waits.places


class NoiseCases:
    identifiers = ("a",)

    def load_case(self, name):
        image = np.random.default_rng(0).normal(size=(4, 24, 24, 24)).astype(np.float32)
        return image, (image[:1] > 1).astype(np.int8), None, {"class_locations": {}}


def step_waits(variant: str, steps: int = 1) -> list[str]:
    """With augmentation. A gradient scaler adds one for an optimiser that cannot skip a step by itself."""
    recipe, patch = recipe_of(variant), SMALL["patch_size"]
    network = build_network(recipe, SMALL, 4, 3, True)
    is_stock = variant == "nnunet"
    optimizer = torch.optim.SGD(network.parameters()) if is_stock else make_optimizer(recipe, network)
    scaler_waits = [] if getattr(optimizer, "_step_supports_amp_scaling", False) else ["the gradient scaler"]
    network.to(META)
    idle = torch.optim.SGD(network.parameters())  # a fused one refuses the meta device
    trainer = SimpleNamespace(network=network, optimizer=idle, grad_scaler=None, device=META)
    if is_stock:
        trainer.loss = lambda outputs, target: stock_loss(outputs, True)
        batch = {"data": torch.zeros(2, 4, *patch), "target": []}
        return waits_in(partial(nnUNetTrainer.train_step, trainer, batch), steps) + scaler_waits * steps
    labels = LabelManager(REGIONS, [1, 2, 3])
    drawer = WarpDrawer(recipe.augmentation, patch, (-0.5, 0.5), False)
    batches = map(Batches(NoiseCases(), patch, [0], range(2), 0, None, drawer).__getitem__, range(steps + 1))
    trainer.make_training_batch = BatchMaker(recipe.augmentation, patch, False, [True] * 4, labels, META)
    trainer.loss = SegmentationLoss("dice-bce", [1, 0.5], 3, True)
    trainer._forward = partial(TunedTrainer._forward, trainer)
    trainer.lr_scheduler = SimpleNamespace(before_update=lambda: None)
    return waits_in(lambda: TunedTrainer.train_step(trainer, next(batches)), steps) + scaler_waits * steps


def prediction_waits(is_ours: bool, length: int = 32) -> list[str]:
    """For one case that must be resampled, with two folds. A `length` of 32 gives 27 tiles."""
    plans, dataset_json = PlansManager(make_plans("")), {"labels": REGIONS, "regions_class_order": [1, 2, 3]}
    configuration, labels = plans.get_configuration("3d_fullres"), plans.get_label_manager(dataset_json)
    network = build_network(recipe_of("nnunet"), SMALL, 4, 3, False).to(META).eval()
    model = Model(plans, configuration, dataset_json, labels, [network] * 2, (), META)
    prepared = model.prepare(Image(np.ones((4, *[length * 2] * 3), np.float32), (0.5, 0.5, 0.5)))
    if is_ours:
        return waits_in(lambda: model.restore_labels(model.compute(prepared)))
    stock = nnUNetPredictor(use_mirroring=False)
    stock.network, stock.list_of_parameters = network, [network.state_dict()] * 2
    stock.configuration_manager, stock.label_manager = configuration, labels
    stock.device, stock.perform_everything_on_device, stock.allow_tqdm = META, True, False

    def predict() -> None:
        logits = stock.predict_logits_from_preprocessed_data(prepared.data)
        convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, plans, configuration, labels, prepared.properties
        )

    with mock.patch("torch.any", lambda values: not values.sum().item()):  # the stand-in answers 1 to all
        return waits_in(predict)


def main() -> None:
    def sizes(title: str, theirs: int, ours: int, unit: str = "GiB") -> None:
        scale = {"GiB": 2**30, "MiB": 2**20}[unit]
        print(f"| {title} | {theirs / scale:.1f} {unit} | {ours / scale:.1f} {unit} | {ours / theirs:.2f}x |")

    def waits(title: str, theirs: list[str], ours: list[str]) -> None:
        listed = [
            f"{len(places)} ({'; '.join(dict.fromkeys(places))})" if places else "0"
            for places in (theirs, ours)
        ]
        print(f"| {title} | {' | '.join(listed)} | |")

    print("| Count | nnU-Net | Ours | Ratio |\n|---|---|---|---|")
    stock_forward, stock_step = forward_bytes("nnunet", tuned=False), step("nnunet")
    sizes("Bytes moved in a forward pass of AABTS-Net", stock_forward, forward_bytes("aabts"))
    sizes("The same for a stock model under our predictor", stock_forward, forward_bytes("nnunet"))
    for variant in ("aabts", "aabts-quick"):
        ours = step(variant)
        sizes(f"Bytes moved in a step of `{variant}`", stock_step.moved_bytes, ours.moved_bytes)
        sizes("Its peak memory", stock_step.peak_bytes, ours.peak_bytes)
    recomputing = step("aabts", activation_checkpointing=True)
    sizes("Peak memory of `aabts` with checkpointing", stock_step.peak_bytes, recomputing.peak_bytes)
    sizes("Memory that the loss keeps, 105 classes, 2 x 32³", kept_by_loss(False), kept_by_loss(True), "MiB")
    for variant in ("aabts", "aabts-quick", "aabts-nnunet"):
        waits(f"Waits in a step of `{variant}`", step_waits("nnunet"), step_waits(variant))
    waits("Waits in a prediction with two folds", prediction_waits(False), prediction_waits(True))


if __name__ == "__main__":
    main()
