"""From what a user typed to the recipes of a study."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from nnunet_axial.errors import InputError
from nnunet_axial.recipes.settings import RECIPES, Recipe, make_recipe, unknown_name
from nnunet_axial.recipes.variants import variant_named


@dataclass(frozen=True)
class Choice:
    variant: str
    stated_base: str | None  # the configuration to inherit from, if the user named one
    tag: str | None
    recipe: Recipe
    stated: Mapping[str, object]  # the settings that the user gave, of those that this variant has
    ignored: tuple[str, ...]  # settings that were meant for the study's other variants
    repeat: str | None = None  # tells it from the same run under other seeds

    @property
    def name(self) -> str:
        """Of its configuration in the plans, and the end of its results folder's name."""
        is_usual_base = self.stated_base == self.recipe.configuration
        parts = (self.variant, None if is_usual_base else self.stated_base, self.tag, self.repeat)
        return "-".join(filter(None, parts))

    def base_among(self, configurations: Iterable[str]) -> str:
        """A dataset of 2D images has no 3d_fullres."""
        usual = self.recipe.configuration
        return self.stated_base or (usual if usual in configurations else "2d")

    def on_top_of(self, stored: Recipe) -> "Choice":
        return replace(self, recipe=make_recipe(type(stored), stored.model_dump() | dict(self.stated)))

    def with_settings(self, settings: Mapping[str, object]) -> "Choice":
        """As if the user had given them too."""
        return replace(self, stated={**self.stated, **settings}).on_top_of(self.recipe)


def parse_pairs(pairs: Iterable[str], option: str) -> dict[str, str]:
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals and value):
            raise InputError(f"{option} takes KEY=VALUE, not {pair!r}.")
        parsed[key.strip()] = value.strip()
    return parsed


def choose(
    variants: Sequence[str], settings: Mapping[str, object], base: str | None = None, tag: str | None = None
) -> list[Choice]:
    """Each setting goes to the variants that have it, and at least one must."""
    if tag is not None and not re.fullmatch(r"[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*", tag):
        raise InputError(f"The tag {tag!r} must be letters and digits, joined by single dashes.")
    recipes = {name: variant_named(name).recipe for name in variants}
    known = [key for recipe in recipes.values() for key in type(recipe).model_fields]
    for key in (key for key in settings if key not in known):
        if any(key in kind.model_fields for kind in RECIPES.values()):
            raise InputError(
                f"{key} is not a setting of {' or '.join(recipes)}. See `nnunet-axial variants`."
            )
        raise unknown_name("setting", key, known)
    choices = []
    for name, recipe in recipes.items():
        own = {key: value for key, value in settings.items() if key in type(recipe).model_fields}
        ignored = tuple(key for key in settings if key not in own)
        choices.append(Choice(name, base, tag, recipe, own, ignored).on_top_of(recipe))
    return choices


def as_typed(value: object) -> str:
    """As it is written after `--set`."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return value if isinstance(value, str) else str(value).lower()


def as_options(settings: Mapping[str, object]) -> str:
    return " ".join(f"--set {key}={as_typed(value)}" for key, value in settings.items())
