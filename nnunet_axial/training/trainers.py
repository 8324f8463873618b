"""The trainers that users name. Checkpoints store these names, so they never change."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_axial.networks.aabts import AUXILIARY_HEADS
from nnunet_axial.networks.lgmsu import DECODER_WIDTHS
from nnunet_axial.recipes.plans import check_attention
from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, StockRecipe
from nnunet_axial.training.safe_trainer import SafeTrainer
from nnunet_axial.training.tuned_trainer import TunedTrainer
from nnunet_axial.training.warm_start import Target, read_baseline, start_from_baseline


class AxialAttentionTrainer(TunedTrainer):
    """AABTS-Net."""

    recipe_kind = AabtsRecipe

    def output_weights(self) -> Sequence[float]:
        return [0.5**level for level in range(1 + AUXILIARY_HEADS)]  # eq. 11

    def _start_afresh(self) -> None:
        check_attention(self.definition.configuration)
        first_foreground = 0 if self.label_manager.has_regions else 1
        for head in self.bare_network.decoder.seg_layers.values():
            head.bias.data[first_foreground:] = self.recipe.output_bias
        if self.recipe.start_from:
            target = Target(
                Path(self.preprocessed_dataset_folder_base), self.dataset_json, self._cases().identifiers
            )
            start_from_baseline(self.bare_network, read_baseline(self.recipe.start_from, self.fold, target))

    def print_plans(self) -> None:
        super().print_plans()
        built, asked = len(self.bare_network.decoder.attention), self.recipe.attention_levels
        self.print_to_log_file(f"Attention on {built} level(s), of the {asked} that the recipe allows")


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
