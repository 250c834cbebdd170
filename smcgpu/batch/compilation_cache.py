"""Repair of JAX's persistent compilation cache.

JAX writes an entry in place, so a kill or a full disk truncates it. It never replaces an entry:
it warns at every later read, and compiles again.
"""

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_READ_WARNING = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


@contextlib.contextmanager
def repair_cache_entries() -> Iterator[None]:
    """Delete an entry when JAX fails to read it, so that the compilation that follows stores it."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        match = re.match(_READ_WARNING, str(message))
        if not (match and _delete_corrupt_entries(match[1])):
            show_warning(message, *arguments, **keywords)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _READ_WARNING)
        warnings.showwarning = handle_warning
        yield


def _delete_corrupt_entries(module_name: str) -> bool:
    """Return whether any was deleted. The warning names the module, but not which of its entries.

    Where JAX compresses with Zstandard in place of zlib, all entries of that module are deleted.
    """
    is_any_deleted = False
    for path in Path(jax.config.jax_compilation_cache_dir).glob(f"{module_name}-*-cache"):
        with contextlib.suppress(OSError):  # a read-only cache, or a concurrent repair
            try:
                zlib.decompress(path.read_bytes())
            except zlib.error:
                path.unlink()
                is_any_deleted = True
    return is_any_deleted
