"""The command line as a user runs it, with Python's and JAX's caches warm."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import Line, Race
from smcgpu.batch.config import Data
from smcgpu.batch.data import read_table


def run(race: Race, only: Any) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        folder, outputs = Path(name), iter(range(100))

        def smcgpu(*arguments: str) -> None:
            command = [Path(sys.executable).with_name("smcgpu"), *arguments]
            cached = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
            cached |= {
                "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
                "PYTHONDONTWRITEBYTECODE": "",
            }
            subprocess.run(command, cwd=folder, env=cached, check=True, stdout=subprocess.DEVNULL)

        def nile(*settings: str) -> float:
            options = [part for each in settings for part in ("--set", each)]
            return _seconds(
                lambda: smcgpu("run", "nile.toml", "--output", str(next(outputs)), *options)
            )

        smcgpu("example", "nile")
        yield _line("--help", _seconds(lambda: smcgpu("--help")), "s", 0.3)
        yield _line("nile.toml", nile(), "s", 3)
        small = "options.particles=1000"
        ratio = nile(small, f"sweep.seed={list(range(100))}") / nile(small)
        yield _line("sweep of 100", ratio, "x one run", 3)
        times = pd.date_range("2000-01-01", periods=10**6, freq="min", name="when")
        values = np.random.default_rng(0).normal(size=(10**6, 2)).round(4)
        pd.DataFrame(values, times, ["y", "x"]).to_csv(path := folder / "long.csv")
        wanted = Data(file="", time="when", observe=["y"], inputs=["x"])
        yield _line("CSV of 1e6 rows", _seconds(lambda: read_table(path, wanted)), "s", 3)
        for rows in (10**5, 10**6):
            pd.DataFrame({"flow": 1000 + 100 * values[:rows, 0]}, times[:rows]).to_csv(path)
            seconds = nile("data.file=long.csv", "data.time=when", "options.particles=100")
            yield _line(f"the Nile, {rows:,} rows", seconds, "s", None)


def _seconds(call: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def _line(job: str, cost: float, unit: str, most: float | None) -> Line:
    return Line(job, "smcgpu", cost, unit, None, most, 0, None, np.nan, True)
