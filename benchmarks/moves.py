"""Whether unknown parameters stay alive through a series, with moves and without."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import smcgpu
from benchmarks.mixed import time_by_variance
from benchmarks.timing import Line, Race, Way, lines
from smcgpu.models import nile

_PARTICLES, _RUNS = 1000, 30
_MOVES = {"move=None": None, 'move="auto"': "auto"}


def run(race: Race, only: Any) -> Iterator[Line]:
    truth = {"sd_level": 38.0, "sd_flow": 123.0}
    for rows in (100, 2000):
        sites = smcgpu.simulate(jax.random.key(1), nile.plain, truth, steps=rows).sites
        data = {"flow": np.asarray(sites["flow"][0])}

        def result(key: jax.Array, move: Any, data: Any = data) -> Any:
            return smcgpu.filter(key, nile.plain, data, particles=_PARTICLES, move=move)

        ways = {n: [Way(lambda key, m=m: result(key, m), ())] for n, m in _MOVES.items()}
        timings, targets = race.run(ways, runs=_RUNS), dict.fromkeys(list(_MOVES)[1:])
        job = f"nile, {rows} rows"
        for line in lines(job, timings, time_by_variance, "ms x variance", targets, _PARTICLES):
            yield line
            draws = result(jax.random.key(0), _MOVES[line.engine]).draws["sd_level"]
            copies = np.unique(draws, return_counts=True)[1]
            yield line.beside(_PARTICLES**2 / float(copies @ copies), "distinct draws")
