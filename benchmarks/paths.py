"""Ancestral paths of a long series: their memory beside a full stack, and their time."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

import smcgpu
from benchmarks.timing import Line, Race, Way, lines
from benchmarks.workloads import WORKLOADS
from smcgpu.inference import jobs, memory

_ROWS = _PARTICLES = 10_000
_DRAWS = 16


def run(race: Race, only: Any) -> Iterator[Line]:
    for name in ("volatility", "growth", "ranging"):
        if not only or name in only:
            yield from _paths(race, name)


def _paths(race: Race, name: str) -> Iterator[Line]:
    work = WORKLOADS[name]
    made = smcgpu.simulate(jax.random.key(1), work.model, work.params, steps=_ROWS)
    arguments = (work.model, {work.observed: np.asarray(made.sites[work.observed][0])}, work.params)
    options = {"particles": _PARTICLES, "delay": False}

    def paths(key: jax.Array) -> Any:
        return smcgpu.smooth(key, *arguments, draws=_DRAWS, method="ancestral", **options)

    calls = {"smooth": paths, "filter": lambda key: smcgpu.filter(key, *arguments, **options)}
    timings = race.run(
        {label: [Way(call, (), jitted=False, on_device=False)] for label, call in calls.items()},
        first_runs=12,
    )
    found = lines(f"paths {name}", timings, lambda t: t.seconds, "s", {"smooth": 1 / 1.5}, 1)
    yield from found
    each = sum(x[0, 0].nbytes for x in jax.tree.leaves(made.states)) + 4  # and its ancestor
    share = peak_bytes(lambda: paths(jax.random.key(0))) / (each * _ROWS * _PARTICLES)
    yield found[0].beside(100 * share, "% of a stack", target=2)


def peak_bytes(call: Any) -> int:
    """The most that any compiled part of a long call takes."""
    peaks = []
    with mock.patch.object(jobs, "check_fits", lambda *a: peaks.append(memory.bytes_needed(*a)[0])):
        call()
    return max(peaks)
