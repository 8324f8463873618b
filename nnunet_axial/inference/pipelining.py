"""Reading and writing in the background while the device computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(
    items: Iterable[Item],
    read: Callable[[Item], Any],
    compute: Callable[[Any], Any],
    write: Callable[[Item, Any], Result],
    depth: int = 1,
) -> Iterator[tuple[Item, "Future[Result]"]]:
    """Yield each item, in order, with its outcome. `depth` items are read ahead and written behind."""
    with ThreadPoolExecutor(2 * depth) as threads:
        reading: list[tuple[Item, Future[Any]]] = []
        writing: list[tuple[Item, Future[Result]]] = []

        def compute_next() -> None:
            item, loaded = reading.pop(0)
            try:
                outcome = threads.submit(write, item, compute(loaded.result()))
            except Exception as error:
                outcome = Future()
                outcome.set_exception(error)
            writing.append((item, outcome))

        for item in items:
            reading.append((item, threads.submit(read, item)))
            if len(reading) > depth:
                compute_next()
            if len(writing) > depth:
                yield writing.pop(0)
        while reading:
            compute_next()
        yield from writing
