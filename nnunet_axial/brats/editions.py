"""The one table of BraTS editions, and what a case id says about its edition, task and patient."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from nnunet_axial.data.schemes import Scheme
from nnunet_axial.errors import InputError

MODALITIES = ("T1", "T1ce", "T2", "FLAIR")
ORIENTATION = "LPS"


@dataclass(frozen=True)
class Edition:
    name: str
    # Tissue -> value. A name means the same in every edition: 2024's NETC is "NCR" and its SNFH is "ED".
    labels: Mapping[str, int] = field(hash=False)
    regions: Mapping[str, tuple[int, ...]] = field(hash=False)
    scoring: str = "legacy"
    modalities: tuple[str, ...] = MODALITIES
    task: str | None = None  # the only one whose labels these are
    shape: tuple[int, int, int] | None = (240, 240, 155)  # None: each case has its own
    submitted_name: str = ""  # how a name in a submission must end; each `d` is a digit

    @cached_property
    def scheme(self) -> Scheme:
        tissues = {value: tissue for tissue, value in self.labels.items()}
        return Scheme(self.name, self.modalities, tissues, self.regions)


_2018 = Edition("2018", {"NCR": 1, "ED": 2, "ET": 4}, {"WT": (1, 2, 4), "TC": (1, 4), "ET": (4,)})
_2023_REGIONS = {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,)}

# Among editions that can be pooled, the last one names the pool.
EDITIONS = {
    edition.name: edition
    for edition in (
        Edition("decathlon", {"ED": 1, "NCR": 2, "ET": 3}, {"WT": (1, 2, 3), "TC": (2, 3), "ET": (3,)}),
        replace(_2018, name="upenn-gbm"),
        _2018,
        replace(_2018, name="2019"),
        replace(_2018, name="2020"),
        replace(_2018, name="2021", submitted_name="ddddd"),
        Edition(
            "2023", {"NCR": 1, "ED": 2, "ET": 3}, _2023_REGIONS, "lesionwise-2023", submitted_name="ddddd-ddd"
        ),
        Edition(
            "2024",
            {"NCR": 1, "ED": 2, "ET": 3, "RC": 4},
            {**_2023_REGIONS, "RC": (4,), "NETC": (1,), "SNFH": (2,)},
            "lesionwise-2024",
            shape=(182, 218, 182),
            submitted_name="ddddd-ddd",
        ),
        Edition(
            "2024-ped",
            {"ET": 1, "NET": 2, "CC": 3, "ED": 4},
            {"WT": (1, 2, 3, 4), "TC": (1, 2, 3), "ET": (1,), "NET": (2,), "CC": (3,), "ED": (4,)},
            "lesionwise-2024",
            task="PED",
            submitted_name="ddddd-ddd",
        ),
        Edition(
            "2024-men-rt",
            {"GTV": 1},
            {"GTV": (1,)},
            "lesionwise-2024",
            modalities=("T1ce",),
            task="MEN-RT",
            shape=None,
            submitted_name="dddd-d",
        ),
    )
}


@dataclass(frozen=True)
class IdForm:
    """An id is `prefix`, a subject, then perhaps a time point."""

    prefix: str
    subject: str
    time_point: str
    editions: tuple[str, ...]
    task: str = "GLI"
    ignore_case: bool = True

    def search(self, name: str) -> re.Match[str] | None:
        pattern = rf"{self.prefix}(?P<subject>{self.subject})(?P<time>{self.time_point})(?!\d)"
        return re.search(pattern, name, re.ASCII | (re.IGNORECASE if self.ignore_case else 0))


_SITE_AND_SUBJECT = r"[A-Z0-9]+_[A-Z0-9]+"
ID_FORMS = (
    IdForm("Brats18_", _SITE_AND_SUBJECT, r"_\d", ("2018",)),
    IdForm("BraTS19_", _SITE_AND_SUBJECT, r"_\d", ("2019",)),
    *(IdForm(f"BraTS20_{part}_", r"\d{3}", "", ("2020",)) for part in ("Training", "Validation", "Testing")),
    IdForm("BraTS2021_", r"\d{5}", "", ("2021",)),
    IdForm("BraTS-GLI-", r"\d{5}", r"-0\d\d", ("2023",)),
    IdForm("BraTS-GLI-", r"\d{5}", r"-[1-9]\d\d", ("2024",)),  # time points after treatment start at 100
    IdForm("BraTS-SSA-", r"\d{5}", r"-\d{3}", ("2023",), "SSA"),
    IdForm("BraTS-MEN-", r"\d{5}", r"-\d{3}", ("2023",), "MEN"),
    IdForm("BraTS-MET-", r"\d{5}", r"-\d{3}", ("2023", "2024"), "MET"),
    IdForm("BraTS-PED-", r"\d{5}", r"-\d{3}", ("2023", "2024-ped"), "PED"),
    IdForm("BraTS-GoAT-", r"\d{5}", r"(?:-\d{3})?", ("2023",), "GoAT"),
    IdForm("BraTS-MEN-RT-", r"\d{4}", r"-\d", ("2024-men-rt",), "MEN-RT"),
    IdForm("UPENN-GBM-", r"\d{5}", r"_\d\d", ("upenn-gbm",)),
    # People rename cases of any year to BraTS_001, and those do not have the Decathlon's labels.
    IdForm("BRATS_", r"\d{3}", "", ("decathlon",), ignore_case=False),
)


def edition_named(name: str) -> Edition:
    if name.lower() not in EDITIONS:
        raise InputError(f"There is no edition {name!r}. Choose from: {', '.join(sorted(EDITIONS))}.")
    return EDITIONS[name.lower()]


def stated_edition(edition: Edition | str | None) -> Edition | None:
    """What a caller gave as an optional `edition`."""
    if isinstance(edition, Edition):
        return edition
    return edition_named(edition) if edition else None


@lru_cache(maxsize=2**16)
def _parse(name: str) -> tuple[IdForm, re.Match[str]] | None:
    return next(((form, match) for form in ID_FORMS if (match := form.search(name))), None)


def case_id_in(name: str) -> str | None:
    """The BraTS id inside a file or folder name, in the organisers' letter case."""
    if not (parsed := _parse(name)):
        return None
    form, match = parsed
    return form.prefix + match["subject"].upper() + match["time"]


def is_brats_id(case_id: str) -> bool:
    return len(case_id_in(case_id) or "") == len(case_id) > 0


def task_of(case_id: str) -> str | None:
    return parsed[0].task if (parsed := _parse(case_id)) else None


def patient_of(case_id: str) -> str | None:
    """None if it is not a BraTS id."""
    if not (parsed := _parse(case_id)):
        return None
    form, match = parsed
    # 2019 reissued the 2018 subjects under a new prefix.
    return form.prefix.replace("BraTS19_", "Brats18_") + match["subject"].upper()


def candidate_editions(case_id: str) -> tuple[Edition, ...]:
    """The editions that use ids like this one. Empty if it is not a BraTS id."""
    return tuple(EDITIONS[name] for name in parsed[0].editions) if (parsed := _parse(case_id)) else ()


def editions_of(
    case_ids: Iterable[str],
    label_values: Callable[[str], Iterable[int]] = lambda case_id: (),
    *,
    named: Edition | None = None,
    prefer: Edition | None = None,
) -> dict[str, Edition]:
    """Each case's edition.

    `label_values(case_id)` is called only where the id leaves a choice. `named` is the user's `--edition`.
    `prefer`, such as a model's edition, settles what the files leave open.
    """
    groups: dict[tuple[Edition, ...], list[str]] = {}
    for case_id in case_ids:
        groups.setdefault(candidate_editions(case_id), []).append(case_id)
    # In a pool, the name is about the cases that it fits: it must not swap the labels of the others.
    names_part_of_a_pool = any(named in candidates for candidates in groups)
    editions = {}
    for candidates, ids in groups.items():
        if named and (
            not names_part_of_a_pool
            or not candidates
            or any(candidate.labels.items() <= named.labels.items() for candidate in candidates)
        ):
            edition = named
        else:
            edition = _settle(candidates, ids, label_values, prefer)
        editions.update(dict.fromkeys(ids, edition))
    return editions


def _settle(
    candidates: tuple[Edition, ...],
    case_ids: list[str],
    label_values: Callable[[str], Iterable[int]],
    prefer: Edition | None,
) -> Edition:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        earlier, later = candidates
        only_later = set(later.labels.values()) - set(earlier.labels.values())
        if any(only_later.intersection(label_values(case_id)) for case_id in case_ids):
            return later
    if prefer and (prefer in candidates or not candidates):
        return prefer
    if candidates and earlier.labels.items() <= later.labels.items():
        return earlier  # every label that is present means the same in both
    names = [candidate.name for candidate in candidates] or sorted(EDITIONS)
    raise InputError(
        f"The files do not settle which edition {case_ids[0]} is from, and the editions' labels differ. "
        f"Pass --edition with one of: {', '.join(names)}."
    )


def pooled_edition(editions: Iterable[Edition]) -> Edition:
    """The edition that names a pool. Its members must label the same tissues, by any values."""
    pool = sorted(set(editions), key=lambda edition: list(EDITIONS).index(edition.name))
    if any(edition.labels.keys() != pool[-1].labels.keys() for edition in pool):
        described = "; ".join(f"{edition.name} has {describe_labels(edition)}" for edition in pool)
        raise InputError(f"These editions label different tissues, so keep them apart: {described}.")
    return pool[-1]


def describe_labels(edition: Edition) -> str:
    return ", ".join(f"{value} {tissue}" for tissue, value in edition.labels.items())


def check_label_values(values: Iterable[int], edition: Edition, source: object) -> None:
    present = {int(value) for value in values} - {0}
    if unknown := sorted(present - set(edition.labels.values())):
        fitting = sorted(other.name for other in EDITIONS.values() if present <= set(other.labels.values()))
        hint = f" If it is from another edition, pass --edition: {', '.join(fitting)} fit." if fitting else ""
        raise InputError(
            f"{source} holds label {', '.join(map(str, unknown))}, but edition {edition.name} has only "
            f"{describe_labels(edition)}.{hint}"
        )
