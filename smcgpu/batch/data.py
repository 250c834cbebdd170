"""The series and the arrays that a config asks for, read from its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from smcgpu.batch.config import ArrayFile, Columns, Data, Source
from smcgpu.batch.numbers import numbers
from smcgpu.batch.sheets import Sheet, read_sheet
from smcgpu.batch.times import read_times
from smcgpu.errors import ModelError


class Table(NamedTuple):
    times: pd.Index
    observed: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]


def read_table(path: Path, data: Data) -> Table:
    sites, inputs = (
        x if isinstance(x, dict) else {n: n for n in x} for x in (data.observe, data.inputs)
    )
    if not (names := _names(*sites.values(), *inputs.values())):
        raise ModelError(f"No column of {path} is asked for. Name some in observe or in inputs.")
    sheet = read_sheet(path, data, _names(names, [data.time] if data.time else []))
    columns = numbers(sheet, names, data)
    values_per_row = sum(column[0].size for column in columns.values())
    times, places = read_times(sheet, data, values_per_row) if data.time else _untimed(sheet, data)
    if inputs and len(times) > len(places):
        raise ModelError(f"{path} skips rows, whose inputs would be unknown. Write them in.")
    return Table(times, *(_gathered(each, columns, places, len(times)) for each in (sites, inputs)))


def read_array(path: Path, source: ArrayFile) -> np.ndarray:
    """The named columns, or all of a file that has no header. One column is a vector."""
    sheet = read_sheet(path, source, None if source.columns is None else _names(source.columns))
    try:
        columns = numbers(sheet, list(sheet.columns), source)
    except ModelError as error:
        error.add_note("If the file has a header, name its columns." * (source.columns is None))
        raise
    wanted = source.columns or (list(columns) if len(columns) > 1 else next(iter(columns)))
    times, places = _untimed(sheet, source)
    array = _gathered({"": wanted}, columns, places, len(times))[""]
    numbered = array.ndim == 2 and (array[0] == np.arange(array.shape[1])).all()
    if numbered and sheet.separator and source.columns is None:
        raise ModelError(f"{path} starts with 0, 1, ..., which may be a header. Save it as .npy.")
    return array


def _names(*wanted: Columns) -> list[str]:
    return list(
        dict.fromkeys(n for each in wanted for n in ([each] if isinstance(each, str) else each))
    )


def _untimed(sheet: Sheet, source: Source) -> tuple[pd.Index, np.ndarray]:
    if sheet.empty and source.empty_rows is None:
        raise ModelError(
            f"{sheet.path}, {sheet.unit} {sheet.empty[0]} is empty, which may or may not be a row "
            'with no values. Set empty_rows = "missing" or "skip", or name the column of times.'
        )
    lines = next(iter(sheet.columns.values())).index
    places = np.arange(len(lines))
    if source.empty_rows == "missing":
        places += np.searchsorted(sheet.empty, lines)
    return pd.RangeIndex(int(places[-1]) + 1, name="row"), places


def _gathered(
    wanted: Mapping[str, Columns], columns: Mapping[str, np.ndarray], places: np.ndarray, rows: int
) -> dict[str, np.ndarray]:
    def array(own: Columns) -> np.ndarray:
        values = columns[own] if isinstance(own, str) else np.stack([columns[n] for n in own], 1)
        if rows == len(values):
            return values
        spaced = np.full((rows, *values.shape[1:]), np.nan)
        spaced[places] = values
        return spaced

    return {name: array(own) for name, own in wanted.items()}
