"""What can go wrong, before a run and during one."""

import difflib
import enum
from collections.abc import Collection, Iterable
from typing import Any


class ModelError(ValueError):
    """A fault in the model, the data or the options, found before running."""


class InferenceError(RuntimeError):
    """A fault found while running.

    Attributes:
        row: The row's index from 0, or -1 for `prior` and `init`, or -2 if no row is at fault.
        site: The site's name.
        result: The partial result, sound for the rows before `row`.
        status: The `Status` of the failure.
        location: The site, state element or source line, as the message names it.
    """

    def __init__(
        self, message: str, row: int, site: str, result: Any, status: int = 0, location: str = ""
    ) -> None:
        super().__init__(message, row, site, result)
        self.row, self.site, self.result = row, site, result
        self.status, self.location = Status(status), location

    def __str__(self) -> str:
        return str(self.args[0])


class CollapseWarning(RuntimeWarning):
    """The answer rests on too few particles to be trusted."""


class ConvergenceWarning(RuntimeWarning):
    """Chains have not mixed, or a search has not settled, so the answer is not to be trusted."""


class Status(enum.IntEnum):
    """How a run ended. Compiled code cannot raise, so results carry this as an integer."""

    OK = 0
    NO_SURVIVORS = 1
    INVALID_PARAMETER = 2
    INVALID_WEIGHT = 3
    COUNT_OVERFLOW = 4
    PRECISION_LOST = 5
    PARTLY_MISSING = 6
    INFINITE_DATA = 7
    OVER_CAPACITY = 8
    NO_ROOM = 9
    RUNAWAY_LOOP = 10
    STALLED = 11
    PATHS_OVERFLOW = 12
    NEGATIVE_EXPONENT = 13


NO_ROW = -2  # in a program that has no time axis, or for a failure of the whole run


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` is probably a misspelling of."""
    by_lower_case = {str(choice).lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, choices: Collection[str]) -> str:
    """A sentence with the nearest choice, or with all of them if none is near."""
    if match := nearest(name, choices):
        return f"Did you mean {match!r}?"
    return f"The choices are {list(choices)}." if choices else "There are none."


def describe_row(row: int) -> str:
    if row < 0:
        return "before the first row"
    count = row + 1
    suffix = (
        "th" if count % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(count % 10, "th")
    )
    return f"at row {row} (the {count}{suffix})"
