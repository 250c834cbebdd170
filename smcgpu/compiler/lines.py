"""Find the line of the model's own code that a message should point to."""

import traceback
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy
import numpyro

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = [_PACKAGE, *(Path(str(each.__file__)).parent for each in (jax, numpy, numpyro))]


def user_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """The first of these files and line numbers that is not in a library."""
    for file, number in frames:
        path = Path(file)
        inside = any(map(path.is_relative_to, _LIBRARIES))
        if not inside or path.is_relative_to(_PACKAGE / "models"):
            return f"{file}:{number}"
    return "an unknown line"


def current_line() -> str:
    return user_line((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def failing_line(error: Exception) -> str:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return user_line((frame.f_code.co_filename, line) for frame, line in frames)
