"""The exceptions that the commands show as a message instead of a traceback."""

from collections.abc import Iterable, Sequence


class InputError(Exception):
    """Something that the user can put right. The message names the file or setting, and the cause."""


class CaseError(InputError):
    """Everything that is wrong with one case."""

    def __init__(self, case_id: str, causes: Iterable[object]) -> None:
        self.causes = tuple(map(str, causes))
        self.faults = [f"{case_id}: {cause}" for cause in self.causes]
        super().__init__(case_id, self.causes)  # as arguments, so that it can be pickled

    def __str__(self) -> str:
        return "\n".join(self.faults)


def faults_of(case_id: str, error: InputError) -> list[str]:
    return error.faults if isinstance(error, CaseError) else [f"{case_id}: {error}"]


def refuse_faults(faults: Sequence[str], outcome: str = "Nothing was written.") -> None:
    if faults:
        count = f"{len(faults)} faults" if len(faults) > 1 else "1 fault"
        raise InputError("\n  ".join([f"Found {count}. {outcome}", *sorted(faults)]))
