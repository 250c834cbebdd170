"""Let benchmark processes compile at the same time, and be timed one at a time."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


class PhaseLock:
    """A readers-writer lock between processes: compiling is shared, and timing is exclusive.

    No compilation starts while a timing is pending, so the processes compile in waves. The
    operating system releases the locks of a process that crashes.
    """

    def __init__(self, directory: Path) -> None:
        self._machine = (directory / "machine.lock").open("a")
        self._pending = (directory / "pending.lock").open("a")
        self._is_compiling = False

    def begin_compilation(self) -> None:
        if not self._is_compiling:
            fcntl.flock(self._pending, fcntl.LOCK_EX)  # waits until no timing is pending
            fcntl.flock(self._machine, fcntl.LOCK_SH)
            fcntl.flock(self._pending, fcntl.LOCK_UN)
            self._is_compiling = True

    @contextlib.contextmanager
    def run_exclusively(self) -> Iterator[None]:
        self.release()
        fcntl.flock(self._pending, fcntl.LOCK_SH)
        fcntl.flock(self._machine, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        fcntl.flock(self._machine, fcntl.LOCK_UN)
        fcntl.flock(self._pending, fcntl.LOCK_UN)
        self._is_compiling = False
