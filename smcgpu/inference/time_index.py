"""Validation of a pandas index as the times of a call's rows. Only such an index loads pandas."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from smcgpu.errors import ModelError, describe_row
from smcgpu.inference.time_steps import compute_intervals, find_unordered_row, measure_spacing

_YEAR_RANGE = (1000, 2999)
_MIN_TIMESTAMP = 10**7  # YYYYMMDD and epoch seconds are larger, and row numbers seldom are
_MAX_HOLIDAY_FRACTION = 0.1
_UTC_OFFSET_HOURS = (0, 14)  # one of these restores the local date in any time zone
_ORDER_HINT = (
    "times must increase. Sort the rows with sort_index(), and merge any that share a time"
)
_SPACING_HINT = (
    "times must increase in even steps, since each row is one step of the model. Add the missing "
    "times as rows of NaN with asfreq() or reindex(), or pass the intervals as a column of inputs"
)


class TimeViolation(NamedTuple):
    row_index: int
    hint: str

    def build_error(self, label: Any, previous_label: Any, row_index: int) -> ModelError:
        return ModelError(
            f"The index has {label} after {previous_label} {describe_row(row_index)}, but "
            f"{self.hint}. To take the rows as they are, use reset_index(drop=True)."
        )


def check_time_index(index: Any, inputs: Mapping[str, Any]) -> None:
    """Raise `ModelError` if `index` holds times that are unordered or unevenly spaced.

    Args:
        index: A pandas index.
        inputs: The call's input arrays, rows first, one of which may hold the intervals.
    """
    times = index.factorize(sort=True)[0] if _has_calendar_levels(index) else extract_times(index)
    if times is not None and (violation := find_violation(times, inputs, has_frequency(index))):
        row_index = violation.row_index
        raise violation.build_error(index[row_index], index[row_index - 1], row_index)


def has_frequency(index: Any) -> bool:
    """Whether pandas generated `index` from a calendar rule, such as business hours."""
    return index.dtype.kind in "mM" and getattr(index, "freq", None) is not None


def has_row_numbers(index: Any) -> bool:
    """Whether `index` is pandas' default numbering, possibly filtered, sorted or concatenated."""
    if index.name is not None or index.dtype.kind not in "iu":
        return False
    return not _has_years(index) and index.min() < _MIN_TIMESTAMP


def extract_times(index: Any) -> np.ndarray | None:
    """Return numbers, dates in UTC, durations or text that may be dates; None for other labels."""
    import pandas as pd

    if isinstance(index, pd.MultiIndex):
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        varying = [level for level in levels if level.nunique(dropna=False) > 1]
        return extract_times(varying[0]) if len(varying) == 1 else None
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        index = pd.DatetimeIndex(pd.to_datetime(index, utc=True))
    elif index.dtype == object and index.inferred_type != "string":
        index = index.infer_objects()
    if index.inferred_type == "string":
        is_dated = not index.hasnans and re.search(r"\d{4}", index[0])
        return index.to_numpy(str) if is_dated else None
    if not isinstance(index, pd.PeriodIndex) and index.dtype.kind not in "iufmM":
        return None
    if index.hasnans:
        row_index = int(np.argmax(index.isna()))
        raise ModelError(f"The index has no time {describe_row(row_index)}. Drop that row.")
    if isinstance(index, pd.PeriodIndex):
        ordinals = index.astype("int64").to_numpy()
        return ordinals.astype("datetime64[D]") if index.freqstr == "D" else ordinals
    if index.dtype.kind == "M":
        dates = pd.DatetimeIndex(index)
        return (dates.tz_convert(None) if dates.tz else dates).to_numpy()
    return None if has_row_numbers(index) else index.to_numpy()


def find_violation(
    times: np.ndarray, inputs: Mapping[str, Any], ignore_spacing: bool = False
) -> TimeViolation | None:
    """Return None if any interpretation of `times` is valid, or else the one valid for longest."""
    violations = []
    for candidate in _interpret_times(times):
        if (violation := _find_first_violation(candidate, inputs, ignore_spacing)) is None:
            return None
        violations.append(violation)
    return max(violations, default=None)


def _has_years(index: Any) -> bool:
    return _YEAR_RANGE[0] <= index.min() and index.max() <= _YEAR_RANGE[1]


def _has_calendar_levels(index: Any) -> bool:
    """Whether the levels are numbers like (year, month), whose order alone can be checked."""
    if index.nlevels == 1 or any(dtype.kind not in "iuf" for dtype in index.dtypes):
        return False
    return _has_years(index.get_level_values(0))


def _interpret_times(times: np.ndarray) -> Iterator[np.ndarray]:
    """Text may be dates in several formats, and integers may be YYYYMM or YYYYMMDD."""
    if times.dtype.kind != "U":
        yield times
    elif np.strings.isdecimal(times).all():
        yield times.astype(float)
    if times.dtype.kind == "U" or (times.dtype.kind in "iu" and len(str(times[0])) in (6, 8)):
        import pandas as pd

        from smcgpu.inference.date_formats import parse_dates

        parsed = parse_dates(pd.Series(times.astype(str), dtype="string"))
        yield from (dates.to_numpy() for dates in parsed if not dates.hasnans)


def _find_first_violation(
    times: np.ndarray, inputs: Mapping[str, Any], ignore_spacing: bool
) -> TimeViolation | None:
    unordered_row = find_unordered_row(times)
    if unordered_row is None:
        if ignore_spacing or not (is_uneven := measure_spacing(times).is_uneven).any():
            return None
        if _is_business_daily(times):
            return None
        violation = TimeViolation(int(np.argmax(is_uneven)) + 1, _SPACING_HINT)
    else:
        violation = TimeViolation(unordered_row, _ORDER_HINT)
        if find_unordered_row(times, allow_repeats=True) is not None:
            return violation
    intervals = compute_intervals(times)
    return None if any(_encodes_intervals(x, intervals) for x in inputs.values()) else violation


def _is_business_daily(times: np.ndarray) -> bool:
    """Whether `times` are the weekdays of more than one week, less a few holidays."""
    if times.dtype.kind != "M":
        return False
    for offset in _UTC_OFFSET_HOURS:
        days = (times + np.timedelta64(offset, "h")).astype("datetime64[D]")
        if find_unordered_row(days) is None and np.is_busday(days).all():
            step_count = np.busday_count(days[0], days[-1])
            spans_weekend = step_count < (days[-1] - days[0]).astype(int)
            holiday_count = step_count + 1 - len(days)
            if spans_weekend and holiday_count <= 1 + _MAX_HOLIDAY_FRACTION * len(days):
                return True
    return False


def _encodes_intervals(array: Any, intervals: np.ndarray) -> bool:
    """Whether an element of an input, or its increment, is a monotone function of the intervals.

    The interval may be the one before the row or after it. A traced input is assumed to be one.
    """
    if not isinstance(array, np.ndarray):
        return True
    columns = array.reshape(len(array), -1).astype(float)
    order = np.argsort(intervals)
    is_tied = np.diff(intervals[order]) <= 1e-6 * intervals.max()
    for values in (columns[1:], columns[:-1], np.diff(columns, axis=0)):
        changes = np.diff(values[order], axis=0)
        tolerance = 1e-3 * np.ptp(values, axis=0)
        is_monotone = (changes >= -tolerance).all(0) | (changes <= tolerance).all(0)
        is_function = (abs(changes[is_tied]) <= tolerance).all(0)
        if (is_monotone & is_function & (tolerance > 1e-9 * abs(values).max(0))).any():
            return True
    return False
