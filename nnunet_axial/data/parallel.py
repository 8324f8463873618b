"""Work on many cases at once, where a bad one must not stop the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import joblib

from nnunet_axial.errors import InputError, faults_of
from nnunet_axial.terminal import track

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_DEFAULT_WORKERS = 8  # beyond this the disk is the limit, and each worker holds a case in memory
BATCH = 256  # items queued at once
CASES_WORTH_PROCESSES = 100  # they take a second to start


@dataclass(frozen=True)
class Outcomes(Generic[Result]):
    results: dict[str, Result] = field(default_factory=dict)  # by case id
    faults: list[str] = field(default_factory=list)  # of the other cases


def map_cases(
    function: Callable[[Item], Result],
    cases: Mapping[str, Item],
    description: str,
    workers: int | None = None,
    *,
    holds_gil: bool = False,
) -> Outcomes[Result]:
    """Threads suffice for gzip and NumPy. Work that `holds_gil` needs processes to fill many cores."""
    attempt, items = partial(_attempt, function), list(cases.values())
    if holds_gil and len(items) >= CASES_WORTH_PROCESSES:
        running = joblib.Parallel(workers or -1, return_as="generator")(map(joblib.delayed(attempt), items))
    else:
        running = _in_threads(attempt, items, workers)
    outcomes: Outcomes[Result] = Outcomes()
    with closing(running):
        for case_id, result in zip(cases, track(running, description, len(items)), strict=True):
            if isinstance(result, _Failure):
                outcomes.faults.extend(faults_of(case_id, result.error))
            else:
                outcomes.results[case_id] = result
    return outcomes


@dataclass(frozen=True)
class _Failure:
    error: InputError


def _attempt(function: Callable[[Item], Result], item: Item) -> Result | _Failure:
    try:
        return function(item)
    except InputError as error:
        return _Failure(error)


def _in_threads(function: Callable[[Item], Any], items: Sequence[Item], workers: int | None) -> Iterator[Any]:
    """Not joblib's threads, which run on after an error, while the caller is cleaning up."""
    pool = ThreadPoolExecutor(workers or min(joblib.cpu_count(), MAX_DEFAULT_WORKERS))
    try:
        for start in range(0, len(items), BATCH):
            yield from pool.map(function, items[start : start + BATCH])
    finally:
        pool.shutdown(cancel_futures=True)


def by_id(cases: Iterable[Any]) -> dict[str, Any]:
    return {case.id: case for case in cases}
