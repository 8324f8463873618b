"""The cost of scoring, and how often a comparison raises a false alarm.

python benchmarks/scoring.py speed [PREDICTIONS REFERENCES]    # without folders, on phantoms
python benchmarks/scoring.py alarms | seeds
"""

import argparse
import os
import resource
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import stats

from nnunet_axial.brats.editions import EDITIONS
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.conventions import BratsOptions, Convention, choose_convention
from nnunet_axial.data.cases import Pairing
from nnunet_axial.data.nifti import read_labels, write_labels
from nnunet_axial.data.sources import open_source
from nnunet_axial.evaluation.evaluate import score_cases
from nnunet_axial.scoring.morphology import components
from nnunet_axial.scoring.scorings import CaseRules
from nnunet_axial.scoring.statistics import paired_differences, seed_noise

# As recorded on two AMD EPYC cores with an older NumPy. They are not run here.
OFFICIAL_CPU_SECONDS = {"legacy": 3.8, "lesionwise-2023": 3.5, "lesionwise-2024": 65.0, "panoptica-2026": 1.6}
MIN_TUMOUR_VOXELS = 20_000  # toy shapes would flatter the mean
SPECKS = (5_000, 100_000)
REPEATS = 3


def brats(scoring: str | None = None) -> Convention:
    return choose_convention([], options=BratsOptions("2024", scoring))


def paired(predictions: Path, references: Path) -> list[Pairing]:
    convention = brats()
    with open_source(references) as true_source, open_source(predictions) as found_source:
        true = convention.find_references(true_source).paths
        cases = convention.pair(convention.find_predictions(found_source, true).paths, true)
    sizes = [np.count_nonzero(read_labels(case.reference.path).voxels) for case in cases]
    return [case for case, size in zip(cases, sizes, strict=True) if size >= MIN_TUMOUR_VOXELS]


def phantom_pairs(folder: Path) -> tuple[Path, Path]:
    (folder / "predictions").mkdir()
    for case in write_phantoms(folder / "references", 3, shape=(240, 240, 155), edition="2023"):
        reference = read_labels(folder / "references" / case / f"{case}-seg.nii.gz")
        moved = np.roll(reference.voxels, (2, 1, 1), axis=(0, 1, 2))
        write_labels(folder / "predictions" / f"{case}.nii.gz", moved, reference)
    return folder / "predictions", folder / "references"


def with_specks(case: Pairing, count: int, folder: Path) -> list[Pairing]:
    """The case's reference as its own prediction, with single voxels strewn over the whole image."""
    reference, random = read_labels(case.reference.path), np.random.default_rng(0)
    labels = reference.voxels.copy()
    labels[tuple(random.integers(labels.shape, size=(count, 3)).T)] = random.integers(1, 4, count)
    (folder / "true").mkdir(parents=True)
    shutil.copy(case.reference.path, folder / "true")
    write_labels(folder / f"{case.case.id}_pred.nii.gz", labels, reference)
    print(f"\n{components(labels > 0)[1]:,} components")
    return paired(folder / f"{case.case.id}_pred.nii.gz", folder / "true")


def time_scorings(cases: list[Pairing]) -> None:
    print("scoring          CPU s a case  range of cases  official  ratio  wall s a case, all cores")
    for name, official in OFFICIAL_CPU_SECONDS.items():
        convention = brats(name)
        scoring = convention.scoring(cases)
        if name == "legacy":  # the cases are read as 2024's, but the official program had three regions
            three = CaseRules({region: EDITIONS["2024"].regions[region] for region in ("WT", "TC", "ET")})
            scoring = replace(scoring, of_case=dict.fromkeys(scoring.of_case, three))
        seconds = np.empty((REPEATS, len(cases)))
        for repeat, number in np.ndindex(seconds.shape):
            start = time.process_time()
            score_cases([cases[number]], convention, scoring, False, 1)
            seconds[repeat, number] = time.process_time() - start
        start = time.perf_counter()
        score_cases(cases, convention, scoring, False, None)
        wall, each = (time.perf_counter() - start) / len(cases), np.median(seconds, axis=0)
        print(
            f"{name:<16} {each.mean():12.3f}  {each.min():6.2f} to {each.max():4.2f}  {official:8.1f}  "
            f"{official / each.mean():5.1f}  {wall:.3f}"
        )
    print(f"peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def speed(folders: list[Path]) -> None:
    with TemporaryDirectory() as scratch:
        cases = paired(*(folders or phantom_pairs(Path(scratch))))
        print(f"{len(cases)} cases, {os.cpu_count()} cores, reading included")
        time_scorings(cases)
        for count in SPECKS:
            time_scorings(with_specks(cases[0], count, Path(scratch, f"specks-{count}")))


def null_differences(kind: str, patients: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """21 scores of two equally good models. A patient's scans share most of their luck."""
    shape = (2, patients.max() + 1, 21)
    luck = random.normal(size=shape)[:, patients] + random.normal(0, 0.3, (2, len(patients), 21))
    if kind == "related":  # as Dice, IoU and sensitivity are
        luck = 0.5 * luck + luck[..., :1]
    if kind == "skewed":  # as HD95 is: tied small values, and now and then the penalty
        luck = np.where(luck > 1.7, 374, np.sqrt(np.ceil(np.exp(luck))))
    return luck[1] - luck[0]


def alarm_rows(trials: int) -> Iterator[str]:
    random = np.random.default_rng(0)
    for count, most_scans in ((12, 1), (40, 1), (40, 5)):
        for kind in ("independent", "related", "skewed"):
            alarms, covered = 0, []
            for _ in range(trials):
                patients = np.repeat(np.arange(count), random.integers(1, most_scans + 1, count))
                found = paired_differences(null_differences(kind, patients, random), list(map(str, patients)))
                alarms += any(difference.established for difference in found)
                covered += [difference.low <= 0 <= difference.high for difference in found]
            low, high = stats.binomtest(alarms, trials).proportion_ci()
            rate = f"{alarms / trials:.1%} ({low:.1%} to {high:.1%})"
            yield f"{count:8}  {most_scans:10}  {kind:<11}  {rate:<26}  {np.mean(covered):.1%}"


def seed_alarm_rows(trials: int) -> Iterator[str]:
    """Two equally good recipes, 52 patients and 4 scores. A seed moves all of a run's cases alike."""
    random, patients = np.random.default_rng(0), list(map(str, range(52)))
    for seeds, spread in product(((1, 1), (1, 3), (2, 2), (3, 3), (5, 5)), (0, 0.2, 1)):
        alarms, covered = 0, []
        for _ in range(trials):
            first, second = (
                random.normal(size=(1, 52, 4))
                + random.normal(size=(count, 52, 4))
                + random.normal(0, spread, (count, 1, 4))
                for count in seeds
            )
            noises = list(map(seed_noise, first.mean(1).T, second.mean(1).T))
            found = paired_differences(second.mean(0) - first.mean(0), patients, noises=noises)
            alarms += any(difference.established for difference in found)
            covered += [difference.low <= 0 <= difference.high for difference in found]
        yield f"{seeds[0]} and {seeds[1]}  {spread:12}  {alarms / trials:26.1%}  {np.mean(covered):.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "alarms", "seeds"], nargs="?", default="speed")
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    if len(arguments.folders) not in (0, 2):
        parser.error("give both PREDICTIONS and REFERENCES, or neither")
    if arguments.what == "speed":
        speed(arguments.folders)
    elif arguments.what == "seeds":
        print("seeds    their spread  reports with a false alarm  intervals that hold 0")
        for row in seed_alarm_rows(arguments.trials):
            print(row, flush=True)
    else:
        print("patients  most scans  scores       reports with a false alarm  intervals that hold 0")
        for row in alarm_rows(arguments.trials):
            print(row, flush=True)
