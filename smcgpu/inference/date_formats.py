"""Text as dates. This module loads pandas, so inference imports it only for a pandas index."""

import re
import warnings
from collections.abc import Iterator

import pandas as pd
from pandas.tseries.api import guess_datetime_format

_OTHER_FORMATS = [
    *("%Y%m", "%Y%m%d", "%b %Y", "%b-%y", "%m/%Y", "%H:%M", "%H:%M:%S"),
    *("%d-%b-%y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"),
]


def parse_dates(text: pd.Series, time_format: str | None = None) -> Iterator[pd.Series]:
    """Yield `text` parsed in each format that fits its first element, in UTC, with NaT for misfits.

    A given `time_format` is the only candidate.
    """
    if time_format:
        yield _convert_to_utc(text, time_format)
        return
    first, formats = text.iloc[0], ["ISO8601"]
    if re.fullmatch(r"\d{4}[- ]?[Qq][1-4]", first):
        months = text.str[-1].map({"1": "01", "2": "04", "3": "07", "4": "10"})
        text = text.str[:4] + "-" + months.astype(text.dtype)
    elif not re.match(r"\d{4}-\d\d", first):
        with warnings.catch_warnings(action="ignore"):  # about the order of day and month
            orders = (False,) if re.match(r"\d{4}", first) else (False, True)
            guesses = [guess_datetime_format(first, dayfirst=order) for order in orders]
        formats = [*(guess for guess in guesses if guess and guess != "%Y"), *_OTHER_FORMATS]
    for candidate in dict.fromkeys(formats):
        if not _convert_to_utc(text.iloc[:1], candidate).hasnans:
            yield _convert_to_utc(text, candidate)


def _convert_to_utc(text: pd.Series, time_format: str) -> pd.Series:
    return pd.to_datetime(text, format=time_format, errors="coerce", utc=True).dt.tz_localize(None)
