"""The name and colour of each label in a picture."""

import colorsys
from dataclasses import dataclass

from nnunet_axial.data.schemes import Scheme

# Okabe and Ito's colours, which colour-blind readers can tell apart.
FIRST_COLOURS = ("#009E73", "#D55E00", "#F0E442", "#56B4E9", "#CC79A7", "#E69F00", "#0072B2")
GOLDEN_TURN = 0.381966  # of the colour wheel: neighbouring labels land far apart, however many there are


@dataclass(frozen=True)
class Key:
    name: str
    colour: str


def legend_of(scheme: Scheme) -> dict[int, Key]:
    """A label has the same colour in every picture of its dataset."""
    names = list(dict.fromkeys(scheme.labels.values()))
    return {value: Key(name, _colour(names.index(name))) for value, name in scheme.labels.items()}


def _colour(number: int) -> str:
    if number < len(FIRST_COLOURS):
        return FIRST_COLOURS[number]
    lightness = (0.45, 0.6, 0.75)[number % 3]
    parts = colorsys.hls_to_rgb(number * GOLDEN_TURN % 1, lightness, 0.85)
    return "#" + "".join(f"{round(255 * part):02X}" for part in parts)
