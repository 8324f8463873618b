"""Timing one job in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import psutil

SAMPLING_SECONDS = 0.1
STOCK_PREDICT = (
    "from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder as f; f()"
)


@dataclass(frozen=True)
class Job:
    arguments: tuple[str, ...]  # for Python; OUT stands for a new folder
    environment: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int
    note: str

    def __str__(self) -> str:
        spread = f" ±{(max(self.seconds) - min(self.seconds)) / 2:.2g}" if len(self.seconds) > 1 else ""
        return f"{median(self.seconds):.3g}{spread} s, {self.peak_bytes / 1e9:.1f} GB{self.note}"


@cache
def measure(job: Job, folder: Path, deadline: float | None = None) -> Timing | str:
    """A whole command's time, or the timings that a workload prints. Text if it failed."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, open(Path(scratch, "log"), "w+") as log:
        command = [
            sys.executable,
            *(word.replace("OUT", f"{scratch}/out", word.startswith("OUT")) for word in job.arguments),
        ]
        limit = ["timeout", str(max(1, int(deadline - time.time())))] if deadline else []
        environment = os.environ | dict(job.environment) | {"nnUNet_results": scratch}
        start = time.perf_counter()
        process = subprocess.Popen(limit + command, stdout=log, stderr=log, env=environment)
        peak_bytes = _wait_for(process)
        elapsed = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode:
        print(output[-1500:], file=sys.stderr)
        return "out of time" if deadline and time.time() > deadline - 2 else "failed"
    result = re.search(r"^RESULT (.*)", output, re.MULTILINE)
    seconds, gpu_bytes = json.loads(result[1]) if result else ([elapsed], None)
    waited = re.search(r"waited \d+% for data", output) if gpu_bytes else None
    return Timing(seconds, gpu_bytes or peak_bytes, f", {waited[0]}" if waited else "")


def _wait_for(process: subprocess.Popen) -> int:
    """The peak memory of the process with all its workers. The libraries that they share are left out."""
    root, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            usages = [each.memory_info() for each in (root, *root.children(recursive=True))]
            peak = max(peak, sum(usage.rss - usage.shared for usage in usages))
        time.sleep(SAMPLING_SECONDS)
    return peak


def table_row(title: str, theirs: Timing | str, ours: Timing | str, target: str) -> str:
    has_ratio = isinstance(theirs, Timing) and isinstance(ours, Timing)
    ratio = f"{median(theirs.seconds) / median(ours.seconds):.2f}x" if has_ratio else ""
    return f"| {title} | {theirs} | {ours} | {ratio} | {target and target + 'x'} |"
