"""Order and spacing of times, for data files and pandas indexes alike.

A model takes one step per row, so its times must increase in even steps. `times` is a vector of
numbers, `datetime64` or `timedelta64`, without missing values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

STEP_TOLERANCE = 0.07  # of a step: covers a 23-hour day, and times rounded to a few decimals
_MONTH_TOLERANCE = 0.12  # of a month: month ends on business days are 28 to 34 days apart
_MONTH_DAYS = 365.25 / 12
_NUMERIC_MONTHS = (1 / 12, _MONTH_DAYS, 86_400 * _MONTH_DAYS)  # in years, days and seconds


class Spacing(NamedTuple):
    """Both arrays have one element for each pair of consecutive times."""

    step_counts: np.ndarray  # floats, since a gap may exceed any integer type
    is_uneven: np.ndarray


def find_unordered_row(times: np.ndarray, allow_repeats: bool = False) -> int | None:
    """Return the index of the first time that is not after its predecessor."""
    is_unordered = times[1:] < times[:-1] if allow_repeats else times[1:] <= times[:-1]
    return int(np.argmax(is_unordered)) + 1 if is_unordered.any() else None


def compute_intervals(times: np.ndarray) -> np.ndarray:
    """Return the differences of nondecreasing times as floats, in days for dates and durations."""
    if times.dtype.kind in "mM":
        return np.diff(times) / np.timedelta64(1, "D")
    # Unsigned subtraction is exact even where the signed difference overflows.
    return np.diff(times.astype(np.uint64 if times.dtype.kind in "iu" else float)).astype(float)


def measure_spacing(times: np.ndarray, allow_gaps: bool = False) -> Spacing:
    """Compare each interval of nondecreasing times with one step, or with any multiple of it."""
    intervals = compute_intervals(times)
    if not len(positive := intervals[intervals > 0]):
        return Spacing(intervals, intervals == 0)
    if allow_gaps:
        typical = positive[positive < 1.5 * positive.min()].mean()
    else:
        typical = np.partition(positive, middle := (len(positive) - 1) // 2)[middle]
    candidates = []
    for step, tolerance in _list_steps(typical, times.dtype.kind == "M"):
        ratios = intervals / step
        counts = np.round(ratios) if allow_gaps else np.ones_like(ratios)
        candidates.append(Spacing(counts, ~(abs(ratios - counts) <= tolerance)))
    return min(candidates, key=lambda spacing: spacing.is_uneven.sum())


def _list_steps(typical: float, is_date: bool) -> Iterator[tuple[float, float]]:
    """Yield each plausible step, with its tolerance as a fraction of it."""
    yield typical, STEP_TOLERANCE
    for month in (_MONTH_DAYS,) if is_date else _NUMERIC_MONTHS:
        month_count = max(round(typical / month), 1) if is_date else 1
        if abs(typical / month - month_count) <= _MONTH_TOLERANCE:
            yield month * month_count, _MONTH_TOLERANCE / month_count
