"""Overwriting, two writers and a kill."""

import errno
import os
import subprocess
import sys
import time

import filelock
import pytest

from smcgpu.inference import jobs, size_limits


def test_other_results_are_replaced_only_when_asked(config):
    assert config.run("forecast={steps=1}").exit_code == 0
    kept = config.summary()
    assert "run before" in config.run("forecast={steps=1}").output
    refused = config.run("seed=2")
    assert (refused.exit_code, config.summary()) == (1, kept)
    assert "--overwrite" in refused.output
    (config.out / "notes.txt").write_text("mine")
    assert config.run("seed=2", flags=["--overwrite"]).exit_code == 0
    names = {path.name for path in config.out.glob("[!.]*")}
    assert names == {"summary.json", "result.nc", "estimates.csv", "notes.txt"}
    assert config.summary()["seed"] == 2


def test_changed_data_or_a_changed_helper_is_another_run(config, monkeypatch):
    folder = config.path.parent
    (folder / "own.py").write_text("from nile_helper import jumps")
    for comment, status in (("", 0), ("# changed", 1)):
        (folder / "nile_helper.py").write_text(f"from smcgpu.models.nile import jumps {comment}")
        monkeypatch.delitem(sys.modules, "nile_helper", raising=False)
        assert config.run("model=own.py:jumps").exit_code == status
    assert config.run(flags=["--overwrite"]).exit_code == 0
    (folder / "nile.csv").write_text("year,flow\n1,1000\n")
    assert "--overwrite" in config.run().output


def test_no_input_is_ever_replaced(config):
    data = config.path.with_suffix(".csv").rename(config.path.with_name("estimates.csv"))
    refused = config.run(f"data.file={data.name}", "output=.", flags=["--overwrite"])
    assert "would replace the input" in refused.output
    assert data.read_text().startswith("year,flow")


def test_two_runs_cannot_write_one_folder(config):
    config.out.mkdir(parents=True)
    with filelock.FileLock(config.out / ".lock"):
        assert "Another run is writing" in config.run(flags=["--overwrite"]).output


def fail(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_stop_between_two_files_is_mended_by_the_same_command(config, monkeypatch):
    replace = os.replace
    with monkeypatch.context() as patch:
        stops = config.out / "summary.json"
        patch.setattr(os, "replace", lambda a, b: (fail if b == stops else replace)(a, b))
        assert config.run().exit_code == 1
    assert (config.out / "result.nc").exists()
    assert config.run().exit_code == 0


def test_a_failed_forecast_keeps_the_result(config, monkeypatch):
    monkeypatch.setattr(size_limits, "_UNCHECKED_BYTES", float("inf"))
    failed = config.run("forecast={steps=100_000, draws=100_000_000}")
    assert (failed.exit_code, "GiB" in failed.output) == (1, True)
    assert config.summary()["log_evidence"] < -600
    assert config.run("forecast={steps=100_000, draws=100_000_000}").exit_code == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_after_a_kill_the_same_command_gives_the_same_numbers(config, all_long, monkeypatch):
    slowly = """
import time
from smcgpu.batch.cli import app
from smcgpu.inference import jobs, size_limits
jobs._LONG = dict.fromkeys(("cpu", "gpu", "tpu"), 0)
jobs.Pace.start = lambda self: time.sleep(0.5) or 1
app()
"""
    command = [sys.executable, "-c", slowly, "run", config.path, "--set", "checkpoint_seconds=0"]
    with subprocess.Popen(command) as child:
        while not list(config.out.glob(".unfinished-*/*.ckpt")):
            assert child.poll() is None
            time.sleep(0.05)
        child.kill()
    rows = []
    monkeypatch.setattr(jobs.Pace, "stop", lambda self, count: rows.append(count))
    assert config.run().exit_code == 0
    assert 0 < sum(rows) < 100
    resumed = (config.out / "estimates.csv").read_bytes()
    assert not list(config.out.glob(".unfinished-*"))
    assert config.run(flags=["--overwrite"]).exit_code == 0
    assert (config.out / "estimates.csv").read_bytes() == resumed
