"""The official scorings, and which of them fits a set of cases."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from nnunet_axial.brats.editions import EDITIONS, Edition, pooled_edition, task_of
from nnunet_axial.data.schemes import Regions
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.scorings import (
    PANOPTICA,
    CaseRules,
    InstanceRules,
    LesionRules,
    RegionRules,
    Scoring,
)

ADULT = ("WT", "TC", "ET")
PAEDIATRIC = tuple(EDITIONS["2024-ped"].regions)
NSD_TOLERANCES_MM = (0.5, 1.0)


def _rules_2023(dilations: int, threshold: int) -> LesionRules:
    return LesionRules(dict.fromkeys(ADULT, dilations), dict.fromkeys(ADULT, threshold), penalty=374)


def _rules_2024(regions: tuple[str, ...], dilations: int, threshold: int, **others: Any) -> LesionRules:
    usual = LesionRules(
        dict.fromkeys(regions, dilations),
        dict.fromkeys(regions, threshold),
        penalty=374,
        groups_predictions=True,
        nsd_tolerances_mm=NSD_TOLERANCES_MM,
        measures_affine=True,
    )
    return replace(usual, **others)


_THROUGH_NECROSIS = {"merges": {"ET": ("NETC",)}, "unreported": ("NETC",)}
LESION_RULES: dict[str, dict[str, LesionRules | InstanceRules]] = {
    "lesionwise-2023": {
        "GLI": _rules_2023(3, 50),
        "SSA": _rules_2023(3, 50),
        "PED": _rules_2023(3, 50),
        "MEN": _rules_2023(1, 50),
        "MET": _rules_2023(1, 2),
    },
    "lesionwise-2024": {
        "GLI": LesionRules(
            # The official program leaves SNFH at 3 by a slip of spelling; the rankings were made with it.
            dilations={"WT": 3, "TC": 3, "ET": 3, "RC": 5, "NETC": 5, "SNFH": 3},
            thresholds={"WT": 20, "TC": 20, "ET": 10, "RC": 20, "NETC": 20, "SNFH": 20},
            penalty=337,
            groups_predictions=True,
            merges={
                "NETC": ("ET", "RC"),
                "ET": ("NETC", "RC"),
                "RC": ("ET", "NETC"),
                "SNFH": ("ET", "RC", "NETC"),
            },
            nsd_tolerances_mm=NSD_TOLERANCES_MM,
            measures_affine=True,
        ),
        "MET": _rules_2024((*ADULT, "RC", "NETC"), 1, 2, penalty=None, **_THROUGH_NECROSIS),
        "PED": _rules_2024(PAEDIATRIC, 5, 10),
        "SSA": _rules_2024((*ADULT, "NETC"), 3, 50, **_THROUGH_NECROSIS),
        "MEN": replace(_rules_2023(1, 50), nsd_tolerances_mm=NSD_TOLERANCES_MM),
        "MEN-RT": _rules_2024(("GTV",), 1, 50, penalty=None, filters_by_volume=True, penalises_false=False),
    },
    PANOPTICA: {
        "MET": InstanceRules((*ADULT, "RC"), splits_by_size=True),
        "PED": InstanceRules(PAEDIATRIC),
        "GoAT": InstanceRules(ADULT),
        "GLI": InstanceRules(tuple(EDITIONS["2024"].regions)),
        "MEN": InstanceRules(ADULT),
        "MEN-RT": InstanceRules(("GTV",)),
    },
}
SCORINGS = ("legacy", *LESION_RULES)
TASKS = tuple(dict.fromkeys(task for of_scoring in LESION_RULES.values() for task in of_scoring))


def _regions_in(edition: Edition) -> Regions:
    """The 2024 rules also fit older adult cases, in which there is just no cavity."""
    if edition.task:
        return edition.regions
    latest = EDITIONS["2024"]
    return {
        region: tuple(value for tissue, value in edition.labels.items() if latest.labels[tissue] in values)
        for region, values in latest.regions.items()
    }


@cache
def _case_rules(scoring: str, task: str | None, edition: Edition) -> CaseRules:
    if not task:
        return CaseRules(edition.regions)
    lesions, known = LESION_RULES[scoring][task], _regions_in(edition)
    return CaseRules({region: known[region] for region in lesions.regions if region in known}, lesions)


def _has_rules(scoring: str, task: str, edition: Edition) -> bool:
    if task not in LESION_RULES[scoring]:
        return False
    if edition.task:  # in 2023, children's tumours had the adult labels
        return task == edition.task and scoring != "lesionwise-2023"
    return bool(_case_rules(scoring, task, edition).regions)


def choose_scoring(
    editions: Mapping[str, Edition],
    name: str | None = None,
    task: str | None = None,
    *,
    only_whole_tumour: bool = False,
    tolerance: float | None = None,
) -> Scoring:
    """`editions` is by case id. By default the scoring follows the edition, and the task each case's id."""
    name = name and name.lower()
    task = next((each for each in TASKS if task and each.lower() == task.lower()), task)
    if name and name not in SCORINGS:
        raise InputError(f"There is no scoring {name!r}. Choose from: {', '.join(SCORINGS)}.")
    if task and task not in TASKS:
        raise InputError(f"There are no rules for the task {task!r}. Choose from: {', '.join(TASKS)}.")
    if name == PANOPTICA and tolerance is not None:
        raise InputError(f"{PANOPTICA} has tolerances of its own. Leave out --tolerance.")
    edition = pooled_edition(editions.values())
    tasks = {case_id: task or task_of(case_id) or edition.task or "GLI" for case_id in editions}

    def lacking_rules(scoring: str) -> str:
        unknown = {
            each for each in tasks.values() if scoring != "legacy" and not _has_rules(scoring, each, edition)
        }
        if unknown & LESION_RULES.get(scoring, {}).keys():
            return f"task {', '.join(sorted(unknown))} in edition {edition.name}"
        return f"task {', '.join(sorted(unknown))}" if unknown else ""

    no_official_rules = lacking_rules(edition.scoring)
    name = name or ("legacy" if no_official_rules else edition.scoring)
    caveats = []
    if name != PANOPTICA and (no_official_rules or name != edition.scoring):  # 2026 reused the earlier data
        kind = "whole-region metrics" if name == "legacy" else "rules"
        caveats.append(
            f"these {kind} are not the official ones for {no_official_rules or f'edition {edition.name}'}"
        )

    regions = list(edition.regions)
    if name == "legacy":
        tasks = {}
    elif lacking := lacking_rules(name):
        raise InputError(f"{name} has no rules for {lacking}. Use --scoring legacy for whole-region metrics.")
    else:
        in_use = [LESION_RULES[name][each] for each in set(tasks.values())]
        if name == PANOPTICA and len(in_use) > 1:
            raise InputError(f"{PANOPTICA} scores one task at a time. Name it with --task.")
        reported = set.intersection(*(set(rules.regions) - set(rules.unreported) for rules in in_use))
        regions = [region for region in _regions_in(edition) if region in reported]
        if not (task or edition.task or all(map(task_of, editions))):
            caveats.append("GLI is assumed where an id names no task; pass --task for another")
    return Scoring(
        name,
        regions=("WT",) if only_whole_tumour else tuple(regions),
        of_case={case: _case_rules(name, tasks.get(case), own) for case, own in editions.items()},
        whole_regions=RegionRules(leaves_out_absent=name == PANOPTICA, tolerance=tolerance),
        tasks=tuple(sorted(set(tasks.values()))),
        edition=edition.name,
        caveat="; ".join(caveats),
    )
