"""The named variants: both papers' networks, each row of their ablations, and a recipe for short runs."""

from dataclasses import dataclass
from typing import Any

from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, Recipe, StockRecipe, unknown_name


@dataclass(frozen=True)
class Variant:
    description: str
    recipe: Recipe
    is_resizable: bool = False  # a budget may choose its width, batch and patch, as no paper fixes them


def _aabts(description: str, **changes: Any) -> Variant:
    return Variant(description, AabtsRecipe(**changes))


def _lgmsu(description: str, **changes: Any) -> Variant:
    return Variant(description, LgmsuRecipe(**changes))


_BASELINE = {"attention_levels": 0, "deep_supervision": False}
_ONE_SCALE = {"multi_scale_input": False, "multi_scale_output": False}
_NNUNET_TRAINING = {"optimizer": "sgd", "learning_rate": 1e-2, "epochs": 1000, "augmentation": "nnunet"}
_QUICK: dict[str, Any] = {
    "epochs": 10, "optimizer": "muon", "learning_rate": 1e-2, "weight_decay": 0.3, "schedule": "linear",
    "warmup": 0.05, "output_bias": -4, "fusion": "concat", "attention_form": "residual",
    "attention_rate": 0.3,
}  # fmt: skip


def _quick(description: str, **changes: Any) -> Variant:
    return Variant(description, AabtsRecipe(**_QUICK | changes), is_resizable=True)


DEFAULT_VARIANT = "aabts"
VARIANTS = {
    "nnunet": Variant("Stock nnU-Net, on the same folds", StockRecipe()),
    "aabts": _aabts("AABTS-Net as published"),
    "aabts-concat": _aabts("AABTS-Net with the skip concatenated", fusion="concat"),
    "aabts-nnunet": _aabts("AABTS-Net trained as nnU-Net trains", **_NNUNET_TRAINING),
    "aabts-quick": _quick("AABTS-Net, changed to learn in a short run"),
    "baseline-quick": _quick("aabts-quick without attention", attention_levels=0),
    "baseline": _aabts("AABTS Table 5: the U-Net alone", **_BASELINE),
    "baseline-aam": _aabts("AABTS Table 5: with attention", deep_supervision=False),
    "baseline-ds": _aabts("AABTS Table 5: with deep supervision", attention_levels=0),
    "baseline-dice": _aabts("AABTS losses: Dice alone", **_BASELINE, loss="dice"),
    "baseline-focal": _aabts("AABTS losses: focal", **_BASELINE, loss="focal"),
    "baseline-dice-ce": _aabts("AABTS losses: Dice + CE; needs --target labels", **_BASELINE, loss="dice-ce"),
    "lgmsu": _lgmsu("LGMSU-Net as published"),
    "unet": _lgmsu("LGMSU Table 2: the U-Net alone", **_ONE_SCALE, attention_levels=0),
    "unet-ada": _lgmsu("LGMSU Table 2: + ADA", **_ONE_SCALE, position_tables=False),
    "unet-ada-p": _lgmsu("LGMSU Table 2: + ADA + P; Table 1: three modules", **_ONE_SCALE),
    "unet-ada-p-msi": _lgmsu("LGMSU Table 2: + ADA + P + MSI", multi_scale_output=False),
    "unet-ada-p-mso": _lgmsu("LGMSU Table 2: + ADA + P + MSO", multi_scale_input=False),
    "unet-ada1-p": _lgmsu("LGMSU Table 1: one module", **_ONE_SCALE, attention_levels=1),
    "unet-ada2-p": _lgmsu("LGMSU Table 1: two modules", **_ONE_SCALE, attention_levels=2),
    "unet-ada4-p": _lgmsu("LGMSU Table 1: four modules", **_ONE_SCALE, attention_levels=4),
    "lgmsu-full": _lgmsu("LGMSU Table 3: full attention", attention="full"),
    "lgmsu-axial": _lgmsu("LGMSU Table 3: axial attention", attention="axial"),
    "lgmsu-deformable": _lgmsu("LGMSU Table 3: 2D deformable attention", attention="deformable"),
    "lgmsu-swin": _lgmsu("LGMSU Table 3: shifted windows", attention="swin"),
}


def variant_named(name: str) -> Variant:
    if name not in VARIANTS:
        raise unknown_name("variant", name, VARIANTS)
    return VARIANTS[name]
