"""JAX fixes its devices when it starts, so the tests that need several get their own process."""

import os
import subprocess
import sys

from tests.support import ROOT


def test_all_that_needs_them():
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-m", "devices"]
    own = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        command, cwd=ROOT, env=own, capture_output=True, text=True, check=False, timeout=1500
    )
    assert done.returncode == 0, done.stdout
