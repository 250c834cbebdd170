"""CSV output in which no text is evaluated as a formula by a spreadsheet."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

# A spreadsheet may also start a cell after a semicolon or a tab, depending on its locale. It then
# ignores the quotes around a field, so a line break starts a cell as well.
_FORMULA_START = re.compile(
    r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ \"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"
)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` with its index, and an apostrophe before text that starts like a formula."""
    table = frame.reset_index(allow_duplicates=True)
    for column_index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biufM":
            table.isetitem(column_index, table.iloc[:, column_index].map(_escape_formulas).array)
    table.rename(columns=_escape_formulas).to_csv(path, index=False)


def _escape_formulas(cell: Any) -> Any:
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell
