"""Make a run's calls with checkpoints, and write whatever came of them."""

import contextlib
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import smcgpu
from smcgpu.batch import reports
from smcgpu.batch.compilation_cache import repair_cache_entries
from smcgpu.batch.messages import brief
from smcgpu.batch.output_directory import OutputDirectory
from smcgpu.batch.runs import Run


class Attempt(NamedTuple):
    results: dict[str, Any]  # as many as were had before any error
    error: Exception | None
    warnings: list[str]
    seconds: float


def open_directory(
    run: Run, path: Path, input_paths: Collection[Path], overwrite: bool
) -> OutputDirectory:
    return OutputDirectory(path, run.fingerprint, run.identify, input_paths, overwrite)


def attempted(run: Run, directory: OutputDirectory) -> Attempt:
    results: dict[str, Any] = {}
    error, start, seconds = None, time.perf_counter(), run.config.checkpoint_seconds
    directory.delete_unverifiable_checkpoints()
    with warnings.catch_warnings(record=True) as warned, contextlib.ExitStack() as contexts:
        warnings.simplefilter("always", smcgpu.CollapseWarning)
        warnings.simplefilter("always", smcgpu.ConvergenceWarning)
        contexts.enter_context(repair_cache_entries())
        # The model is identified before the run, during which its files may be edited.
        if run.identify().is_complete:
            saving = smcgpu.checkpointing(directory.work_path, every=seconds, name=run.fingerprint)
            contexts.enter_context(saving)
        try:
            for name in run.options:
                results[name] = run.call(name, results.get("result"))
        except Exception as raised:  # the model's own code may raise anything
            error = raised
    messages = list(dict.fromkeys(str(warning.message) for warning in warned))
    return Attempt(results, error, messages, time.perf_counter() - start)


def publish(run: Run, directory: OutputDirectory, attempt: Attempt, plots: bool) -> dict[str, Any]:
    """Write the attempt's results and its error. Return the summary, if there are results."""
    error = brief(attempt.error) if attempt.error else None
    if not attempt.results:
        directory.publish_failure(str(error))
        return {}
    results = {name: result.contents() for name, result in attempt.results.items()}
    summary = reports.summary(run, results, attempt.warnings, attempt.seconds)
    writers = reports.writers(run, results, summary, plots)
    directory.publish_results(summary, writers, plots=plots, error=error)
    return summary
