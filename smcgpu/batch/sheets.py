"""The cells of named columns, from a file of any kind. The names are what finds the header."""

import collections
import csv
import io
import itertools
import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import numpy as np
import pandas as pd
import python_calamine

from smcgpu.batch import limits
from smcgpu.batch.cells import UNCOMPUTED_FORMULA, RowKind, classify_hash_row
from smcgpu.batch.config import Source
from smcgpu.batch.text import read_text
from smcgpu.batch.workbook_layout import SheetLayout, format_column, scan_workbook
from smcgpu.errors import ModelError, nearest, suggest

TEXT: Final = "string[pyarrow]"

_SEPARATORS = ";\t,| "  # a tie goes to the first, so that a lone column may have decimal commas
_ABOVE_HEADER = 100  # lines at most
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TOTALS = re.compile(r"\s*(grand total|totals?|sum|mean|average):?\s*", re.IGNORECASE)
_FORMAT_ERRORS = (
    *(ValueError, KeyError, EOFError, MemoryError, csv.Error, zipfile.BadZipFile, zlib.error),
    *(ExpatError, ParseError, python_calamine.CalamineError),
)

Rows = Iterator[tuple[int, list[str]]]  # each with its line's number


class Sheet(NamedTuple):
    """Columns of text or of typed values, indexed by line, or by row from 1."""

    path: Path
    columns: dict[str, pd.Series]
    unit: str
    separator: str = ""
    empty: Sequence[int] = ()  # lines between others that have nothing in any cell
    column_indices: Mapping[str, int] = {}  # from 0, in a workbook or a table of text

    def where(self, line: Any, column: Any) -> str:
        location = f"{self.path}, {self.unit} {line}, column {column!r}"
        if self.path.suffix.lower() not in _WORKBOOKS:
            return location
        return f"{location} (cell {format_column(self.column_indices[column] + 1)}{line})"


def read_sheet(path: Path, source: Source, names: Sequence[str] | None) -> Sheet:
    """With no `names`, a table of text has no header, and its columns are numbered from 1."""
    limits.check_file_size(path)
    suffix = path.suffix.lower()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                limits.check_file_size(path, sum(member.file_size for member in archive.infolist()))
        if suffix in _WORKBOOKS:
            return _workbook(path, source.sheet, names)
        if suffix in (".parquet", ".pq"):
            return _typed(path, _parquet(path, names), names)
        if suffix in (".npy", ".npz"):
            return _typed(path, _numpy(path, names), names)
        text = read_text(path, source.encoding)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return _typed(path, _json(path, text, suffix != ".json", names), names)
        return _delimited(path, text, names, source.decimal)
    except ModelError:
        raise
    except RecursionError:
        raise limits.build_depth_error(path) from None
    except _FORMAT_ERRORS as error:
        raise ModelError(f"{path} cannot be read as {suffix or 'text'}: {error}") from None


def _delimited(path: Path, text: str, names: Sequence[str] | None, decimal: str | None) -> Sheet:
    def rows(separator: str, text: str, strict: bool) -> Rows:
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            yield from ((reader.line_num, row) for row in reader)
        except csv.Error as error:
            raise ModelError(
                f"{path}, line {reader.line_num}: {error}. Check its quotes."
            ) from None

    text = re.sub(r'\n""(?=\r?\n|$)', "\nNA", text)  # how a lone column's missing value is saved
    tops = {each: _top(rows(each, text[:100_000], False)) for each in _SEPARATORS}
    if names is None:
        separator = next(
            (s for s, top in tops.items() if s != decimal and top and len(top[-1]) > 1),
            ";" if decimal == "," else ",",
        )
    else:
        separator = _best(tops, names)
    line_count = max(text.count("\n"), text.count("\r"))
    column_count = len(names) if names else max(map(len, tops[separator]), default=0)
    limits.check_cell_count(
        path, (line_count, column_count), line_count + text.count(separator), "Fill its short rows."
    )
    text = re.sub(r"(?<=\S) +(?=\r|\n|$)", "", text) if separator == " " else text
    sheet = _below_header(path, rows(separator, text, True), names, ragged=separator != " ")
    return sheet._replace(separator=separator)


def _workbook(path: Path, sheet: str | None, names: Sequence[str] | None) -> Sheet:
    def rows(title: str, row_limit: int | None = None) -> Rows:
        cells = book.get_sheet_by_name(title, load_merged_cells=False)
        if (layout := layouts.get(title)) is None:  # a binary format: a value takes over a byte
            last_row, last_column = cells.end or (0, 0)
            layout = SheetLayout(last_row + 1, last_column + 1, path.stat().st_size)
            layout.check_extent(path, title)
        table = cells.to_python(skip_empty_area=False, nrows=row_limit, preserve_errors=True)
        yield from _convert_rows(table, layout)

    layouts = scan_workbook(path, sheet)
    for title, layout in layouts.items():
        layout.check_extent(path, title)
    with python_calamine.CalamineWorkbook.from_path(path) as book:
        if sheet and sheet not in book.sheet_names:
            raise ModelError(f"{path} has no sheet {sheet!r}. {suggest(sheet, book.sheet_names)}")
        titles = [sheet] if sheet else book.sheet_names
        tops = {title: _top(rows(title, _ABOVE_HEADER)) for title in titles}
        fitting = [
            t for t, top in tops.items() if top and _score(top, names or ())[0] == len(names or ())
        ]
        if len(fitting) > 1:
            raise ModelError(f"{path} has the table in each of {fitting}. Name one with sheet.")
        title = fitting[0] if fitting else _best(tops, names or ())
        return _below_header(path, rows(title), names)._replace(unit="row")


def _convert_rows(table: list[list[Any]], layout: SheetLayout) -> Rows:
    """Yield rows of text with formulas that lack a value marked, even beyond calamine's table."""
    empty_values = ("", "0") if layout.has_placeholders else ("",)
    width = max(layout.column_count, len(table[0]) if table else 0)
    for row_number in range(1, max(len(table), max(layout.formula_columns, default=0)) + 1):
        row = list(map(_cell_text, table[row_number - 1])) if row_number <= len(table) else []
        row += [""] * (width - len(row))
        for column in layout.formula_columns.get(row_number, ()):
            if row[column - 1] in empty_values:
                row[column - 1] = UNCOMPUTED_FORMULA
        yield row_number, row


def _cell_text(cell: Any) -> str:
    """A number is written so that its point cannot be taken to group thousands."""
    if type(cell) is not float:
        return cell.value if type(cell) is python_calamine.CellError else str(cell)
    return str(cell).removesuffix(".0") if cell.is_integer() else f"{cell:.17e}"


def _top(rows: Rows) -> list[list[str]]:
    return [row for _, row in itertools.islice(rows, _ABOVE_HEADER) if any(row)]


def _best(tops: Mapping[str, list[list[str]]], names: Sequence[str]) -> str:
    return max(tops, key=lambda key: _score(tops[key], names))


def _score(rows: list[list[str]], names: Sequence[str]) -> tuple[int, int]:
    """How many names the likeliest header has, and how many misspelt ones."""
    wanted = set(map(_plain, names))

    def score(row: list[str]) -> tuple[int, int]:
        words = [cell for cell in row if cell[:1].isalpha()][:1000]
        return len(wanted & {*map(_plain, row)}), sum(bool(nearest(n, words)) for n in names[:9])

    return max(map(score, rows), default=(0, 0))


def _below_header(
    path: Path, rows: Rows, names: Sequence[str] | None, ragged: bool = True
) -> Sheet:
    top = list(itertools.islice(rows, _ABOVE_HEADER))
    if not (filled := [place for place, (_, row) in enumerate(top) if any(row)]):
        raise ModelError(f"{path} holds no table.")
    if names is None:
        first = next((at for at in filled if not top[at][1][0].startswith("#")), filled[0])
        start, header = 0, [str(n + 1) for n in range(len(top[first][1]))]
    else:
        # A title may be just the name of a column, so a tie goes to the row with more cells.
        start = max(
            filled, key=lambda at: (_score([top[at][1]], names), sum(map(bool, top[at][1])))
        )
        start, header = start + 1, top[start][1]
    places, width = _places(path, header, names or header), len(header)
    indices, lines, empty, cells, last = list(places.values()), [], [], [], []
    padded_width = max(indices) + 1
    for line, row in itertools.chain(top[start:], rows):
        if not "".join(row).strip():
            empty += [line] * (width == 1 or len(row) > 1)
            continue
        if row[0].startswith("#"):
            kind = classify_hash_row(row, width, 0 in indices)
            if kind is RowKind.AMBIGUOUS:
                raise ModelError(
                    f"{path}, line {line} starts with {row[0]!r} and is a full row, so it may be "
                    "a comment or data. Delete the line, or its #."
                )
            if kind is not RowKind.DATA:
                empty += [line] * (kind is RowKind.EMPTY)
                continue
        if len(row) != width:
            _check_row_length(path, line, row, width, ragged)
            row += [""] * (padded_width - len(row))
        lines.append(line)
        cells.extend([row[index] for index in indices])
        last = row
    if not lines:
        raise ModelError(f"{path} has no rows below its header.")
    if any(map(_TOTALS.fullmatch, last)):
        raise ModelError(f"{path}, line {lines[-1]} is a total and not data. Delete it.")
    index = pd.Index(np.array(lines))
    columns = {
        name: pd.Series(cells[number :: len(places)], index, TEXT, name).str.strip()
        for number, name in enumerate(places)
    }
    empty = [line for line in empty if lines[0] < line < lines[-1]]
    return Sheet(path, columns, "line", empty=empty, column_indices=places)


def _check_row_length(path: Path, line: int, row: list[str], width: int, ragged: bool) -> None:
    """In a `ragged` table, empty cells at the end may be left out, or added."""
    if not ragged or "".join(row[width:]).strip():
        raise ModelError(
            f"{path}, line {line} has {len(row)} cells, but the header has {width}. "
            "A cell with a separator in it needs quotes."
        )


def _places(path: Path, headings: Iterable[Any], names: Sequence[str]) -> dict[str, int]:
    headings, places = [str(heading).strip() for heading in headings], {}
    exact, normalized = collections.defaultdict(list), collections.defaultdict(list)
    for index, heading in enumerate(headings):
        exact[heading].append(index)
        normalized[_plain(heading)].append(index)
    for name in names:
        matches = exact.get(name) or normalized[_plain(name)]
        if len(matches) != 1:
            hint = "Rename all but one." if matches else suggest(name, headings[:1000])
            raise ModelError(f"{path} has {len(matches) or 'no'} columns named {name!r}. {hint}")
        places[name] = matches[0]
    return places


def _select_headings(path: Path, headings: list[str], names: Sequence[str] | None) -> list[str]:
    """Return those that `names` match, so that no other column is loaded."""
    return [headings[index] for index in _places(path, headings, names or headings).values()]


def _plain(name: str) -> str:
    """Without case, and with spaces, hyphens and underscores alike."""
    words = re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold().lstrip("#\ufeff"))
    return " ".join(filter(None, words))


def _typed(path: Path, table: Mapping[Any, Any], names: Sequence[str] | None) -> Sheet:
    headings = list(table)
    places = _places(path, headings, names or list(map(str, headings)))
    if len(lengths := {len(table[headings[at]]) for at in places.values()}) != 1 or 0 in lengths:
        raise ModelError(f"{path} needs columns of one length, but has {sorted(lengths)} rows.")
    limits.check_file_size(path, 8 * max(lengths) * len(places))
    index, columns = pd.RangeIndex(1, lengths.pop() + 1), {}
    for name, at in places.items():
        values = table[headings[at]]
        nested = isinstance(values, np.ndarray) and values.ndim > 1
        columns[name] = pd.Series(list(values) if nested else values, name=name).set_axis(index)
    return Sheet(path, columns, "row")


def _parquet(path: Path, names: Sequence[str] | None) -> dict[Any, Any]:
    from pyarrow import parquet  # slow to load

    with parquet.ParquetFile(path) as file:
        selected = _select_headings(path, file.schema_arrow.names, names)
        metadata, prefixes = file.metadata, tuple(f"{heading}." for heading in selected)
        chunks = [
            metadata.row_group(group_index).column(column_index)
            for column_index in range(metadata.num_columns)
            if f"{metadata.schema.column(column_index).path}.".startswith(prefixes)
            for group_index in range(metadata.num_row_groups)
        ]
        limits.check_file_size(
            path, sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        )
        return dict(file.read(selected).to_pandas(ignore_metadata=True).items())


def _numpy(path: Path, names: Sequence[str] | None) -> dict[Any, Any]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            selected = _select_headings(path, loaded.files, names)
            return {name: np.atleast_1d(loaded[name]) for name in selected}
    if loaded.dtype.names:
        return {name: loaded[name] for name in loaded.dtype.names}
    return _unnamed(np.atleast_1d(loaded), names)


def _json(path: Path, text: str, by_line: bool, names: Sequence[str] | None) -> dict[Any, Any]:
    content = list(_parse_json_lines(path, text)) if by_line else json.loads(text)
    if isinstance(content, dict):
        if {"columns", "data"} <= content.keys():  # as pandas writes with orient="split"
            return _read_split_json(path, content["columns"], content["data"], names)
        parts = {k: [*x.values()] if isinstance(x, dict) else x for k, x in content.items()}
        parts = {key: part for key, part in parts.items() if isinstance(part, list) and part}
        if len(records := [x for x in parts.values() if isinstance(x[0], dict)]) != 1:
            return parts
        content = records[0]
    if not isinstance(content, list):
        raise ValueError("it is neither a list of rows nor a table of columns")
    if not all(isinstance(row, dict) for row in content):
        return _unnamed(content, names)
    keys = list(dict.fromkeys(key for row in content for key in row))
    limits.check_cell_count(
        path, (len(content), len(keys)), sum(map(len, content)), "Use the same keys in every row."
    )
    return {key: [row.get(key) for row in content] for key in _select_headings(path, keys, names)}


def _parse_json_lines(path: Path, text: str) -> Iterator[Any]:
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ModelError(
                f"{path}, line {line_number}, character {error.pos + 1}: {error.msg}. "
                "Each line must be one JSON value."
            ) from None


def _read_split_json(
    path: Path, columns: Any, rows: Any, names: Sequence[str] | None
) -> dict[Any, Any]:
    if not (isinstance(columns, list) and isinstance(rows, list)):
        raise ValueError('its "columns" and "data" are not lists')
    value_count = sum(len(row) if isinstance(row, list | dict) else 1 for row in rows)
    limits.check_cell_count(path, (len(rows), len(columns)), value_count, "Fill its short rows.")
    frame = pd.DataFrame(rows, columns=columns)
    indices = _places(path, columns, names or list(map(str, columns))).values()
    return {columns[index]: frame.iloc[:, index] for index in indices}


def _unnamed(rows: Any, names: Sequence[str] | None) -> dict[Any, Any]:
    """A bare array is the one thing that is asked for, or has columns numbered from 1."""
    if not names or not all(map(str.isdigit, names)):
        if names and len(names) > 1:
            raise ValueError('its columns have no names, so ask for them as "1", "2" and so on')
        return {names[0] if names else "": rows}
    table = np.asarray(rows).reshape(len(rows), -1)
    return {str(number): column for number, column in enumerate(table.T, 1)}
