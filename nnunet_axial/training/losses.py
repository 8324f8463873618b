"""Batch Dice plus a voxel-wise term, over every output of a network (AABTS-Net's equations 9-11)."""

from collections.abc import Sequence
from functools import partial

import torch
from nnunetv2.utilities.ddp_allgather import AllGatherGrad
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nnunet_axial.errors import InputError
from nnunet_axial.networks.resizing import upsample
from nnunet_axial.recipes.settings import LossName

SMOOTHING = 1e-5
FOCAL_GAMMA = 2
MOST_KEPT_OUTPUTS = 8


def check_loss(name: LossName, outputs: int, has_regions: bool, positive_weight: Sequence[float]) -> None:
    if name == "dice-ce" and has_regions:
        raise InputError("The loss dice-ce needs exclusive labels. For BraTS, convert with --target labels.")
    if name == "focal" and not has_regions:
        raise InputError("The loss focal needs regions. For BraTS, convert with --target regions.")
    is_weighted = set(positive_weight) != {1}
    if is_weighted and not (name == "dice-bce" and has_regions and len(positive_weight) in (1, outputs)):
        raise InputError(f"positive_weight needs the loss dice-bce on regions, and 1 or {outputs} values.")


class SegmentationLoss(nn.Module):
    """Under DDP every rank gets the loss of the whole batch, however unevenly that is split."""

    def __init__(
        self,
        name: LossName,
        output_weights: Sequence[float],
        outputs: int,
        has_regions: bool,
        positive_weight: Sequence[float] = (1.0,),
    ) -> None:
        super().__init__()
        check_loss(name, outputs, has_regions, positive_weight)
        is_weighted = set(positive_weight) != {1}
        self.name, self.output_weights, self.has_regions = name, output_weights, has_regions
        # A column, because a row would be broadcast over the voxels instead of the regions.
        self.positive_weight: Tensor | None
        self.register_buffer(
            "positive_weight", torch.tensor(positive_weight)[:, None] if is_weighted else None
        )

    def forward(self, outputs: Sequence[Tensor], target: Tensor, annotated: Tensor | None = None) -> Tensor:
        size, target = target.shape[2:], target.flatten(2)
        if annotated is None:
            voxels = target.new_full((), target[:, 0].numel())
        else:
            annotated = annotated.flatten(2)
            voxels, target = annotated.sum(), target * annotated
        used = [
            (weight, logits) for weight, logits in zip(self.output_weights, outputs, strict=False) if weight
        ]
        # With many classes, what each head keeps for the backward pass would outweigh the network.
        recomputes = target.shape[1] > MOST_KEPT_OUTPUTS
        sums_of = partial(checkpoint, self._sums, use_reentrant=False) if recomputes else self._sums
        rows = [sums_of(logits, size, target, annotated) for _, logits in used]
        sums = torch.cat([target.sum((0, 2))[None], voxels.expand(1, target.shape[1]), *rows])
        if distributed.is_available() and distributed.is_initialized():
            sums = AllGatherGrad.apply(sums).sum(0)

        true, voxels = sums[0], sums[1].clamp_min(1)
        overlap, predicted, voxel_losses = sums[2:].unflatten(0, (-1, 3)).unbind(1)
        dice = (2 * overlap + SMOOTHING) / (predicted + true + SMOOTHING)
        if self.has_regions:
            dice_loss, voxel_loss = 1 - dice.mean(1), (voxel_losses / voxels).mean(1)  # eq. 9, eq. 10
        else:
            dice_loss, voxel_loss = 1 - dice[:, 1:].mean(1), (voxel_losses / voxels).sum(1)
        losses = voxel_loss if self.name == "focal" else dice_loss + voxel_loss
        weighted = [weight * loss for (weight, _), loss in zip(used, losses, strict=True)]
        return torch.stack(weighted).sum()  # eq. 11

    def _sums(self, logits: Tensor, size: Sequence[int], target: Tensor, annotated: Tensor | None) -> Tensor:
        """Overlap, predicted volume and voxel-wise loss of each output. The target's voxels are flat."""
        logits = upsample(logits, size).flatten(2).contiguous()
        probabilities = logits.sigmoid() if self.has_regions else logits.softmax(1)
        if self.name == "dice":
            losses = logits.new_zeros(*logits.shape[:2], 1)
        elif self.has_regions:
            losses = F.binary_cross_entropy_with_logits(
                logits, target, pos_weight=self.positive_weight, reduction="none"
            )
            if self.name == "focal":
                losses = losses * (probabilities - target).abs() ** FOCAL_GAMMA
        else:
            losses = -logits.log_softmax(1) * target
        if annotated is not None:
            probabilities, losses = probabilities * annotated, losses * annotated
        return torch.stack([each.sum((0, 2)) for each in (probabilities * target, probabilities, losses)])
