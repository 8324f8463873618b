"""Learning rates that need no state of their own, and so survive any resume."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nnunet_axial.recipes.settings import TunedRecipe

PLATEAU_EPOCHS = 4


def learning_rate(
    recipe: TunedRecipe, step: int, steps_per_epoch: int, dice_so_far: Sequence[float] = ()
) -> float:
    """`step` counts from the start of the run, and `dice_so_far` has a value for each finished epoch."""
    epoch, steps = step // steps_per_epoch, recipe.epochs * steps_per_epoch
    if recipe.schedule == "linear":
        share = 1 - step / steps
    elif recipe.schedule == "poly":
        share = (1 - epoch / recipe.epochs) ** 0.9
    else:
        share = 0.5 ** _plateaus(dice_so_far[:epoch])
    return recipe.learning_rate * share * min(1, (step + 1) / max(1, recipe.warmup * steps))


def _plateaus(dice_by_epoch: Sequence[float]) -> int:
    """Epochs before anything is found are no plateau."""
    count, best, waited = 0, -math.inf, 0
    for dice in dice_by_epoch:
        best, waited = (dice, 0) if dice > best or best <= 0 else (best, waited + 1)
        if waited == PLATEAU_EPOCHS:
            count, waited = count + 1, 0
    return count


@dataclass
class Schedule:
    optimizer: torch.optim.Optimizer
    shares: Sequence[float]  # of the rate, for each of the optimiser's groups
    rate_at: Callable[[int, int], float]  # of an epoch, and a step within it
    epoch: int = 0
    step_in_epoch: int = 0

    def step(self, epoch: int) -> None:
        """nnU-Net calls this as each epoch starts."""
        self.epoch, self.step_in_epoch = epoch, 0
        self._set_rate()

    def before_update(self) -> None:
        self._set_rate()
        self.step_in_epoch += 1

    def _set_rate(self) -> None:
        rate = self.rate_at(self.epoch, self.step_in_epoch)
        for group, share in zip(self.optimizer.param_groups, self.shares, strict=True):
            group["lr"] = rate * share
