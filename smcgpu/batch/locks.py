"""Mutual exclusion between the commands that write to one output directory."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from smcgpu.errors import ModelError
from smcgpu.files import delete_abandoned_files, hold_lock_file

LOCK = ".lock"

_CLAIM_PATTERN = r"\.running-[0-9a-f]{16}"


@contextlib.contextmanager
def lock_directory(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Exclude every other writer from the files directly in `path`."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / LOCK).acquire(blocking=wait)
    except filelock.Timeout:
        raise ModelError(f"Another run is writing to {path}.") from None
    with lock:
        yield


@contextlib.contextmanager
def claim_directory(path: Path, fingerprint: str) -> Iterator[None]:
    """Exclude commands with another `fingerprint`. The tasks of one sweep share the directory.

    Each command creates its claim before it lists the others, so two can never both proceed.
    """
    path.mkdir(parents=True, exist_ok=True)
    prefix = f".running-{fingerprint[:16]}"
    with hold_lock_file(path, prefix):
        claims = delete_abandoned_files(path, _CLAIM_PATTERN)
        if re.fullmatch(r"run-\d+", path.resolve().name):  # it may belong to a running sweep
            claims += delete_abandoned_files(path.resolve().parent, _CLAIM_PATTERN)
        for claim in claims:
            if not claim.name.startswith(prefix):
                raise ModelError(
                    f"Another run is writing to {claim.parent}, and holds {claim.name}. "
                    "Wait for it to end, or choose another directory with --output."
                )
        yield
