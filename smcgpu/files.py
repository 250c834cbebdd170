"""Atomic file replacement, and temporary files that a later process can identify as abandoned."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_MAX_PREFIX_BYTES = 100  # a file name has at most 255 bytes, and 143 on eCryptfs


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` once it is written and synchronized.

    The permissions of `path` are kept, a symbolic link is followed, and the temporary files of
    killed writers to `path` are deleted. An `OSError` of the write names `path`.
    """
    target = Path(os.path.realpath(path))
    exists = target.exists()
    if exists and not target.is_file():
        raise OSError(errno.EINVAL, "Cannot replace something that is not a file", str(path))
    name = os.fsencode(target.name)
    prefix = target.name if len(name) <= _MAX_PREFIX_BYTES else hashlib.sha256(name).hexdigest()
    with report_errors_for(path):
        delete_abandoned_files(target.parent, rf"\.{re.escape(prefix)}")
        with hold_lock_file(target.parent, f".{prefix}") as lock_path:
            draft = lock_path.with_suffix(".part")
            # The new content of a private file must never be readable by others.
            draft.touch(0o600 if exists else 0o666, exist_ok=False)
            yield draft
            synchronize_file(draft)
            copy_permissions(target, draft)
            os.replace(draft, target)


@contextlib.contextmanager
def report_errors_for(path: Path) -> Iterator[None]:
    """Make an `OSError` name `path`, in place of a temporary file or no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def synchronize_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode of `source`, if it exists, and its group and owner where that is permitted."""
    try:
        status = source.stat()
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    if destination.stat().st_mode != status.st_mode:  # some file systems reject every chmod
        destination.chmod(stat.S_IMODE(status.st_mode))


@contextlib.contextmanager
def hold_lock_file(directory: Path, prefix: str) -> Iterator[Path]:
    """Create and lock `<prefix>.<token>.lock`. On exit, delete it and `<prefix>.<token>.part`.

    The operating system releases the lock of a killed process, which marks both as abandoned.
    """
    while True:
        path = directory / f"{prefix}.{secrets.token_hex(4)}.lock"
        file = path.open("xb")
        try:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # a file system without locks
                    fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():  # otherwise another process deleted it before it was locked
                yield path
                return
        finally:
            file.close()
            path.with_suffix(".part").unlink(missing_ok=True)
            path.unlink(missing_ok=True)


def delete_abandoned_files(directory: Path, prefix_pattern: str) -> list[Path]:
    """Delete what killed callers of `hold_lock_file` left, and return the lock files still held."""
    pattern = re.compile(rf"{prefix_pattern}\.[0-9a-f]{{8}}\.(lock|part)")
    names = filter(pattern.fullmatch, os.listdir(directory))
    held_paths = []
    for path in {(directory / name).with_suffix(".lock") for name in names}:
        try:
            with contextlib.suppress(FileNotFoundError):
                _delete_if_unlocked(path)
            path.with_suffix(".part").unlink(missing_ok=True)
        except OSError:
            held_paths.append(path)
    return held_paths


def _delete_if_unlocked(path: Path) -> None:
    if sys.platform == "win32":  # deleting an open file fails
        path.unlink()
    else:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
