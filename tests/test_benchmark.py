"""The benchmark's checks, and that both versions of each workload are the same model."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import smcgpu
from benchmarks import __main__ as command
from benchmarks import bootstrap, kalman
from benchmarks.timing import agree
from benchmarks.workloads import WORKLOADS
from tests.support import KEY, ROOT, replicates


def test_agreement_is_judged_by_the_monte_carlo_error():
    rng = np.random.default_rng(0)
    reference = list(rng.normal(-100, 0.1, 12))
    assert agree(reference, list(rng.normal(-100, 0.1, 4)))
    assert not agree(reference, list(rng.normal(-99.3, 0.1, 4)))
    assert not agree(reference, [np.nan])


class NumpyDraws:
    def __init__(self, size):
        self.rng, self.size = np.random.default_rng(0), size

    def __getattr__(self, family):
        if family == "binomial":
            return lambda n, p: self.rng.binomial(np.asarray(n, int), p, self.size)
        return lambda *parameters: getattr(self.rng, family)(*parameters, size=self.size)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_plain_numpy_filter_of_the_peers_version_agrees(name):
    work, size = WORKLOADS[name], 4000
    series = np.asarray(
        smcgpu.simulate(KEY, work.model, work.params, steps=6).sites[work.observed][0]
    )
    draws = NumpyDraws(size)

    def run():
        x, total = work.start(draws, work.params), 0.0
        for t, y in enumerate(series):
            x = work.move(draws, work.params, x, t)
            weights = np.exp(np.asarray(work.score(work.params, x, list(y.ravel())), float))
            total += np.log(weights.mean())
            ancestors = draws.rng.choice(size, size, p=weights / weights.sum())
            x = jax.tree.map(lambda column, at=ancestors: np.asarray(column)[at], x)
        return total

    ours = replicates(
        work.model, {work.observed: series}, work.params, resampler="multinomial", ess_threshold=1
    )
    assert agree(ours.log_evidence.tolist(), [run() for _ in range(20)])


def test_a_missing_peer_is_named_and_skipped(tmp_path, monkeypatch, capsys):
    output = tmp_path / "figures.json"
    monkeypatch.setattr(bootstrap, "PEERS", {"no_such_peer": None})
    monkeypatch.setattr(
        sys,
        "argv",
        ["", "--suites", "bootstrap", "--only", "volatility", "1x100", "--output", str(output)],
    )
    assert command.main() == 0
    assert "no_such_peer is not installed" in capsys.readouterr().out
    assert {line["engine"] for line in json.loads(output.read_text())["lines"]} == set(
        bootstrap.OURS
    )


def test_a_failing_case_is_reported_and_the_next_one_runs(tmp_path, monkeypatch):
    def fail(race, only):
        raise RuntimeError("the peer crashed")

    output = tmp_path / "figures.json"
    monkeypatch.setattr(kalman, "run", fail)
    monkeypatch.setattr(sys, "argv", ["", "kalman", "bootstrap:none:1x1", "--output", str(output)])
    monkeypatch.setattr(bootstrap, "run", lambda race, only: [])
    assert command.main() == 1
    report = json.loads(output.read_text())
    assert list(report["errors"]) == ["kalman"]
    assert "the peer crashed" in report["errors"]["kalman"]
    assert not report["unfinished"]


@pytest.mark.skipif(sys.platform == "win32", reason="the lock uses flock")
def test_a_timing_overlaps_no_compilation_and_no_other_timing(tmp_path):
    from benchmarks.locking import PhaseLock

    active, overlaps = [], []

    def record_phase(name):
        active.append(name)
        time.sleep(0.02)
        overlaps.append(tuple(active))
        active.remove(name)

    def run_cases():
        lock = PhaseLock(tmp_path)
        for _ in range(3):
            lock.begin_compilation()
            record_phase("compile")
            with lock.run_exclusively():
                record_phase("time")

    threads = [threading.Thread(target=run_cases) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [phases for phases in overlaps if "time" in phases] == [("time",)] * 12
    assert any(phases.count("compile") > 1 for phases in overlaps)


@pytest.mark.skipif(sys.platform != "linux", reason="the script uses GNU coreutils")
def test_the_gpu_script_rehearses_on_any_device(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [ROOT / "benchmarks/on_gpu.sh", "--rehearse", tmp_path]
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
    assert " passed in " in (tmp_path / "tests.txt").read_text()
    report = json.loads((tmp_path / "benchmark.json").read_text())
    ratios = {line["job"]: line["ratio"] for line in report["lines"] if line["engine"] == "smcgpu"}
    assert set(ratios) == {"kalman 1 x size 1", "exact_filter"}
    assert all(ratio > 0 for ratio in ratios.values())
