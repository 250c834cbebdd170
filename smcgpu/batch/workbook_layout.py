"""What calamine does not report of an .xlsx or .ods sheet: its extent, and its formulas.

calamine allocates every cell up to the last one, and reads a formula with no stored value as
empty. So the XML is scanned first, as a stream.
"""

import dataclasses
import functools
import posixpath
import string
import zipfile
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

from smcgpu.batch.limits import check_cell_count

_WORKBOOK_PART, _RELATIONSHIPS_PART = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_ODS_PART = "content.xml"


@dataclasses.dataclass
class SheetLayout:
    """Rows and columns count from 1.

    Attributes:
        formula_columns: By row, the columns of formulas whose value cannot be an empty string.
        has_placeholders: Whether the writer computed no formula, so that a stored 0 means nothing.
    """

    row_count: int = 0
    column_count: int = 0
    value_count: int = 0
    formula_columns: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    has_placeholders: bool = False

    def check_extent(self, path: Path, sheet_name: str) -> None:
        last_cell = f"{format_column(self.column_count)}{self.row_count}"
        check_cell_count(
            f"{path}, sheet {sheet_name!r}, which ends at {last_cell},",
            (self.row_count, self.column_count),
            self.value_count,
            "Delete the cells that lie far from the table.",
        )


def scan_workbook(path: Path, sheet_name: str | None) -> dict[str, SheetLayout]:
    """Return the layout of each sheet that will be loaded; of none for a binary format."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        parts = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        if _WORKBOOK_PART in parts:
            return _scan_xlsx(archive, parts, sheet_name)
        if _ODS_PART in parts:
            scanner = _OdsScanner()
            _parse_part(archive, parts[_ODS_PART], scanner)
            return scanner.layouts
    return {}


def format_column(column: int) -> str:
    """Return a column's letters: A for 1, and AA for 27."""
    prefix, remainder = divmod(column - 1, 26)
    return format_column(prefix) + chr(ord("A") + remainder) if column > 0 else ""


@functools.lru_cache(maxsize=2**14)
def _parse_column(letters: str) -> int:
    digits = (string.ascii_uppercase.index(letter) + 1 for letter in letters.strip("$").upper())
    return functools.reduce(lambda column, digit: 26 * column + digit, digits, 0)


def _scan_xlsx(
    archive: zipfile.ZipFile, parts: dict[str, str], sheet_name: str | None
) -> dict[str, SheetLayout]:
    workbook, relationships = (
        ElementTree.fromstring(archive.read(parts[name]))
        for name in (_WORKBOOK_PART, _RELATIONSHIPS_PART)
    )
    targets = {element.get("Id"): element.attrib["Target"] for element in relationships}
    # Libraries that write formulas without computing them ask for a calculation on loading.
    has_placeholders = any(
        element.get("fullCalcOnLoad") in ("1", "true") for element in workbook.iterfind("{*}calcPr")
    )
    layouts = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        attributes = {key.rpartition("}")[2]: value for key, value in sheet.items()}
        target = targets.get(attributes.get("id"), "")
        part = target if target.startswith(("/", "xl/")) else f"xl/{target}"
        part = posixpath.normpath(part).lstrip("/").lower()
        if part in parts and sheet_name in (None, attributes["name"]):
            scanner = _XlsxScanner(SheetLayout(has_placeholders=has_placeholders))
            _parse_part(archive, parts[part], scanner)
            layouts[attributes["name"]] = scanner.layout
    return layouts


def _parse_part(archive: zipfile.ZipFile, name: str, scanner: "_XlsxScanner | _OdsScanner") -> None:
    parser = expat.ParserCreate()
    parser.StartElementHandler = scanner.handle_element
    with archive.open(name) as file:
        parser.ParseFile(file)


class _XlsxScanner:
    """A row or a cell without a reference follows the previous one (ECMA-376, 18.3.1)."""

    def __init__(self, layout: SheetLayout) -> None:
        self.layout, self.row, self.column = layout, 0, 0
        self.cell_type: str | None = None  # None outside a cell

    def handle_element(self, tag: str, attributes: dict[str, str]) -> None:
        tag, layout = tag.rpartition(":")[2], self.layout
        if tag == "c":
            self.column, self.cell_type = self.column + 1, attributes.get("t", "n")
            if reference := attributes.get("r"):
                letters = reference.rstrip(string.digits)
                self.row, self.column = int(reference[len(letters) :]), _parse_column(letters)
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif tag not in ("v", "is", "f"):
            self.cell_type = None
        elif self.cell_type:
            layout.value_count += 1
            if self.row > layout.row_count:
                layout.row_count = self.row
            if self.column > layout.column_count:
                layout.column_count = self.column
            if tag == "f" and (self.cell_type != "str" or layout.has_placeholders):
                layout.formula_columns.setdefault(self.row, []).append(self.column)


class _OdsScanner:
    """Rows and cells are run-length encoded (OpenDocument 1.3, 9.1)."""

    def __init__(self) -> None:
        self.layouts: dict[str, SheetLayout] = {}
        self.layout, self.last_row, self.last_column = SheetLayout(), 0, 0

    def handle_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self.layout = self.layouts[attributes.get("table:name", "")] = SheetLayout()
            self.last_row = 0
        elif tag == "table:table-row":
            self.last_row += int(attributes.get("table:number-rows-repeated", 1))
            self.last_column = 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            self.last_column += int(attributes.get("table:number-columns-repeated", 1))
            has_value, layout = "office:value-type" in attributes, self.layout
            is_error = attributes.get("calcext:value-type") == "error"
            if has_value or "table:formula" in attributes:
                layout.value_count += 1
                layout.row_count = self.last_row
                layout.column_count = max(layout.column_count, self.last_column)
            if is_error and attributes.get("table:formula") != "of:=NA()":
                layout.formula_columns.setdefault(self.last_row, []).append(self.last_column)
