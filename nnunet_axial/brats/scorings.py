"""The official scorings, and which of them fits a set of cases."""

from collections.abc import Mapping
from functools import cache

from nnunet_axial.brats.editions import EDITIONS, Edition, pooled_edition, task_of
from nnunet_axial.errors import InputError
from nnunet_axial.scoring.scorings import CaseRules, LesionRules, RegionRules, Scoring


def _rules_2023(dilations: int, threshold: int) -> LesionRules:
    regions = ("WT", "TC", "ET")
    return LesionRules(dict.fromkeys(regions, dilations), dict.fromkeys(regions, threshold), penalty=374)


LESION_RULES = {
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
            nsd_tolerances_mm=(0.5, 1.0),
        ),
        "MET": LesionRules(
            dilations=dict.fromkeys(("WT", "TC", "ET", "RC", "NETC"), 1),
            thresholds=dict.fromkeys(("WT", "TC", "ET", "RC", "NETC"), 2),
            penalty=None,
            groups_predictions=True,
            merges={"ET": ("NETC",)},
            nsd_tolerances_mm=(0.5, 1.0),
            unreported=("NETC",),
        ),
    },
}
SCORINGS = ("legacy", *LESION_RULES)
TASKS = tuple(LESION_RULES["lesionwise-2023"])


MEASURE_AFFINE = ("lesionwise-2024",)  # the other programs read the header's voxel sizes


@cache
def _case_rules(scoring: str, task: str | None, edition: Edition) -> CaseRules:
    if not task:
        return CaseRules(edition.regions)
    lesions = LESION_RULES[scoring][task]
    # The 2024 rules also fit older cases, in which there is just no cavity.
    latest = EDITIONS["2024"]
    regions = {}
    for region in lesions.dilations:
        tissues = [tissue for tissue in edition.labels if latest.labels[tissue] in latest.regions[region]]
        regions[region] = tuple(edition.labels[tissue] for tissue in tissues)
    return CaseRules(regions, lesions)


def choose_scoring(
    editions: Mapping[str, Edition],
    name: str | None = None,
    task: str | None = None,
    *,
    only_whole_tumour: bool = False,
    tolerance: float | None = None,
) -> Scoring:
    """`editions` is by case id. By default the scoring follows the edition, and the task each case's id."""
    name, task = name and name.lower(), task and task.upper()
    if name and name not in SCORINGS:
        raise InputError(f"There is no scoring {name!r}. Choose from: {', '.join(SCORINGS)}.")
    if task and task not in TASKS:
        raise InputError(f"There are no rules for the task {task!r}. Choose from: {', '.join(TASKS)}.")
    edition = pooled_edition(editions.values())
    tasks = {case_id: task or task_of(case_id) or "GLI" for case_id in editions}

    def lacking_rules(scoring: str) -> str:
        if not edition.has_official_scoring:
            return f"edition {edition.name}"
        unknown = set(tasks.values()) - set(LESION_RULES[scoring]) if scoring in LESION_RULES else ()
        return f"task {', '.join(sorted(unknown))}" if unknown else ""

    no_official_rules = lacking_rules(edition.scoring)
    name = name or ("legacy" if no_official_rules else edition.scoring)
    caveats = []
    if no_official_rules or name != edition.scoring:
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
        reported = set.intersection(*(set(rules.dilations) - set(rules.unreported) for rules in in_use))
        regions = [region for region in EDITIONS["2024"].regions if region in reported]
        if not task and not all(map(task_of, editions)):
            caveats.append("GLI is assumed where an id names no task; pass --task for another")
    return Scoring(
        name,
        regions=("WT",) if only_whole_tumour else tuple(regions),
        of_case={case: _case_rules(name, tasks.get(case), own) for case, own in editions.items()},
        whole_regions=RegionRules(tolerance=tolerance),
        tasks=tuple(sorted(set(tasks.values()))),
        edition=edition.name,
        caveat="; ".join(caveats),
        measures_affine=name in MEASURE_AFFINE,
    )
