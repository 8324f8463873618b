"""What the channels and labels of an nnU-Net dataset mean, and the way between them and an edition's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nnunet_axial.brats.editions import EDITIONS, Edition, check_label_values, describe_labels, edition_named
from nnunet_axial.brats.filenames import MODALITY_WORDS
from nnunet_axial.data.descriptions import DATASET_KEY
from nnunet_axial.data.labels import count_labels, relabel
from nnunet_axial.data.schemes import Scheme, channel_names, check_regions, foreground_of, ignore_label
from nnunet_axial.errors import InputError
from nnunet_axial.storage import check_format, version_stamp

NOT_BRATS = "If this is no BraTS task, pass --edition none."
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
class Tissues:
    """What the values of a dataset in nnU-Net's order are."""

    modalities: tuple[str, ...]
    tissues: Mapping[int, str]  # nnU-Net's value -> tissue
    edition: Edition | None
    source: Path | str
    is_whole_tumour: bool = False  # then only WT is predicted, and it is written as oedema
    ignore: int | None = None

    @property
    def scheme(self) -> Scheme:
        if not self.is_whole_tumour:
            regions = {tissue: (value,) for value, tissue in self.tissues.items()}
            return Scheme(str(self.source), self.modalities, self.tissues, regions, self.ignore)
        labels = dict.fromkeys(self.tissues, "ED")
        return Scheme(str(self.source), self.modalities, labels, {"WT": tuple(labels)}, self.ignore)

    def from_edition(self, labels: np.ndarray, edition: Edition) -> np.ndarray:
        return relabel(labels, {edition.labels[tissue]: value for value, tissue in self.tissues.items()})


def values_in(scheme: Scheme, edition: Edition) -> dict[int, int]:
    """nnU-Net's value -> the edition's. Refuses an edition that cannot hold these tissues."""
    values = {}
    for value, tissue in scheme.labels.items():
        written = tissue if tissue in edition.labels else STAND_INS.get(tissue, tissue)
        if written and written not in edition.labels:
            raise InputError(
                f"{scheme.name} labels {', '.join(scheme.labels.values())}, which cannot be written as "
                f"edition {edition.name} ({describe_labels(edition)})."
            )
        values[value] = edition.labels[written] if written else 0
    return values


def to_edition(labels: np.ndarray, scheme: Scheme, edition: Edition, holder: object) -> np.ndarray:
    """Labels of the scheme in the edition's values. Refuses a value that the scheme lacks."""
    if scheme == edition.scheme:
        check_label_values(count_labels(labels), edition, holder)
        return labels
    if written := EDITIONS.get(scheme.name):
        check_label_values(count_labels(labels), written, holder)
        scheme = replace(scheme, labels={value: _core_of(edition, t) for value, t in scheme.labels.items()})
    values = values_in(scheme, edition)
    if unknown := sorted(count_labels(labels).keys() - values.keys()):
        raise InputError(
            f"{holder}: label {unknown[0]} is not in nnU-Net's order, as {scheme.name} defines it."
        )
    return relabel(labels, values)


def _core_of(edition: Edition, tissue: str) -> str:
    """For scoring an adult edition's file against paediatric labels, which have no necrosis."""
    return "NET" if tissue == "NCR" and "NET" in edition.labels else tissue


def is_whole_tumour(scheme: Scheme) -> bool:
    return list(scheme.regions) == ["WT"]


def standard_tissues(edition: Edition, target: Target = "regions") -> Tissues:
    """What `convert` gives this edition."""
    is_whole_tumour = target == "whole-tumour" and "WT" in edition.regions
    kept = [t for t, value in edition.labels.items() if not is_whole_tumour or value in edition.regions["WT"]]
    tissues = dict(sorted((NNUNET_VALUES[tissue], tissue) for tissue in kept))
    return Tissues(edition.modalities, tissues, edition, f"edition {edition.name}", is_whole_tumour)


def describe_dataset(edition: Edition, target: Target) -> dict[str, Any]:
    """The part of dataset.json that says what channels and labels mean."""
    tissues = standard_tissues(edition, target).tissues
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


def read_tissues(dataset_json: Mapping[str, Any], source: Path) -> Tissues:
    """From the names of channels and regions, which are what nnU-Net trained on, whoever wrote them."""
    regions = foreground_of(dataset_json, source)
    ours = dataset_json.get(DATASET_KEY, {})
    check_format(ours, source)
    check_regions(dataset_json, source)
    edition = edition_named(ours["edition"]) if "edition" in ours else None
    modalities = _modalities(channel_names(dataset_json), source)
    ignore = ignore_label(dataset_json)

    named = {_short_name(name): values for name, values in regions.items()}
    if not named or len(named) < len(regions) or not named.keys() <= NAMES.keys():
        raise InputError(_unclear_labels(regions, source))
    if named.keys() == {"WT"}:
        return Tissues(modalities, dict.fromkeys(sorted(named["WT"]), "ED"), edition, source, True, ignore)
    tissues = {value: _tissue(value, named) for value in sorted(set().union(*named.values()))}
    nested = [named[name] for name in ("ET", "TC", "WT") if name in named]
    if "" in tissues.values() or any(not a < b for a, b in pairwise(nested)):
        raise InputError(_unclear_labels(regions, source))
    # A stock model with a cavity must not lose it on MET ids, which 2023 uses too.
    fitting = [each for each in EDITIONS.values() if each.labels.keys() == set(tissues.values())]
    if not edition and len(fitting) == 1:
        edition = fitting[0]
    return Tissues(modalities, tissues, edition, source, ignore=ignore)


def _short_name(name: str) -> str:
    spelt = _spelling(name)
    return next((short for short, names in NAMES.items() if spelt in map(_spelling, names)), name)


def names_a_glioma(label_names: Iterable[str]) -> bool:
    """Oedema, a core and enhancing tumour. One name alone, such as `cyst`, could be from any organ."""
    named = set(map(_short_name, label_names))
    return bool(named & {"WT", "ED"}) and bool(named & {"TC", "NCR", "NET"}) and "ET" in named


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
        "regions (whole tumor, tumor core, enhancing tumor) or as tissues (edema, necrosis, enhancing "
        f"tumor). {NOT_BRATS}"
    )


def _modalities(names: tuple[str, ...], source: Path) -> tuple[str, ...]:
    modalities = tuple(MODALITY_WORDS.get(_spelling(name), "") for name in names)
    if not modalities or "" in modalities or len(set(modalities)) < len(modalities):
        raise InputError(
            f"{source}: it is unclear which modalities these channels are: {', '.join(names)}. "
            f"Name them T1, T1ce, T2 and FLAIR in channel_names. {NOT_BRATS}"
        )
    return modalities


def modality_named(name: str) -> str:
    return MODALITY_WORDS.get(_spelling(name), name).casefold()
