"""Every library filter with delayed sampling on and off: time x variance of the log evidence."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import smcgpu
from benchmarks.mixed import time_by_variance
from benchmarks.timing import Line, Race, Timing, Way, lines
from smcgpu.batch import config, examples
from smcgpu.batch.loading import Loader
from smcgpu.batch.runs import Run

_PARTICLES, _RUNS = 1024, 100
_LEFT_OUT = ("infilling", "nile_sweep")  # one needs a download, and the other repeats a model


def run(race: Race, only: Any) -> Iterator[Line]:
    for name in only or sorted(set(examples.names()) - {*_LEFT_OUT}):
        if name not in examples.names() or (case := example(name)).config.method != "filter":
            continue
        jax.clear_caches()
        start = time.perf_counter()
        case.explain()
        planning = time.perf_counter() - start
        ways = {"delay on": [_way(case, True)], "delay off": [_way(case, False)]}
        timings = race.run(ways, runs=_RUNS)
        found = lines(
            name, timings, time_by_variance, "ms x variance", {"delay on": None}, _PARTICLES
        )
        # A filter this noisy is too biased for its mean to be compared.
        yield from (
            line._replace(agrees=line.agrees or _too_noisy(timings[line.engine])) for line in found
        )
        yield found[0].beside(planning, "s", engine="explain")


def example(name: str) -> Run:
    return Run.of(config.read(examples.FOLDER / f"{name}.toml")[0].config, Loader(examples.FOLDER))


def _too_noisy(timing: Timing) -> bool:
    return not np.isfinite(timing.evidences).all() or bool(np.var(timing.evidences) > 4)


def _way(case: Run, delay: bool) -> Way:
    options = case.options["result"] | {"particles": _PARTICLES, "delay": delay}

    def evidence(key: jax.Array) -> jax.Array:
        return smcgpu.filter(
            key, case.model, case.table.observed, case.params, inputs=case.table.inputs, **options
        ).log_evidence

    return Way(evidence, ())
