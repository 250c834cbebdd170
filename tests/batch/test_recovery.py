"""Overwriting a sweep, concurrent commands, kills, a full disk and corrupt state."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from smcgpu.batch import sweeping
from smcgpu.batch.output_directory import OutputDirectory
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX limits and signals")

RESULT_NAMES = {"summary.json", "result.nc", "estimates.csv"}
SWEEP_NAMES = {"summary.json", "sweep.csv", "run-000", "run-001", "run-002"}
FAILING_SWEEP = "sweep.params.sd=[1.0, -1.0, 2.0]"


@pytest.fixture
def published_names(monkeypatch):
    """A list that gets the name of each run directory that a sweep writes."""
    names, publish = [], sweeping.publish

    def record_name(run, directory, *arguments):
        publish(run, directory, *arguments)
        names.append(directory.path.name)

    monkeypatch.setattr(sweeping, "publish", record_name)
    return names


@contextlib.contextmanager
def limit_file_size(byte_count):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run_process(walk, *arguments, prelude="", **variables):
    script = f"{prelude}\nfrom smcgpu.batch.cli import main\nmain()"
    command = [sys.executable, "-c", script, *walk.build_arguments(*arguments)]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(walk.directory / "cache")}
    return subprocess.run(
        command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )


def test_overwrite_makes_every_run_again_although_one_fails(walk, published_names):
    walk.run(FAILING_SWEEP, exit_code=1)
    for flags, expected_count in (((), 1), (("--overwrite",), 3), (("--overwrite",), 3)):
        published_names.clear()
        assert "2 done, 1 failed" in walk.run(FAILING_SWEEP, *flags, exit_code=1)
        assert len(published_names) == expected_count
        assert walk.list_names() == SWEEP_NAMES
    assert walk.list_names("run-001") == {"failure.json"}


def test_an_interrupted_overwrite_resumes(walk, published_names, monkeypatch):
    arguments = "sweep.seed=[1, 2, 3]", "--overwrite"
    walk.run(*arguments)
    published_names.clear()
    publish = sweeping.publish

    def interrupt_second_run(*arguments):
        if published_names:
            raise KeyboardInterrupt
        publish(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "publish", interrupt_second_run)
        walk.run(*arguments, exit_code=130)
    walk.run(*arguments)
    assert published_names == ["run-000", "run-001", "run-002"]
    assert walk.list_names() == SWEEP_NAMES


def test_a_failed_run_does_not_show_the_results_of_an_earlier_sweep(walk):
    walk.run("sweep.params.sd=[1.0, 3.0, 2.0]")
    walk.run(FAILING_SWEEP, "--overwrite", exit_code=1)
    assert walk.list_names("run-001") == {"failure.json", "backup-1"}
    walk.assert_exact(3.0, "run-001/backup-1")
    assert "2 done, 1 failed" in walk.run(FAILING_SWEEP, exit_code=1)


def test_overwrite_deletes_the_runs_of_a_larger_sweep(walk):
    walk.run(f"sweep.seed={list(range(12))}")
    (walk.output_directory / "run-007/notes.txt").write_text("written by the user")
    shutil.copytree(walk.output_directory / "run-000", walk.output_directory / "run-100")
    walk.run("sweep.seed=[1, 2, 3]", "--overwrite")
    assert walk.list_names() == SWEEP_NAMES | {"run-007", "run-100"}
    assert os.listdir(walk.output_directory / "run-007") == ["notes.txt"]
    walk.run("--overwrite")
    assert walk.list_names() == RESULT_NAMES | {"run-007", "run-100"}
    assert walk.list_names("run-100") == RESULT_NAMES


def test_a_running_sweep_admits_only_its_own_tasks(walk, monkeypatch):
    sweep, run_batches, outputs = "sweep.seed=[1, 2, 3]", sweeping._run_batches, []

    def run_other_commands(*arguments):
        monkeypatch.undo()
        for other in ((), ("sweep.seed=[4, 5]",), ("--output", walk.output_directory / "run-000")):
            outputs.append(walk.run(*other, "--overwrite", exit_code=1))
        walk.run(sweep, "--tasks", 2, "--task", 1)
        return run_batches(*arguments)

    monkeypatch.setattr(sweeping, "_run_batches", run_other_commands)
    assert "Runs: 3 done" in walk.run(sweep, "--tasks", 2)
    assert ["Another run is writing" in output for output in outputs] == [True] * 3
    assert walk.list_names() == SWEEP_NAMES


def test_a_sweep_does_not_enter_a_running_run(walk, monkeypatch):
    publish_results, outputs = OutputDirectory.publish_results, []

    def run_sweep_first(*arguments, **keywords):
        outputs.append(walk.run("sweep.seed=[1, 2]", "--overwrite", exit_code=1))
        publish_results(*arguments, **keywords)

    monkeypatch.setattr(OutputDirectory, "publish_results", run_sweep_first)
    walk.run()
    assert "Another run is writing" in outputs[0]


def test_the_next_run_cleans_up_after_sigkill_just_after_the_summary(walk):
    prelude = """
import os, signal
replace = os.replace
def replace_and_kill(source, destination):
    replace(source, destination)
    if str(destination).endswith("walk/summary.json"):
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace_and_kill
"""
    assert run_process(walk, prelude=prelude).returncode == -9
    assert walk.list_names() > RESULT_NAMES
    assert "run before" in walk.run()  # so the model's identity is the same in another process
    assert walk.list_names() == RESULT_NAMES


def test_the_state_before_every_rename_and_deletion_is_recoverable(walk, monkeypatch):
    """A copy of the directory at each such call is what SIGKILL would leave there."""
    walk.run("forecast={steps=1}")
    snapshots, counter = [], itertools.count()

    def copy_before(operation):
        def copy_and_call(*paths, **keywords):
            target = Path(paths[-1])
            if target.parent == walk.output_directory and target.suffix in (".json", ".csv", ".nc"):
                destination = walk.directory / f"snapshot-{next(counter)}"
                snapshots.append(shutil.copytree(walk.output_directory, destination))
            operation(*paths, **keywords)

        return copy_and_call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copy_before(getattr(os, name)))
        walk.run("params.sd=2.0", "--overwrite")
    assert len(snapshots) == 7  # the manifest, three deletions and three renames
    for index, walk.output_directory in enumerate(snapshots):
        flags = ["--overwrite"] if index == 0 else []
        walk.run("params.sd=2.0", "--output", walk.output_directory, *flags)
        walk.assert_exact(2.0)
        assert walk.list_names() == RESULT_NAMES


def test_a_file_size_limit_stops_a_sweep_with_an_error(walk):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))"
    process = run_process(walk, "sweep.seed=[1, 2, 3]", prelude=prelude)
    assert process.returncode == 1
    assert "Error: File too large" in process.stderr
    assert set(pd.read_csv(walk.output_directory / "sweep.csv").status) == {"waiting"}
    assert "Runs: 3 done" in walk.run("sweep.seed=[1, 2, 3]")
    assert walk.list_names("run-000") == RESULT_NAMES


def test_a_file_size_limit_keeps_the_old_results_and_the_checkpoint(walk, filtered_row_counts):
    walk.run()
    arguments = "params.sd=2.0", "checkpoint_seconds=0", "--overwrite"
    with limit_file_size((walk.output_directory / "result.nc").stat().st_size // 2):
        assert "File too large" in walk.run(*arguments, exit_code=1)
    walk.assert_exact(1.0)
    filtered_row_counts.clear()
    walk.run(*arguments)
    walk.assert_exact(2.0)
    assert sum(filtered_row_counts) == 0


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_a_truncated_checkpoint_is_made_again(walk, interrupt_after, flags):
    with interrupt_after(5):
        walk.run("checkpoint_seconds=0", exit_code=130)
    (path,) = walk.output_directory.glob(".unfinished-*/*.ckpt")
    path.write_bytes(path.read_bytes()[:-100])
    walk.run(*flags)
    walk.assert_exact(1.0)
    assert walk.list_names() == RESULT_NAMES


def test_only_overwrite_deletes_the_checkpoints_of_another_config(walk, interrupt_after):
    with interrupt_after(5):
        walk.run("checkpoint_seconds=0", exit_code=130)
    walk.run("seed=1")
    assert len(list(walk.output_directory.glob(".unfinished-*/*.ckpt"))) == 1
    walk.run("seed=1", "--overwrite")
    assert walk.list_names() == RESULT_NAMES


def test_truncated_compilation_cache_entries_are_made_again(walk):
    variables = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_process(walk, **variables).returncode == 0
    sizes = {path: path.stat().st_size for path in (walk.directory / "cache").glob("*-cache")}
    assert sizes
    for path, size in sizes.items():
        os.truncate(path, size // 4)
    process = run_process(walk, "--overwrite", **variables)
    assert (process.returncode, walk.read_summary()["warnings"]) == (0, [])
    assert "compilation cache" not in process.stderr
    assert all(path.stat().st_size > size // 2 for path, size in sizes.items())
    walk.assert_exact(1.0)
