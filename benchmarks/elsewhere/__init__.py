"""Peers that need an environment of their own. Each script reads a job, and prints its results."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.timing import Timing


def run(peer: str, **job: Any) -> dict[str, Timing]:
    """In the Python that a variable such as PARTICLES_PYTHON names; with none it is skipped."""
    if not (python := os.environ.get(variable := f"{peer.upper()}_PYTHON")):
        print(f"{variable} is not set, so {peer} is skipped.")
        return {}
    script = Path(__file__).with_name(f"with_{peer}.py")
    answer = subprocess.run(
        [python, script], input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
    )
    seconds, values = json.loads(answer.stdout)
    return {peer: Timing(min(seconds), seconds[0] - min(seconds), None, values)}
