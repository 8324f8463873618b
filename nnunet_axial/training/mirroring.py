"""Which axes a run may mirror. A mirrored left kidney looks like a right one, but keeps its label."""

import re
from collections.abc import Iterable

from nnunet_axial.recipes.settings import Recipe

OTHER_SIDE = {"left": "right", "l": "r", "lt": "rt", "lh": "rh", "sinister": "dexter"}


def mirror_axes_for(recipe: Recipe, dimensions: int, label_names: Iterable[str]) -> tuple[int, ...]:
    if recipe.mirror_axes != "auto":
        return tuple(sorted(set(recipe.mirror_axes)))
    return () if has_sides(label_names) else tuple(range(dimensions))


def has_sides(label_names: Iterable[str]) -> bool:
    """Whether two labels differ only in their side."""
    names = set(map(_words, label_names))
    lefts = [name for name in names if OTHER_SIDE.keys() & set(name)]
    return any(tuple(OTHER_SIDE.get(word, word) for word in name) in names for name in lefts)


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))
