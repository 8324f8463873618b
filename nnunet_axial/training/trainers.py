"""The trainers that users name. Checkpoints store these names, so they never change."""

from collections.abc import Sequence

from nnunet_axial.networks.aabts import AUXILIARY_HEADS
from nnunet_axial.networks.lgmsu import DECODER_WIDTHS
from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, StockRecipe
from nnunet_axial.training.safe_trainer import SafeTrainer
from nnunet_axial.training.tuned_trainer import TunedTrainer
from nnunet_axial.training.warm_start import read_baseline, start_from_baseline


class AxialAttentionTrainer(TunedTrainer):
    """AABTS-Net."""

    recipe_kind = AabtsRecipe

    def output_weights(self) -> Sequence[float]:
        return [0.5**level for level in range(1 + AUXILIARY_HEADS)]  # eq. 11

    def _start_afresh(self, validation_cases: list[str]) -> None:
        first_foreground = 0 if self.label_manager.has_regions else 1
        for head in self.bare_network.decoder.seg_layers.values():
            head.bias.data[first_foreground:] = self.recipe.output_bias
        if self.recipe.start_from:
            dataset = self.plans_manager.dataset_name
            baseline = read_baseline(self.recipe.start_from, self.fold, dataset, self.dataset_json)
            start_from_baseline(self.bare_network, baseline, validation_cases)


class LGMSUTrainer(TunedTrainer):
    """LGMSU-Net."""

    recipe_kind = LgmsuRecipe
    best_by = "mean_fg_dice"
    visits_every_slice = True

    def initialize(self) -> None:
        super().initialize()
        self.bare_network.decoder.exclusive_labels = not self.label_manager.has_regions

    def output_weights(self) -> Sequence[float]:
        """The first output is the mean of the others, and has no loss of its own."""
        maps = len(DECODER_WIDTHS)
        return [0, *[1 / maps] * maps] if self.recipe.multi_scale_output else [1]


class PlainNnUNetTrainer(SafeTrainer):
    """nnU-Net's own network, loss, optimiser and augmentation, for as long as the recipe says."""

    recipe_kind = StockRecipe
