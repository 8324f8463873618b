"""Training variants x folds of a dataset, on this machine or through Slurm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from nnunet_axial.data.run_folders import locate_run
from nnunet_axial.errors import InputError
from nnunet_axial.recipes.choices import choose
from nnunet_axial.recipes.variants import DEFAULT_VARIANT
from nnunet_axial.terminal import console
from nnunet_axial.training.budget import Budget, parse_budget
from nnunet_axial.training.local import local_devices, run_locally
from nnunet_axial.training.preview import GIB, Preview, preview, room_on
from nnunet_axial.training.runs import Run
from nnunet_axial.training.slurm import check_slurm, submit_to_slurm
from nnunet_axial.training.study import prepare_study

MOST_SEEDS = 100


@dataclass(frozen=True)
class Training:
    folders: list[Path]  # one for each variant and seed, in their order
    jobs: dict[str, str] = field(default_factory=dict)  # under Slurm, each submitted run's job id
    logs: Path | None = None  # Slurm's
    previews: list[Preview] = field(default_factory=list)  # of a dry run
    awaits_first_stage: bool = False  # under Slurm, a cascade must be submitted again once that has run


def train_variants(
    dataset: int | str,
    variants: str | Sequence[str] = (),
    *,
    folds: Sequence[int | str] = (),
    settings: Mapping[str, object] | None = None,
    start_from: Path | str | None = None,
    tag: str | None = None,
    configuration: str | None = None,
    plans: str = "nnUNetPlans",
    patients: Path | str | None = None,
    budget: str | timedelta | None = None,
    seeds: int = 1,
    npz: bool = False,
    device: str | None = None,
    slurm: Mapping[str, str] | None = None,
    dry_run: bool = False,
    card_gib: float | None = None,
    report: Callable[[str], None] = console.print,
) -> Training:
    """Skips finished runs and resumes unfinished ones. With `slurm`, sbatch's options, it only submits them.

    If a run fails the others still finish, and then this raises. A dry run only gives `previews`,
    for a card of `card_gib` if there is none here.
    """
    settings = dict(settings or {})
    if start_from:
        settings["start_from"] = str(locate_run(start_from).resolve())
    names = [variants] if isinstance(variants, str) else variants
    choices = choose(
        names or ["aabts-concat" if start_from else DEFAULT_VARIANT], settings, configuration, tag
    )
    wanted_folds = list(dict.fromkeys(map(_fold_named, folds)))
    for choice in choices:
        if choice.ignored:
            report(f"{choice.name} has no setting {', '.join(choice.ignored)}, and keeps its own way.")
    if card_gib and not dry_run:
        raise InputError("--card-gib goes with --dry-run.")
    if slurm is not None and not dry_run:
        check_slurm(slurm)
    if budget is not None and (slurm is not None or dry_run):
        raise InputError(
            "--budget times real steps on this machine, so it goes with neither --slurm nor --dry-run."
        )
    if not 1 <= seeds <= MOST_SEEDS:
        raise InputError(f"--seeds takes a number from 1 to {MOST_SEEDS}.")
    devices = local_devices(device) if slurm is None and not card_gib else []
    timed = None if budget is None else Budget(parse_budget(budget), str(devices[0]), report)

    study = prepare_study(dataset, choices, wanted_folds, plans, patients, dry_run, timed, seeds)
    for note in study.notes:
        report(note)
    folders = list(dict.fromkeys(run.model_folder for run in study.runs))
    if dry_run:
        kind = devices[0].type if devices else (device or "cuda").partition(":")[0]
        room = min(map(room_on, devices)) if devices else card_gib and card_gib * GIB
        return Training(
            folders, previews=[preview(name, task, kind, room) for name, task in study.tasks.items()]
        )
    for runs in (study.first_stages, study.runs):
        if not (waiting := _unfinished(runs, npz, report)):
            continue
        if slurm is not None:
            logs = folders[0].parent / "slurm"
            job_ids = submit_to_slurm(waiting, device or "cuda", slurm, logs, npz)
            jobs = {run.title: job for run, job in zip(waiting, job_ids, strict=True)}
            return Training(folders, jobs, logs, awaits_first_stage=runs is study.first_stages)
        if failures := run_locally(waiting, devices, npz, report):
            raise InputError("\n".join(failures))
    return Training(folders)


def _unfinished(runs: Sequence[Run], probabilities: bool, report: Callable[[str], None]) -> list[Run]:
    waiting = []
    for run in runs:
        if run.is_finished(probabilities):
            report(f"{run.title}: already finished")
        else:
            waiting.append(run)
    return waiting


def _fold_named(name: int | str) -> int | str:
    if name == "all":
        return name
    if not str(name).isdecimal():
        raise InputError(f"--fold takes a number or `all`, not {name!r}.")
    return int(name)
