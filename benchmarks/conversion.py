"""Time and memory of `nnunet-axial convert`, run as a user runs it.

python benchmarks/conversion.py speed DOWNLOAD    # copies of real cases, under new ids
python benchmarks/conversion.py memory            # up to 12,000 small cases
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from nnunet_axial.brats.cases import find_cases
from nnunet_axial.brats.editions import EDITIONS, candidate_editions
from nnunet_axial.brats.phantoms import write_phantoms
from nnunet_axial.data.nifti import read_volume, write_volume
from nnunet_axial.data.sources import open_source


def convert(source: Path, work: Path) -> tuple[float, float]:
    """Seconds and peak resident MiB of the whole command, start-up included."""
    environment = {
        **os.environ,
        "nnUNet_raw": str(work / "raw"),
        "nnUNet_preprocessed": "",
        "nnUNet_results": "",
    }
    command = [sys.executable, "-m", "nnunet_axial", "convert", str(source), "--id", "1"]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("The conversion failed.")
    shutil.rmtree(work / "raw")
    return seconds, usage.ru_maxrss / 1024


def case_folder(source: Path, number: int) -> Path:
    folder = source / f"BraTS2021_{number:05d}"
    folder.mkdir(parents=True)
    return folder


def speed(download: Path, count: int, work: Path) -> None:
    with open_source(download) as source:
        found = find_cases(source)
        cases = [
            case
            for case in found.cases
            if case.labels and [e.labels for e in candidate_editions(case.id)] == [EDITIONS["2021"].labels]
        ]
        if not cases:
            sys.exit(f"{download} has no labelled case of 2018-2021.")
        for number, case in enumerate(islice(cycle(cases), count)):
            folder = case_folder(work / "source", number)
            for role, path in {**case.images, "seg": case.labels}.items():
                shutil.copyfile(path, folder / f"{folder.name}_{role}{''.join(path.suffixes)}")
    runs = [convert(work / "source", work) for _ in range(3)]
    per_case = [seconds / count for seconds, _ in runs]
    print(f"{count} copies of {len(cases)} cases on {os.cpu_count()} cores, 3 runs")
    print(f"seconds a case: median {median(per_case):.3f}, from {min(per_case):.3f} to {max(per_case):.3f}")
    print(f"peak memory: {max(memory for _, memory in runs):.0f} MiB")


def memory(counts: list[int], work: Path) -> None:
    (case_id,) = write_phantoms(work / "template", 1, shape=(16, 16, 16))
    template = {path.name.removeprefix(case_id): read_volume(path) for path in work.glob("template/*/*")}
    random, written = np.random.default_rng(0), 0
    print("cases  seconds  peak MiB")
    for count in sorted(counts):
        for number in range(written, count):
            folder = case_folder(work / "source", number)
            for ending, volume in template.items():
                noise = 0 if "seg" in ending else random.integers(0, 9, volume.voxels.shape, np.int16)
                write_volume(folder / (folder.name + ending), volume.voxels + noise, volume)
        written = count
        seconds, peak = convert(work / "source", work)
        print(f"{count:5d}  {seconds:7.1f}  {peak:8.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    speed_options = commands.add_parser("speed")
    speed_options.add_argument("download", type=Path)
    speed_options.add_argument("--cases", type=int, default=40)
    commands.add_parser("memory").add_argument("--cases", type=int, nargs="+", default=[120, 1200, 12000])
    arguments = parser.parse_args()
    with TemporaryDirectory() as work:
        if arguments.command == "speed":
            speed(arguments.download, arguments.cases, Path(work))
        else:
            memory(arguments.cases, Path(work))
