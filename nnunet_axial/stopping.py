"""Ending work with a message, or on a signal, in a way that lets it clean up."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nnunet_axial.errors import InputError


class RunStopped(SystemExit, InputError):
    """An uncaught SystemExit has no traceback, so nnU-Net's commands show only the message."""


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except RunStopped:
        raise
    except InputError as error:
        raise RunStopped(str(error)) from error


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Unwind instead of dying, on a hang-up too, unless someone such as submitit handles the signal."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    unhandled = [
        number for number in numbers if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in unhandled:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
