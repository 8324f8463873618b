"""The repeats of a run under several seeds, and the one name for them all."""

import re
from pathlib import Path

from nnunet_axial.data.run_folders import RunName, locate_run, runs_beside
from nnunet_axial.errors import InputError

ALL_SEEDS = "-seeds"
_ONE_SEED = re.compile(r"-seed(\d+)$")


def repeat_suffix(seed: int) -> str:
    return f"seed{seed}"


def without_seed(name: str) -> str:
    return _ONE_SEED.sub("", name)


def locate_repeats(run: Path | str) -> list[Path]:
    """Every repeat for `RUN-seeds`, and for `RUN` if it has only repeats. Otherwise that one run."""
    try:
        if (found := locate_run(run)).exists():
            return [found]
    except InputError:
        if not _repeats_called(run):
            raise
    return _repeats_called(run) or [Path(run)]


def _repeats_called(run: Path | str) -> list[Path]:
    wanted, by_seed = re.split("[/:]", Path(run).name)[-1].removesuffix(ALL_SEEDS), []
    for folder in runs_beside(run):
        name, seed = RunName.of(folder), _ONE_SEED.search(folder.name)
        if name and seed and wanted in (without_seed(name.configuration), without_seed(folder.name)):
            by_seed.append((int(seed[1]), folder))
    if len(stems := {without_seed(folder.name) for _, folder in by_seed}) > 1:
        raise InputError(f"{run} fits the repeats of {' and '.join(sorted(stems))}. Give its whole name.")
    return [folder for _, folder in sorted(by_seed)]
