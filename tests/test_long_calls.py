"""Long calls run a stretch at a time, to show progress and to be interrupted."""

import io
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import smcgpu
from smcgpu.inference import jobs
from smcgpu.models import nile, poll
from tests.support import KEY, NILE, ROOT, WALK

SDS = {"sd_level": 38.0, "sd_flow": 123.0}
CALLS = {
    "filter": lambda: smcgpu.filter(KEY, nile.plain, NILE, SDS, delay=False, particles=100),
    "smooth": lambda: smcgpu.smooth(KEY, nile.plain, NILE, SDS),
    "simulate": lambda: smcgpu.simulate(KEY, nile.plain, steps=50, draws=3),
    "infer": lambda: smcgpu.infer(KEY, poll.program, (51,), particles=400, delay=False),
    "log_density": lambda: smcgpu.log_density(nile.plain, NILE, SDS),
}


@pytest.mark.parametrize("name", CALLS)
def test_stretches_change_no_number_and_print_nothing(name, request, capfd, compilations):
    whole = CALLS[name]()
    request.getfixturevalue("all_long")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), CALLS[name](), whole)
    compilations.clear()
    CALLS[name]()
    assert not compilations
    assert capfd.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(all_long, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(jobs, "_PATIENCE", 0)
    CALLS["filter"]()
    assert "filter" in terminal.getvalue()
    assert "/100" in terminal.getvalue()


def test_a_long_call_stops_at_its_first_fault():
    with pytest.raises(smcgpu.InferenceError, match="row 0"):  # or else it would take hours
        smcgpu.filter(KEY, WALK, {"y": np.zeros(10**6)}, {"sd": -1}, particles=10**6, delay=False)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_ends_a_call_that_would_take_hours():
    script = """
import signal, numpy as np, smcgpu
from tests.support import KEY, WALK
signal.signal(signal.SIGINT, signal.default_int_handler)
print(flush=True)
smcgpu.filter(KEY, WALK, {"y": np.zeros(10**6)}, particles=10**6, delay=False)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as child:
        try:
            child.stdout.readline()
            time.sleep(6)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()
