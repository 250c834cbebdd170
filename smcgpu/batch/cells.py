"""Cells that are not numbers: missing values, flags, spreadsheet errors and comments."""

import enum
import re

MISSING_WORDS = [
    *("", "na", "n/a", "n.a.", "nan", "null", "none", "nil", "missing", "#n/a", "<na>", "nat"),
    *("-", "--", "\u2013", "\u2014", ".", "..", "?"),
]
FLAG_DIGITS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
UNCOMPUTED_FORMULA = "=<no stored value>"

_NUMBER_OR_DATE = re.compile(r"(?=\D*+\d)[\W\deEQTZ]++")


class RowKind(enum.Enum):
    DATA = enum.auto()
    COMMENT = enum.auto()
    EMPTY = enum.auto()
    AMBIGUOUS = enum.auto()


def classify_hash_row(row: list[str], header_width: int, reads_first_column: bool) -> RowKind:
    """Decide whether a row whose first cell starts with # is a comment, or has a label like #2."""
    first_cell, other_cells = row[0].strip(), [cell.strip() for cell in row[1:] if cell.strip()]
    has_values, is_full = any(map(_is_value, other_cells)), len(row) == header_width
    if _is_spreadsheet_error(first_cell):
        return RowKind.DATA
    if len(row) == 1:
        return RowKind.COMMENT
    if reads_first_column and (_is_value(first_cell.lstrip("# ")) or not has_values):
        return RowKind.COMMENT  # possibly a row that was commented out
    if first_cell == "#" or first_cell.startswith("# "):
        is_ambiguous = has_values and is_full and not reads_first_column
        return RowKind.AMBIGUOUS if is_ambiguous else RowKind.COMMENT
    if has_values or (is_full and first_cell[1].isdigit()):
        return RowKind.DATA
    return RowKind.COMMENT if other_cells else RowKind.EMPTY


def _is_value(cell: str) -> bool:
    is_word = cell.lower() in MISSING_WORDS or cell.lower() in FLAG_DIGITS
    return is_word or bool(_NUMBER_OR_DATE.fullmatch(cell)) or _is_spreadsheet_error(cell)


def _is_spreadsheet_error(cell: str) -> bool:
    """In any locale, these are one word in upper case, or the ### of a narrow column."""
    return bool(
        re.fullmatch(r"##+", cell) or (re.fullmatch(r"#[^\s\d]\S*", cell) and cell.isupper())
    )
