"""The column that labels the rows. The model takes one step a row, so it has to rise evenly."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from smcgpu.batch.config import Data
from smcgpu.batch.limits import MAX_FILLED_ROWS, check_file_size
from smcgpu.batch.numbers import cleaned, describe_cell, numbers
from smcgpu.batch.sheets import Sheet
from smcgpu.errors import ModelError
from smcgpu.inference.date_formats import parse_dates
from smcgpu.inference.time_steps import find_unordered_row, measure_spacing


def read_times(sheet: Sheet, data: Data, values_per_row: int) -> tuple[pd.Index, np.ndarray]:
    """Return the labels of all rows, and the index among them of each row of the file."""
    column = sheet.columns[str(data.time)]
    readings: list[pd.Index] = []
    for reading in _readings(sheet, column, data):
        if not any(reading.equals(other) for other in readings):
            readings.append(reading)
        if _fault(reading, "refuse") is None and reading.dtype.kind != "M":
            break
    sound = [each for each in readings if _fault(each, "refuse") is None]
    sound = sound or [each for each in readings if _fault(each, data.gaps) is None]
    if len(sound) > 1 and sound[0].dtype.kind == "M":
        at = int(np.argmax(sound[0] != sound[1]))
        raise ModelError(
            f"{sheet.where(column.index[at], data.time)}: {column.iloc[at]!r} may be "
            f'{sound[0][at]} or {sound[1][at]}. Give a time_format, such as "%d/%m/%Y".'
        )
    if not sound:
        at, advice = max(filter(None, (_fault(each, data.gaps) for each in readings)))
        raise ModelError(
            f"{sheet.where(column.index[at], data.time)}: {column.iloc[at]} follows "
            f"{column.iloc[at - 1]}, but {advice}."
        )
    times = sound[0].rename(data.time)
    if data.gaps == "fill":
        return _fill_gaps(sheet, times, values_per_row)
    return times, np.arange(len(times))


def _readings(sheet: Sheet, column: pd.Series, data: Data) -> Iterator[pd.Index]:
    """Each way in which all of the column is times."""
    if column.dtype.kind == "M" and not column.hasnans:
        yield pd.Index(column)
        return
    text = cleaned(column, data)
    unread = [text.index[text.isna()]] if text.hasnans else []
    found = False
    if not unread and not data.time_format:
        with contextlib.suppress(ModelError):
            yield pd.Index(numbers(sheet, [str(data.time)], data)[str(data.time)])
            found = True
    for dates in () if unread else parse_dates(text, data.time_format):
        if dates.hasnans:
            unread.append(text.index[dates.isna()])
        else:
            found = True
            yield pd.Index(dates)
    if not found:
        as_numbers = text.index[pd.to_numeric(text, errors="coerce").isna()]
        line = min(filter(len, [*unread, as_numbers]), key=len, default=text.index)[0]
        cause = describe_cell(
            column[line],
            "a time like the others. Expected numbers or dates, or a time_format that fits.",
        )
        raise ModelError(f"{sheet.where(line, data.time)}: {cause}")


def _convert_to_array(times: pd.Index) -> np.ndarray:
    return (times.tz_convert(None) if getattr(times, "tz", None) else times).to_numpy()  # type: ignore[attr-defined]


def _fault(times: pd.Index, gaps: str) -> tuple[int, str] | None:
    """The first row that does not follow from the one before, and what to do."""
    values = _convert_to_array(times)
    if (row_index := find_unordered_row(values)) is not None:
        return row_index, "times must rise. Sort the rows, and merge any that share a time"
    if (
        gaps == "ignore"
        or not (is_uneven := measure_spacing(values, gaps == "fill").is_uneven).any()
    ):
        return None
    if gaps == "fill":
        hint = 'gaps = "fill" needs every interval to be a multiple of the smallest. Set'
    else:
        hint = 'times must rise in even steps. Set gaps = "fill" to add the skipped times, or'
    return int(np.argmax(is_uneven)) + 1, f'{hint} gaps = "ignore" to take each row as one step'


def _fill_gaps(sheet: Sheet, times: Any, values_per_row: int) -> tuple[pd.Index, np.ndarray]:
    """Return evenly spaced labels, and the index among them of each of `times`."""
    step_counts = measure_spacing(_convert_to_array(times), allow_gaps=True).step_counts
    if not step_counts.sum() < MAX_FILLED_ROWS:
        gap_index = int(np.argmax(step_counts))
        raise ModelError(
            f"{sheet.where(sheet.columns[times.name].index[gap_index + 1], times.name)}: "
            f"{times[gap_index + 1]} follows {times[gap_index]}, so filling the gaps would make "
            f"over {MAX_FILLED_ROWS:,} rows, which is the limit."
        )
    row_indices = np.concatenate([[0], step_counts]).cumsum().astype(int)
    if row_indices[-1] < len(times):
        return times, row_indices
    row_count = int(row_indices[-1]) + 1
    check_file_size(sheet.path, 8 * row_count * values_per_row)
    # Offsets from the first time, in wrapping unsigned arithmetic, keep any integer type exact.
    is_integer = times.dtype.kind in "iu"
    values = pd.Series(times.to_numpy().astype(np.uint64) if is_integer else times, row_indices)
    offsets = (values - values[0]).reindex(range(row_count)).interpolate()
    labels: Any = (offsets.round().astype(np.uint64) if is_integer else offsets) + values[0]
    if times.dtype.kind == "M" and (times == times.normalize()).all():
        labels = _round_to_calendar(labels, times)
    labels = labels.astype(times.dtype)
    labels.iloc[row_indices] = times
    return pd.Index(labels, name=times.name), row_indices


def _round_to_calendar(labels: pd.Series, dates: pd.DatetimeIndex) -> pd.Series:
    """Round to midnight, and to the start or the end of a month if all `dates` are one."""
    days = labels.dt.tz_localize(None).dt.round("D")
    if (is_month_end := dates.is_month_end.all()) or (dates.day == 1).all():
        starts = (days + pd.Timedelta(days=14)).dt.to_period("M").dt.to_timestamp()
        days = starts - pd.Timedelta(days=int(is_month_end))
    return days.dt.tz_localize(dates.tz, nonexistent="shift_forward", ambiguous=True)
