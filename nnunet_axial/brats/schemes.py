"""What the channels and labels of an nnU-Net dataset mean, and the way between them and an edition's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nnunet_axial.brats.editions import EDITIONS, Edition, describe_labels, edition_named
from nnunet_axial.brats.filenames import MODALITY_WORDS
from nnunet_axial.data.nifti import count_labels, relabel
from nnunet_axial.data.schemes import DATASET_KEY, check_regions, foreground_of
from nnunet_axial.errors import InputError
from nnunet_axial.storage import check_format, version_stamp

Target = Literal["regions", "labels", "whole-tumour"]

# nnU-Net's own BraTS converters use 1 ED, 2 NCR, 3 ET.
NNUNET_VALUES = {"ED": 1, "NCR": 2, "NET": 2, "ET": 3, "RC": 4, "CC": 4, "GTV": 1}
# For a tissue that an edition lacks: what keeps WT, TC and ET the same. None is background.
STAND_INS = {"NET": "NCR", "CC": "NCR", "RC": None}
# The first name is the one that we write.
NAMES = {
    "WT": ("whole tumor", "wt", "whole"),
    "TC": ("tumor core", "tc", "core"),
    "ET": ("enhancing tumor", "et", "enhancing", "enhancing tissue", "gd-enhancing tumor"),
    "ED": ("edema", "ed", "snfh", "peritumoral edema", "surrounding non-enhancing flair hyperintensity"),
    "NCR": (
        "necrosis", "ncr", "netc", "ncr/net", "necrotic", "necrotic core", "necrotic tumor core",
        "non-enhancing tumor core", "necrotic and non-enhancing tumor core",
    ),
    "NET": ("non-enhancing tumor", "net", "non-enhancing"),
    "CC": ("cystic component", "cc", "cyst"),
    "RC": ("resection cavity", "rc"),
    "GTV": ("gross tumor volume", "gtv"),
}  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    modalities: tuple[str, ...]
    tissues: Mapping[int, str]  # nnU-Net's value -> tissue
    edition: Edition | None
    source: Path | str
    is_whole_tumour: bool = False  # then only WT is predicted, and it is written as oedema

    def values_in(self, edition: Edition) -> dict[int, int]:
        """nnU-Net's value -> the edition's. Refuses an edition that cannot hold these tissues."""
        values = {}
        for value, tissue in self.tissues.items():
            name = "ED" if self.is_whole_tumour else tissue
            written = name if name in edition.labels else STAND_INS.get(name, name)
            if written and written not in edition.labels:
                raise InputError(
                    f"{self.source} labels {', '.join(self.tissues.values())}, which cannot be written as "
                    f"edition {edition.name} ({describe_labels(edition)})."
                )
            values[value] = edition.labels[written] if written else 0
        return values

    def to_edition(self, labels: np.ndarray, edition: Edition) -> np.ndarray:
        values = self.values_in(edition)
        if unknown := sorted(count_labels(labels).keys() - values.keys()):
            raise InputError(f"label {unknown[0]} is not in nnU-Net's order, as {self.source} defines it.")
        return relabel(labels, values)

    def from_edition(self, labels: np.ndarray, edition: Edition) -> np.ndarray:
        return relabel(labels, {edition.labels[tissue]: value for value, tissue in self.tissues.items()})


def standard_scheme(edition: Edition, target: Target = "regions") -> Scheme:
    """The scheme that `convert` gives this edition."""
    is_whole_tumour = target == "whole-tumour" and "WT" in edition.regions
    kept = [t for t, value in edition.labels.items() if not is_whole_tumour or value in edition.regions["WT"]]
    tissues = dict(sorted((NNUNET_VALUES[tissue], tissue) for tissue in kept))
    return Scheme(edition.modalities, tissues, edition, f"edition {edition.name}", is_whole_tumour)


def describe_dataset(edition: Edition, target: Target) -> dict[str, Any]:
    """The part of dataset.json that says what channels and labels mean."""
    tissues = standard_scheme(edition, target).tissues
    content: dict[str, Any] = {
        "channel_names": {str(number): name for number, name in enumerate(edition.modalities)},
        "labels": {"background": 0},
    }
    if target == "labels" or "WT" not in edition.regions:
        content["labels"] |= {NAMES[tissue][0]: value for value, tissue in tissues.items()}
    else:
        # nnU-Net paints the regions in this order, so each is left with the one tissue that no later one has.
        names = ["WT"] if target == "whole-tumour" else ["WT", "TC", *list(tissues.values())[2:]]
        for name in names:
            members = [value for value, t in tissues.items() if edition.labels[t] in edition.regions[name]]
            content["labels"][NAMES[name][0]] = members
        content["regions_class_order"] = list(tissues)[: len(names)]
    content[DATASET_KEY] = {**version_stamp(), "edition": edition.name, "target": target, "tissues": tissues}
    return content


def _spelling(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower()).replace("tumour", "tumor").replace("oedema", "edema")


def read_scheme(dataset_json: Mapping[str, Any], source: Path) -> Scheme:
    """From the names of channels and regions, which are what nnU-Net trained on, whoever wrote them."""
    regions = foreground_of(dataset_json, source)
    ours = dataset_json.get(DATASET_KEY, {})
    check_format(ours, source)
    check_regions(dataset_json, source)
    edition = edition_named(ours["edition"]) if "edition" in ours else None
    modalities = _modalities(dataset_json.get("channel_names") or dataset_json.get("modality") or {}, source)

    meanings = {_spelling(name): short for short, names in NAMES.items() for name in names}
    named = {meanings.get(_spelling(name), name): values for name, values in regions.items()}
    if not named or len(named) < len(regions) or not named.keys() <= NAMES.keys():
        raise InputError(_unclear_labels(regions, source))
    if named.keys() == {"WT"}:
        return Scheme(modalities, dict.fromkeys(sorted(named["WT"]), "ED"), edition, source, True)
    tissues = {value: _tissue(value, named) for value in sorted(set().union(*named.values()))}
    nested = [named[name] for name in ("ET", "TC", "WT") if name in named]
    if "" in tissues.values() or any(not a < b for a, b in pairwise(nested)):
        raise InputError(_unclear_labels(regions, source))
    # A stock model with a cavity must not lose it on MET ids, which 2023 uses too.
    fitting = [each for each in EDITIONS.values() if each.labels.keys() == set(tissues.values())]
    return Scheme(modalities, tissues, edition or (fitting[0] if len(fitting) == 1 else None), source)


def _tissue(value: int, named: Mapping[str, set[int]]) -> str:
    """Empty if the names leave it open."""
    inside = {name for name, values in named.items() if value in values}
    # Only the paediatric labels tell non-enhancing tumour from the rest of the core.
    rest_of_core = "NET" if "CC" in named else "NCR"
    if tissues := inside - {"WT", "TC"}:
        tissue = tissues.pop()
        return "" if tissues else rest_of_core if tissue == "NET" else tissue
    if "TC" in inside:
        return rest_of_core if "ET" in named else ""
    return "ED" if "TC" in named else ""


def _unclear_labels(names: Iterable[str], source: Path) -> str:
    return (
        f"{source}: it is unclear which tissues these labels are: {', '.join(names)}. Name them as nested "
        "regions (whole tumor, tumor core, enhancing tumor) or as tissues (edema, necrosis, enhancing tumor)."
    )


def _modalities(channel_names: Mapping[Any, str], source: Path) -> tuple[str, ...]:
    by_number = {str(number): str(name) for number, name in channel_names.items()}
    names = [by_number.get(str(number), "?") for number in range(len(by_number))]
    modalities = tuple(MODALITY_WORDS.get(_spelling(name), "") for name in names)
    if not modalities or "" in modalities or len(set(modalities)) < len(modalities):
        raise InputError(
            f"{source}: it is unclear which modalities these channels are: {', '.join(names)}. "
            "Name them T1, T1ce, T2 and FLAIR in channel_names."
        )
    return modalities
