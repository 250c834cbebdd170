"""Errors and notices in a line or two."""

import sys
import sysconfig
import traceback
from pathlib import Path

from smcgpu.errors import InferenceError, ModelError

_LIBRARIES = map(sysconfig.get_path, ("stdlib", "purelib", "platlib", "scripts"))
_NOT_THE_USERS = (*_LIBRARIES, str(Path(__file__).parent.parent), "<")


def print_notice(text: str) -> None:
    print(text, file=sys.stderr)


def brief(error: BaseException) -> str:
    """An error that is not one of ours comes with the lines of the user's code that led to it."""
    notes = " ".join(["", *filter(None, getattr(error, "__notes__", ()))])
    if isinstance(error, ModelError | InferenceError):
        return f"{error}{notes}"
    frames = traceback.extract_tb(error.__traceback__)
    own = traceback.format_list([f for f in frames if not f.filename.startswith(_NOT_THE_USERS)])
    if isinstance(error, OSError) and not own:
        return f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.{notes}"
    cause = "".join(traceback.format_exception_only(error)).partition("\n------")[0].strip()
    return f"{cause}\n{''.join(own)}".rstrip() if own else f"{cause} (--traceback shows where)"
