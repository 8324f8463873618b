"""Every training setting, with each paper's values as the defaults."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nnunet_axial.errors import InputError


def _listed(value: Any) -> Any:
    """Accept `64,64,64` and a single number where a list belongs."""
    if isinstance(value, str):
        return value.strip("[]()").replace("x", ",").split(",")
    return [value] if isinstance(value, int | float) else value


Count = Annotated[int, Field(ge=1, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
Size = Annotated[
    tuple[Annotated[int, Field(ge=4, le=2048)], ...],
    BeforeValidator(_listed),
    Field(min_length=2, max_length=3),
]
Axes = Annotated[tuple[Annotated[int, Field(ge=0, le=2)], ...], BeforeValidator(_listed)]
Optimizer = Literal["adam", "sgd", "rmsprop", "muon"]
Schedule = Literal["poly", "plateau", "linear"]
Augmentation = Literal["aabts", "lgmsu", "nnunet", "none"]
LossName = Literal["dice-bce", "dice", "focal", "dice-ce"]

NONE_MEANS = {"augmentation": "none", "mirror_axes": ()}  # for any other setting, no value
# These change what a model learns by rounding at most, so they may differ between folds and resumes.
FREE_SETTINGS = {"checkpoint_minutes", "activation_checkpointing", "precision"}


class Recipe(BaseModel):
    """What every trainer takes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    trainer: ClassVar[str]
    configuration: ClassVar[str] = "3d_fullres"

    epochs: Count = 1000
    """Length of the run. The learning rate decays over it."""
    steps_per_epoch: Count | None = 250
    """none: one pass over the training slices (LGMSU-Net)."""
    validation_steps: Count | None = None
    """Batches behind each epoch's pseudo Dice. none: a fifth of steps_per_epoch."""
    patch_size: Size | None = None
    """Such as 64,64,64. none: as planned."""
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Over all GPUs. none: as planned."""
    mirror_axes: Literal["auto"] | Axes = "auto"
    """For training and prediction, such as 0,1 or none. auto: all, but none if labels are left and right."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Repeats a CPU run exactly, across resumes too. none: a new one at each start."""
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 3
    """Save at the end of an epoch once this much time has passed."""


class StockRecipe(Recipe):
    """nnU-Net's own network and training."""

    trainer = "PlainNnUNetTrainer"


class TunedRecipe(Recipe):
    """What both of our networks take."""

    optimizer: Optimizer = "adam"
    """sgd has nnU-Net's Nesterov momentum of 0.99, and rmsprop and muon a momentum of 0.9."""
    learning_rate: Positive = 1e-4
    """At the start of the run, after any warm-up."""
    weight_decay: Annotated[float, Field(ge=0)] = 3e-5
    """Added to the gradient. muon shrinks the hidden layers' weights by it directly."""
    schedule: Schedule = "poly"
    """poly: (1 - epoch/epochs)^0.9. linear: to 0, step by step. plateau: halve after 4 epochs of no gain."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of the run over which the learning rate first rises."""
    loss: LossName = "dice-bce"
    """dice-bce becomes dice-ce on exclusive labels. focal needs regions, and dice-ce exclusive labels."""
    positive_weight: Annotated[tuple[Positive, ...], BeforeValidator(_listed), Field(min_length=1)] = (1.0,)
    """Weight of the positive term of the BCE: one value, or one for each region."""
    augmentation: Augmentation = "aabts"
    """Whose augmentation to use. none still follows mirror_axes."""
    attention_levels: Annotated[int, Field(ge=0, le=4)] = 4
    """Levels with attention: AABTS-Net's finest below full size, LGMSU-Net's deepest."""
    attention_rate: Positive = 1
    """The attention's learning rate, as a share of the other layers'."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto: fp16 on CUDA, bf16 on a CPU that has it, otherwise fp32. A resume may change it."""


class AabtsRecipe(TunedRecipe):
    trainer = "AxialAttentionTrainer"

    epochs: Count = 300
    width: Annotated[int, Field(ge=4, le=512)] | None = None
    """Channels of the full-size stage; the others follow in proportion. none: as planned, which is 32."""
    fusion: Literal["add", "concat"] = "add"
    """How the skip joins the attention's output."""
    attention_form: Literal["paper", "residual"] = "paper"
    """residual: each axis reads a normalised input, and adds to it."""
    output_bias: Annotated[float, Field(ge=-20, le=20)] = 0
    """Where the foreground's logits start."""
    deep_supervision: bool = True
    """Train up to three auxiliary heads."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    start_from: str | None = None
    """A stock nnU-Net checkpoint or results folder to start from. Needs fusion=concat."""


class LgmsuRecipe(TunedRecipe):
    trainer = "LGMSUTrainer"
    configuration = "2d"

    epochs: Count = 40
    steps_per_epoch: Count | None = None
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = 4
    optimizer: Optimizer = "rmsprop"
    learning_rate: Positive = 1e-5
    weight_decay: Annotated[float, Field(ge=0)] = 1e-8
    schedule: Schedule = "plateau"
    augmentation: Augmentation = "lgmsu"
    attention_levels: Annotated[int, Field(ge=0, le=4)] = 3
    attention: Literal["ada", "full", "axial", "deformable", "swin"] = "ada"
    """The kind of attention."""
    position_tables: bool = True
    """Add learned positions for the attention."""
    multi_scale_input: bool = True
    """Feed the pooled image to three encoder levels."""
    multi_scale_output: bool = True
    """Average the predictions of the four decoder levels."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """After each attention module."""


RECIPES: dict[str, type[Recipe]] = {kind.trainer: kind for kind in (AabtsRecipe, LgmsuRecipe, StockRecipe)}


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    names = list(dict.fromkeys(known))
    nearest = get_close_matches({"lr": "learning_rate"}.get(name, name), names, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    return InputError(f"There is no {what} {name!r}. {hint}Choose from: {', '.join(names)}.")


def make_recipe(kind: type[Recipe], settings: Mapping[str, Any]) -> Recipe:
    """Check each key and value. Values may be text, as typed after `--set`."""
    values = {}
    for key, value in settings.items():
        if key not in kind.model_fields:
            raise unknown_name(f"{kind.trainer} setting", key, kind.model_fields)
        values[key] = NONE_MEANS.get(key) if str(value).lower() == "none" else value
    try:
        recipe = kind.model_validate(values)
    except ValidationError as error:
        causes = {f"{e['loc'][0]}={settings[str(e['loc'][0])]}": e["msg"] for e in reversed(error.errors())}
        raise InputError("; ".join(f"{setting}: {cause}" for setting, cause in causes.items())) from error
    if recipe.steps_per_epoch is None and not isinstance(recipe, LgmsuRecipe):
        raise InputError("steps_per_epoch=none is for LGMSU-Net only. Give a number.")
    if isinstance(recipe, AabtsRecipe) and recipe.start_from and recipe.fusion != "concat":
        raise InputError(
            "Only a network with fusion=concat, such as aabts-concat, can start from a baseline."
        )
    return recipe
