"""The training step that both of our networks share, with augmentation on the training device."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, ClassVar

import torch
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import Tensor, distributed, nn

from nnunet_axial.inference.devices import reuse_freed_memory
from nnunet_axial.networks.acceleration import compute_dtype
from nnunet_axial.training.augmentation import Batch, BatchMaker
from nnunet_axial.training.geometry import WarpDrawer
from nnunet_axial.training.losses import SegmentationLoss
from nnunet_axial.training.optimisers import make_optimizer, weights_by_rate_share
from nnunet_axial.training.safe_trainer import SafeTrainer
from nnunet_axial.training.samples import Batches, Sample, load_batches
from nnunet_axial.training.schedules import Schedule, learning_rate

GRADIENT_NORM_LIMIT = 12


class TunedTrainer(SafeTrainer):
    visits_every_slice: ClassVar[bool] = False

    def output_weights(self) -> Sequence[float]:
        """The loss's weight for each of the network's outputs."""
        raise NotImplementedError

    @classmethod
    def build_network_architecture(cls, plans_manager: Any, *arguments: Any, **keywords: Any) -> nn.Module:
        if not torch.cuda.is_available():
            reuse_freed_memory()  # here, because nnUNetv2_predict calls nothing else of ours
        return super().build_network_architecture(plans_manager, *arguments, **keywords)

    def initialize(self) -> None:
        if self.device.type == "cpu":
            reuse_freed_memory()
        self.initial_lr, self.weight_decay = self.recipe.learning_rate, self.recipe.weight_decay
        needs_scaling = compute_dtype(self.device, self.recipe.precision) == torch.float16
        self.grad_scaler = torch.GradScaler(self.device.type) if needs_scaling else None
        super().initialize()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Schedule]:
        def rate_at(epoch: int, step: int) -> float:
            length, dice = self.num_iterations_per_epoch, self.logger.get_value("mean_fg_dice", None)
            return learning_rate(self.recipe, epoch * length + step, length, dice)

        optimizer = make_optimizer(self.recipe, self.network)
        shares = list(weights_by_rate_share(self.recipe, self.network))
        return optimizer, Schedule(optimizer, shares, rate_at)

    def _build_loss(self) -> nn.Module:
        labels, recipe = self.label_manager, self.recipe
        loss = SegmentationLoss(
            recipe.loss,
            self.output_weights(),
            labels.num_segmentation_heads,
            labels.has_regions,
            recipe.positive_weight,
        ).to(self.device)
        if self._do_i_compile():
            loss.compile()
        return loss

    def get_dataloaders(self) -> tuple[Iterator[list[Sample]], Iterator[list[Sample]]]:
        labels, configuration = self.label_manager, self.configuration_manager
        patch_size, augmentation = configuration.patch_size, self.recipe.augmentation
        rotation_range, in_plane_only, _, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        self.make_training_batch, self.make_validation_batch = (
            BatchMaker(name, patch_size, in_plane_only, configuration.use_mask_for_norm, labels, self.device)
            for name in (augmentation, "none")
        )
        training_cases, validation_cases = self.get_tr_and_val_datasets()
        ranks = distributed.get_world_size() if self.is_ddp else 1
        training = Batches(
            training_cases,
            patch_size,
            self.seed,
            range(self.local_rank, configuration.batch_size, ranks),
            self.oversample_foreground_percent,
            (-1, *labels.all_labels) if labels.has_ignore_label else None,
            WarpDrawer(augmentation, patch_size, rotation_range, in_plane_only, mirror_axes or ()),
            self.visits_every_slice,
        )
        # The same patches in every epoch and every run, so that their Dice can be compared.
        validation = replace(training, cases=validation_cases, seed=[0], draw_warp=None)
        if self.visits_every_slice:
            one_pass = training.steps_per_pass
            self._set_epoch_length(self.recipe.steps_per_epoch or one_pass)
            if self.num_val_iterations_per_epoch >= validation.steps_per_pass:
                self.num_val_iterations_per_epoch = validation.steps_per_pass
            else:  # a few slices taken in turn may hold no foreground at all
                validation = replace(validation, every_slice=False)

        # On a CPU a busy worker stalls the threads of the step, and costs more than it saves.
        wants_workers = self.device.type != "cpu" or "nnUNet_n_proc_DA" in os.environ
        workers, pinned = get_allowed_n_proc_DA() * wants_workers, self.device.type == "cuda"
        steps = range(
            *(epoch * self.num_iterations_per_epoch for epoch in (self.current_epoch, self.num_epochs))
        )
        return (
            load_batches(training, steps, workers, pinned),
            load_batches(validation, cycle(range(self.num_val_iterations_per_epoch)), workers // 2, pinned),
        )

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs = self.network(batch.image)
        return outputs[0], self.loss(outputs, batch.target, batch.annotated)

    def train_step(self, batch: list[Sample]) -> dict:
        """The loss stays on the device until the epoch ends, so the host never waits for a step."""
        self.optimizer.zero_grad(set_to_none=True)
        _, loss = self._forward(self.make_training_batch(batch))
        scaler = self.grad_scaler or torch.GradScaler("cpu", enabled=False)
        scaler.scale(loss).backward()
        scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), GRADIENT_NORM_LIMIT)
        self.lr_scheduler.before_update()
        scaler.step(self.optimizer)
        scaler.update()
        if loss.is_cpu and not self.grad_scaler and not loss.isfinite():  # here it costs nothing to look
            self._stop_diverged("loss")
        return {"loss": loss.detach()}

    @torch.no_grad()
    def validation_step(self, batch: list[Sample]) -> dict:
        _, target, annotated = made = self.make_validation_batch(batch)
        logits, loss = self._forward(made)
        if self.label_manager.has_regions:
            predicted = logits > 0
        else:
            predicted = torch.zeros_like(target).scatter_(1, logits.argmax(1, keepdim=True), 1)[:, 1:]
            target = target[:, 1:]
        predicted = predicted if annotated is None else predicted * annotated
        hits, found, true = (
            each.sum((0, *range(2, each.ndim))).cpu().numpy()
            for each in (predicted * target, predicted, target)
        )
        return {"loss": loss.cpu().numpy(), "tp_hard": hits, "fp_hard": found - hits, "fn_hard": true - hits}
