"""Numbered files that lie beside a dataset.json of their own, which may order the channels differently."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from nnunet_axial.data.cases import Case, FoundCases
from nnunet_axial.data.descriptions import Description, description_for
from nnunet_axial.data.schemes import channel_names
from nnunet_axial.data.sources import split_channel
from nnunet_axial.errors import InputError


def in_model_order(found: FoundCases, wanted: Sequence[str], meaning_of: Callable[[str], str]) -> FoundCases:
    """`meaning_of` gives two spellings of one channel's name the same text."""
    described = cache(description_for)
    result = FoundCases(faults=list(found.faults))
    for case in found.cases:
        is_numbered = split_channel(case.images[0])[1] is not None
        description = described(case.images[0].parent) if is_numbered else None
        try:
            result.cases.append(_reordered(case, description, wanted, meaning_of) if description else case)
        except InputError as error:
            result.faults.append(f"{case.id}: {error}")
    return result


def _reordered(
    case: Case, description: Description, wanted: Sequence[str], meaning_of: Callable[[str], str]
) -> Case:
    names = channel_names(description.content)
    given, needed = list(map(meaning_of, names)), list(map(meaning_of, wanted))
    if given == needed or len(given) != len(needed):
        return case
    if sorted(given) == sorted(needed) and len(set(given)) == len(case.images):
        return replace(case, images=tuple(case.images[given.index(name)] for name in needed))
    # Other names alone may be another site's words for the same channels.
    differing = [(ours, theirs) for ours, theirs in zip(needed, given, strict=True) if ours != theirs]
    if any(theirs in needed or ours in given or "ct" in (ours, theirs) for ours, theirs in differing):
        raise InputError(
            f"{description.path} lists the channels {', '.join(names)}, but the model reads "
            f"{', '.join(wanted)}. If they are the same, give them the model's names there."
        )
    return case
