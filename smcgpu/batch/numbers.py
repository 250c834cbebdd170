"""Cells as numbers, however they are spelt. A spelling with two readings is refused."""

import functools
import math
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from smcgpu.batch import limits
from smcgpu.batch.cells import FLAG_DIGITS, MISSING_WORDS, UNCOMPUTED_FORMULA
from smcgpu.batch.config import Source
from smcgpu.batch.sheets import TEXT, Sheet
from smcgpu.errors import ModelError

_GROUPING = "[ '\u00a0\u2009\u202f\u2019]"
_GROUPED = r"[+-]?([1-9]\d{0,2}\.\d{3}|\d+)"
_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def numbers(sheet: Sheet, names: Sequence[str], source: Source) -> dict[str, np.ndarray]:
    """NaN is missing. A column of whole numbers with none missing has an integer type."""
    columns = {name: sheet.columns[name] for name in names}
    texts = {name: cleaned(x, source) for name, x in columns.items() if _is_text(x)}
    readings = {name: _readings(sheet, text, source.decimal) for name, text in texts.items()}
    certain = {mark for each in readings.values() if len(each) == 1 for mark in each}
    found = {name: _chosen(sheet, texts[name], each, certain) for name, each in readings.items()}
    found |= {name: _typed(sheet, x) for name, x in columns.items() if name not in texts}
    for code in source.missing:
        if not isinstance(code, str):
            found = {
                n: np.where(x == code, np.nan, x) if (x == code).any() else x
                for n, x in found.items()
            }
    return found


def cleaned(column: pd.Series, source: Source) -> pd.Series:
    """As text, without whatever stands for a missing value."""
    text = column.astype(TEXT)
    if text.str.contains(r"[^\x00-\x7f]").any():
        text = text.str.translate(_build_ascii_table())
    text = text.str.strip()
    codes = [code.lower() for code in source.missing if isinstance(code, str)]
    codes += [code.translate(_build_ascii_table()) for code in codes if not code.isascii()]
    return text.mask(text.str.lower().isin([*MISSING_WORDS, *codes]))


def describe_cell(cell: object, expected: str) -> str:
    """Return the clause of an error message that says why `cell` is not an `expected` value."""
    if isinstance(cell, str) and cell == UNCOMPUTED_FORMULA:
        return (
            "its formula has no stored value. Recalculate and save the workbook in a spreadsheet "
            "program, or replace the formula with its value."
        )
    return f"{cell!r} is not {expected}"


@functools.cache
def _build_ascii_table() -> dict[int, int]:
    """Map full-width forms and all decimal digits to ASCII. NFKC would also turn 10² into 102."""
    digits = filter(str.isdecimal, map(chr, range(0x20000)))
    table = {ord(digit): ord("0") + unicodedata.decimal(digit) for digit in digits}
    return table | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def _is_text(column: pd.Series) -> bool:
    nested = column.dtype == object and any(isinstance(x, list | np.ndarray) for x in column)
    return column.dtype.kind not in "biuf" and not nested


def _typed(sheet: Sheet, column: pd.Series) -> np.ndarray:
    if column.dtype != object:
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    shape = next(np.shape(np.array(x, object)) for x in column if isinstance(x, list | np.ndarray))
    if len(shape) > limits.MAX_DEPTH:
        raise limits.build_depth_error(f"{sheet.path}, column {column.name!r},")
    limits.check_cell_count(
        f"{sheet.path}, column {column.name!r},",
        (len(column), math.prod(shape)),
        int(column.count()) * math.prod(shape),
        "Store it as a .npy array.",
    )
    values = np.full((len(column), *shape), np.nan)
    for place, (line, cell) in enumerate(column.items()):
        try:
            if cell is not None and np.shape(cell) != shape:
                raise ValueError
            values[place] = np.array(cell, float)
        except (TypeError, ValueError, OverflowError):
            where = sheet.where(line, column.name)
            raise ModelError(f"{where} is not an array of numbers of shape {shape}.") from None
    return values


def _readings(sheet: Sheet, text: pd.Series, decimal: str | None) -> dict[str, np.ndarray]:
    """For each decimal mark under which all of the column is numbers, those numbers."""
    if text.str.fullmatch(_PLAIN).all() and decimal != ",":  # the usual case, quickly
        if not text.str.contains(".", regex=False).any():
            return dict.fromkeys(".,", _cast(text))
        if not text.str.fullmatch(_GROUPED).all():
            return {".": _cast(text)}
    text, found, faults = text.str.lower().str.replace("\u2212", "-"), {}, []
    for word, digit in FLAG_DIGITS.items():
        text = text.mask(text.eq(word).fillna(False), digit)
    for mark in decimal or ".,":
        group = f"({_GROUPING}|{',' if mark == '.' else '[.]'})"
        whole = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)"
        fits = text.str.fullmatch(rf"[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?")
        if fits.all():
            found[mark] = _cast(text.str.replace(group, "", regex=True).str.replace(",", "."))
        else:
            faults.append(text.index[~fits.fillna(True).to_numpy(bool)])
    if not found:
        line = min(faults, key=len)[0]
        cause = describe_cell(
            sheet.columns[str(text.name)][line],
            "a number like the others. If it stands for no value, list it in missing.",
        )
        raise ModelError(f"{sheet.where(line, text.name)}: {cause}")
    return found


def _chosen(
    sheet: Sheet, text: pd.Series, readings: dict[str, np.ndarray], certain: set[str]
) -> np.ndarray:
    """The other columns may say which mark is decimal. A point is, with no sign of the contrary."""
    first, *others = readings.values()
    if not others or not (differs := (first != others[0]) & (first == first)).any():
        return first
    if len(certain) == 1:
        return readings[min(certain)]
    if not certain and sheet.separator != ";" and not text.str.contains(",").any():
        return readings["."]
    line = text.index[differs][0]
    raise ModelError(
        f"{sheet.where(line, text.name)}: {text[line]!r} may be {first[differs][0]:g} or "
        f'{others[0][differs][0]:g}. Say which mark is decimal, with decimal = "." or ",".'
    )


def _cast(text: pd.Series) -> np.ndarray:
    if not text.hasnans and text.str.fullmatch(r"[+-]?\d{1,18}").all():
        return text.str.lstrip("+").astype("int64[pyarrow]").to_numpy(np.int64)
    return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
