"""Two real processes, over loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.support import ROOT, code_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Gloo's TCP transport")

# Each process has two devices. JAX would let Gloo bind to the host's name, so that is overridden.
ON_LOOPBACK = """
import functools, os, sys
import jax, jaxlib._jax as lib, numpy as np
gloo = lib.make_gloo_tcp_collectives
lib.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
"""
WORKER = """
address, process, folder = os.environ["ADDRESS"], os.environ["NUMBER"], sys.argv[1]
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address,
    cluster_detection_method="deactivate", heartbeat_timeout_seconds=30,
)
import smcgpu, time
from smcgpu.inference import jobs
from smcgpu.models import nile
from tests.support import KEY, NILE
jobs._LONG["cpu"] = 0
jobs.Pace.start = lambda self: time.sleep(0.2) or 5 + int(process)
run = lambda: smcgpu.filter(
    KEY, nile.plain, NILE, {"sd_level": 38.0, "sd_flow": 123.0}, delay=False, devices="all"
)
with smcgpu.checkpointing(folder, every=0):
    resumed = run()
jobs.Pace.start = lambda self: 100
same = np.array_equal(resumed.mean["level"], run().mean["level"])
print("RESULT", float(resumed.log_evidence), same)
"""


@pytest.fixture
def launch():
    """Start a command twice, with ADDRESS and NUMBER set."""
    started = []

    def launched(command, folder, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            variables |= {"ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_PLATFORMS": "cpu"}
        own = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.extend(
            subprocess.Popen(command, cwd=folder, env=own | {"NUMBER": n}, **pipes) for n in "01"
        )
        return started[-2:]

    yield launched
    for each in started:
        each.kill()
        each.communicate()


def assert_is_the_niles(log_evidence):
    assert abs(log_evidence + 639.263174) < 4.5 * 0.35  # the sd at 1,000 particles


def test_they_stop_together_and_resume(launch, tmp_path):
    command = [sys.executable, "-c", ON_LOOPBACK + WORKER, tmp_path]
    first, second = launch(command, ROOT)
    while len(list(tmp_path.glob("*-[1-9]?.ckpt"))) < 2:
        assert first.poll() is None, first.communicate()[0]
        time.sleep(0.02)
    second.send_signal(signal.SIGKILL)
    assert "RESULT" not in first.communicate(timeout=200)[0]
    assert first.returncode
    printed = [each.communicate(timeout=300)[0] for each in launch(command, ROOT)]
    results = [text.partition("RESULT")[2].split()[:2] for text in printed]
    assert results[0] == results[1] != [], printed
    assert results[0][1] == "True"
    assert_is_the_niles(float(results[0][0]))
    assert len(list(tmp_path.iterdir())) == 2  # the second launch took up the first one's files


def test_the_manuals_command_runs(launch, tmp_path):
    shutil.copy(ROOT / "configs/nile.csv", tmp_path)
    (tmp_path / "big.toml").write_text("""
        model = "smcgpu.models.nile:plain"
        data = {file = "nile.csv", observe = ["flow"]}
        params = {sd_level = 38.0, sd_flow = 123.0}
        options = {delay = false}
    """)
    script = 'smcgpu() { exec "$PYTHON" -c "$MAIN" "$@"; }\n' + code_of(
        ROOT / "docs/scale.md", "sh"
    )
    variables = {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
        "MAIN": ON_LOOPBACK + "from smcgpu.batch.cli import app; app()",
    }
    for each in launch(["bash", "-c", script], tmp_path, **variables):
        printed = each.communicate(timeout=300)[0]
        assert each.returncode == 0, printed
    summary = json.loads((tmp_path / "out/big/summary.json").read_text())
    assert summary["device"] == "4 x cpu"
    assert_is_the_niles(summary["log_evidence"])
