"""Carry out a config: one run, or a sweep of them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import smcgpu
from smcgpu.batch import config, reports
from smcgpu.batch.attempts import attempted, open_directory, publish
from smcgpu.batch.compilation_cache import repair_cache_entries
from smcgpu.batch.loading import Loader
from smcgpu.batch.locks import claim_directory, lock_directory
from smcgpu.batch.runs import Run
from smcgpu.batch.sweeping import run_sweep
from smcgpu.errors import ModelError
from smcgpu.inference.devices import least_anywhere


class Request(NamedTuple):
    """What the command line asks for."""

    path: Path
    overrides: Sequence[str] = ()
    output: Path | None = None
    overwrite: bool = False
    task: int = 0
    tasks: int = 1


class Finished(NamedTuple):
    folder: Path
    summary: dict[str, Any]
    ran: bool = True  # false if the results were there already


def run(request: Request) -> Finished:
    if not 0 <= request.task < request.tasks:
        raise ModelError(
            f"--task counts from 0, and must be below --tasks, which is {request.tasks}."
        )
    with _variants(request) as variants:
        first, loader = variants[0], Loader(request.path.parent)
        path = request.output or loader.folder / (first.config.output or f"out/{request.path.stem}")
        if first.swept and jax.process_count() > 1:
            raise ModelError("A sweep is split over hosts with --tasks, not --coordinator.")
        if first.swept:
            run_indices = range(request.task, len(variants), request.tasks)
            return Finished(
                path, *run_sweep(variants, loader, path, request.overwrite, run_indices)
            )
        if request.tasks > 1:
            raise ModelError(f"--tasks splits a sweep, and {request.path} has none.")
        return _single(Run.of(first.config, loader), path, request.overwrite)


def explain(request: Request) -> smcgpu.Explanation:
    with _variants(request) as variants:
        return Run.of(variants[0].config, Loader(request.path.parent)).explain()


@contextlib.contextmanager
def _variants(request: Request) -> Iterator[list[config.Variant]]:
    variants = config.read(request.path, request.overrides)
    precision = variants[0].config.precision
    setting = jax.enable_x64(precision == "float64") if precision else contextlib.nullcontext()
    with setting, repair_cache_entries():
        yield variants


def _single(run: Run, path: Path, overwrite: bool) -> Finished:
    """With several processes, the first holds the directory and the rest only keep checkpoints."""
    directory = open_directory(run, path, {file.resolve() for file in run.inputs}, overwrite)
    is_leader, plots = jax.process_index() == 0, run.config.plots is not False
    with contextlib.ExitStack() as locks:
        stored_summary = {}
        if is_leader:
            locks.enter_context(claim_directory(path, run.fingerprint))
            locks.enter_context(lock_directory(path))
            if not overwrite and directory.is_finished(reports.list_required_names(run), plots):
                directory.reuse_results()
                stored_summary = directory.read_summary()
            else:
                directory.check_writable(reports.list_possible_names(run, plots))
        if least_anywhere(bool(stored_summary) or not is_leader, jax.process_count() > 1):
            return Finished(path, stored_summary, False)
        attempt = attempted(run, directory)
        summary = publish(run, directory, attempt, plots) if is_leader and attempt.results else {}
    if attempt.error:
        attempt.error.add_note(f"The earlier results are in {path}." * bool(attempt.results))
        raise attempt.error
    return Finished(path, summary)
