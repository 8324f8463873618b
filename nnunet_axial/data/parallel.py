"""Work on many files at once. Threads suffice, because gzip and NumPy release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import joblib

from nnunet_axial.terminal import track

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_DEFAULT_WORKERS = 8  # beyond this the disk is the limit, and each worker holds a case in memory
BATCH = 256  # items queued at once


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], description: str, workers: int | None = None
) -> list[Result]:
    pool = ThreadPoolExecutor(workers or min(joblib.cpu_count(), MAX_DEFAULT_WORKERS))
    batches = (pool.map(function, items[start : start + BATCH]) for start in range(0, len(items), BATCH))
    try:
        return list(track(chain.from_iterable(batches), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)  # no thread may still be writing while the caller cleans up
