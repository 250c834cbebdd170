"""Evaluate expressions under a cap on memory and CPU time, and print each one's error and cost."""

import json
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
from pyarrow import parquet  # noqa: F401  (so that its import is not timed)

import smcgpu
from smcgpu.batch import config, runner
from smcgpu.batch.data import read_table
from smcgpu.inference import memory
from tests.support import KEY, WALK, WALK_DATA

DEVICE_BYTES = 2**34
MEMORY_CAP_BYTES = 2**29  # beyond what the imports take
CPU_CAP_SECONDS = 120


def read_data(name, **options):
    return read_table(Path(name), config.Data(**{"file": "", "observe": ["y"]} | options))


def run_config(*overrides):
    return runner.run(runner.Request(Path("nile.toml"), overrides))


def main():
    memory.bytes_for_each = lambda devices: DEVICE_BYTES / len(devices)
    names = {"smcgpu": smcgpu, "np": np, "KEY": KEY, "WALK": WALK, "DATA": WALK_DATA}
    names |= {"read_data": read_data, "run_config": run_config}
    names |= {"read_config": lambda name, *overrides: config.read(Path(name), overrides)}
    names["result"] = jax.block_until_ready(smcgpu.filter(KEY, WALK, WALK_DATA))
    for name in smcgpu.__all__:
        getattr(smcgpu, name)
    read_data("nile.csv", observe=["flow"])
    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + MEMORY_CAP_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_SECONDS,) * 2)
    for expression in json.load(sys.stdin):
        start, message = time.process_time(), ""
        try:
            eval(expression, names)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"[:1000]
        print(json.dumps([expression, message, time.process_time() - start]), flush=True)


if __name__ == "__main__":
    main()
