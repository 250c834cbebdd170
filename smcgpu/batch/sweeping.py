"""A sweep: a directory for each run, and one table of them all."""

import contextlib
import functools
import hashlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from smcgpu.batch import config, reports
from smcgpu.batch.attempts import attempted, open_directory, publish
from smcgpu.batch.csv_files import write_csv
from smcgpu.batch.loading import Loader
from smcgpu.batch.locks import claim_directory, lock_directory
from smcgpu.batch.manifests import FAILURE, SUMMARY
from smcgpu.batch.output_directory import OutputDirectory, get_run_path
from smcgpu.batch.runs import Run
from smcgpu.inference.identity import Identity
from smcgpu.inference.jobs import progress_bar
from smcgpu.inference.together import together

_WIDEST = 50  # runs in one batch
_TABLE = "sweep.csv"


def run_sweep(
    variants: list[config.Variant], loader: Loader, path: Path, overwrite: bool, run_indices: range
) -> tuple[dict[str, Any], bool]:
    """Make this task's runs. Return the sweep's summary, and whether any run had to be made."""
    runs = [Run.of(variant.config, loader) for variant in variants]
    input_paths = {file.resolve() for file in {file for run in runs for file in run.inputs}}
    directories = [
        open_directory(run, get_run_path(path, index), input_paths, overwrite)
        for index, run in enumerate(runs)
    ]
    fingerprint = hashlib.sha256("".join(run.fingerprint for run in runs).encode()).hexdigest()
    # Each run's manifest identifies its model.
    root = OutputDirectory(
        path, fingerprint, lambda _: Identity(fingerprint, ""), input_paths, overwrite
    )
    journal = _OverwriteJournal(root, run_indices)
    with claim_directory(path, fingerprint):
        reusable_indices = journal.read_indices() if overwrite else run_indices
        finished_indices = {i for i in reusable_indices if _is_finished(runs[i], directories[i])}
        if overwrite and len(finished_indices) == len(run_indices):  # it was killed at its very end
            finished_indices.clear()
        pending_indices = [index for index in run_indices if index not in finished_indices]
        with lock_directory(path, wait=True):
            root.check_writable([SUMMARY, _TABLE])
            for index in pending_indices:
                names = reports.list_possible_names(runs[index], bool(runs[index].config.plots))
                directories[index].check_writable([*names, FAILURE])
            _tabulate(root, directories, variants)
        for index in finished_indices:
            with lock_directory(directories[index].path):
                directories[index].reuse_results()
        with progress_bar("sweep", len(run_indices), "run", len(finished_indices)) as bar:
            for index in _run_batches(runs, directories, pending_indices):
                journal.append_index(index)
                bar.update(1)
        with lock_directory(path, wait=True):
            summary = _tabulate(root, directories, variants)
            journal.delete_files()
    return summary, bool(pending_indices)


class _OverwriteJournal:
    """The runs that a task has made under --overwrite, so that it can resume after a kill."""

    def __init__(self, root: OutputDirectory, run_indices: range) -> None:
        self._root, self._run_indices = root, run_indices
        self._prefix = f".overwrite-{root.fingerprint[:16]}"
        self._path = root.path / f"{self._prefix}-{run_indices.start}-of-{run_indices.step}"

    def read_indices(self) -> set[int]:
        content = self._path.read_bytes() if self._path.exists() else b""
        indices = map(int, re.findall(rb"\[(\d+)\]", content))  # a truncated entry has no "]"
        return set(filter(self._run_indices.__contains__, indices))

    def append_index(self, run_index: int) -> None:
        if self._root.overwrite:
            with self._path.open("a") as file:
                file.write(f"[{run_index}]")

    def delete_files(self) -> None:
        """Delete every journal but those that other tasks of this sweep may still need."""
        for path in self._root.path.glob(".overwrite-*"):
            is_needed = self._run_indices.step > 1 and path.name.startswith(self._prefix)
            is_journal = re.fullmatch(r"\.overwrite-[0-9a-f]{16}-\d+-of-\d+", path.name)
            if path == self._path or (is_journal and not is_needed):
                path.unlink()


def _is_finished(run: Run, directory: OutputDirectory) -> bool:
    return directory.is_finished(reports.list_required_names(run), bool(run.config.plots))


def _run_batches(
    runs: list[Run], directories: list[OutputDirectory], run_indices: list[int]
) -> Iterator[int]:
    """Yield each index once its run is written. A run's time counts from its batch's start."""
    batch_size = min(len(runs), _WIDEST)
    for offset in range(0, len(run_indices), batch_size):
        indices = run_indices[offset : offset + batch_size]
        with contextlib.ExitStack() as locks:
            for index in indices:
                locks.enter_context(lock_directory(directories[index].path))
            calls = [functools.partial(attempted, runs[i], directories[i]) for i in indices]
            start_time = time.perf_counter()
            for call_index, attempt in together(calls, batch_size):
                index = indices[call_index]
                attempt = attempt._replace(seconds=time.perf_counter() - start_time)
                publish(runs[index], directories[index], attempt, bool(runs[index].config.plots))
                yield index


def _tabulate(
    root: OutputDirectory, directories: list[OutputDirectory], variants: list[config.Variant]
) -> dict[str, Any]:
    """Write a line for each run, as its own directory shows it now, and count them."""
    lines: list[dict[str, Any]] = []
    for directory, variant in zip(directories, variants, strict=True):
        summary, failure = directory.read_summary(), directory.read_failure()
        swept = {
            k: json.dumps(x, default=str) if isinstance(x, dict | list) else x
            for k, x in variant.swept.items()
        }
        figures: dict[str, Any] = {
            k: summary[k] for k in ("log_evidence", "standard_error", "least_ess") if k in summary
        }
        for name, each in summary.get("unknowns", {}).items():
            figures |= {
                f"{name}_{k}": each[k] for k in ("estimate", "mean", "sd", "rhat") if k in each
            }
        status = "failed" if failure else "done" if summary else "waiting"
        message = failure or " ".join(summary.get("warnings", ()))
        lines.append(
            {"run": directory.path.name, **swept, "status": status, **figures, "message": message}
        )
    table = pd.DataFrame(lines).set_index("run")
    table["message"] = table.pop("message")
    failures = table[table.status == "failed"].message
    summary = {
        "runs": {s: int((table.status == s).sum()) for s in ("done", "failed", "waiting")},
        "warned": int(((table.status == "done") & (table.message != "")).sum()),
        "failures": failures[:10].to_dict(),
    }
    writers = {_TABLE: functools.partial(write_csv, table)}
    root.publish_results(summary, writers, run_count=len(directories))
    return summary
