"""Users' files as text."""

import math
from pathlib import Path

import charset_normalizer

from smcgpu.errors import ModelError

_DEFAULT_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of precedence


def read_text(path: Path, encoding: str | None = None) -> str:
    """The library's plausibility scores are not used: they take some UTF-8 for Windows-1252."""
    encodings = [encoding.lower().removesuffix("-sig")] if encoding else _DEFAULT_ENCODINGS
    matches = charset_normalizer.from_path(
        path, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    by_name = {name: match for match in matches for name in match.could_be_from_charset}
    match = next((by_name[name] for name in _DEFAULT_ENCODINGS if name in by_name), matches.best())
    if match is None or "\0" in str(match)[:2]:  # as in UTF-16 without a BOM
        raise ModelError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 with a BOM, or Windows-1252'}. "
            'Save it as UTF-8, or set encoding for a data file, as in encoding = "shift_jis".'
        )
    return str(match).removeprefix("\ufeff")
