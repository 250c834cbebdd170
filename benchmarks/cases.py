"""Run benchmark cases in this process, or in a pool of worker processes."""

import functools
import importlib
import multiprocessing
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import smcgpu
from benchmarks.timing import Line, Race

# Each suite's function of (race, only), which is imported on first use.
SUITES = {
    "bootstrap": "bootstrap.run",
    "published": "published.run",
    "kalman": "kalman.run",
    "mixed": "mixed.run",
    "library": "library.run",
    "tempering": "tempering.run",
    "birth_death": "birth_death.run",
    "moves": "moves.run",
    "paths": "paths.run",
    "smoothing": "smoothing.run",
    "pmmh": "learning.pmmh",
    "smc2": "learning.smc2",
    "if2": "learning.if2",
    "streams": "streams.run",
    "growth": "growth.run",
    "defaults": "defaults.run",
    "commands": "commands.run",
}


class Case(NamedTuple):
    """A suite, restricted to the models and sizes in `only`."""

    suite: str
    only: tuple[str, ...]

    def __str__(self) -> str:
        return ":".join([self.suite, *self.only])


class CaseResult(NamedTuple):
    case: Case
    lines: list[Line]
    error: str | None = None
    is_last: bool = True


def parse_case(text: str) -> Case:
    suite, *only = text.split(":")
    if suite not in SUITES:
        raise ValueError(f"Unknown suite {suite!r}; expected one of {list(SUITES)}.")
    return Case(suite, tuple(only))


def run_case(race: Race, case: Case) -> Iterator[CaseResult]:
    """Yield each line as it is measured, and then the case's error, if any."""
    module_name, function_name = SUITES[case.suite].split(".")
    run_suite = getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name)
    error = None
    try:
        with warnings.catch_warnings(action="ignore", category=smcgpu.CollapseWarning):
            for line in run_suite(race, case.only):
                yield CaseResult(case, [line], is_last=False)
    except Exception:  # a peer that fails on this device must not cost the other cases
        error = traceback.format_exc()
    yield CaseResult(case, [], error)


def run_in_pool(
    race: Race, cases: Sequence[Case], worker_count: int, timeout_seconds: float | None
) -> Iterator[CaseResult]:
    """Yield each case as it ends. Stop at the timeout, without the cases that are unfinished."""
    deadline = timeout_seconds and time.monotonic() + timeout_seconds
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(worker_count) as pool:
        results = pool.imap_unordered(functools.partial(_run_locked, race, Path(directory)), cases)
        for _ in cases:
            try:
                yield results.next(deadline and max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                return


def _run_locked(race: Race, lock_directory: Path, case: Case) -> CaseResult:
    from benchmarks.locking import PhaseLock  # POSIX only

    lock = PhaseLock(lock_directory)
    lock.begin_compilation()
    *results, last = run_case(race._replace(lock=lock), case)
    lock.release()
    return last._replace(lines=[line for result in results for line in result.lines])
