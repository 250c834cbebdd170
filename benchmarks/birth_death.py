"""Gillespie's algorithm inside a filter, against a NumPy version vectorised over particles."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.special import gammaln

import smcgpu
from benchmarks.timing import Line, Race, Way, lines, parse_sizes
from smcgpu.models.birth_death import PARAMS, model

_ROWS = 50


def run(race: Race, only: Any) -> Iterator[Line]:
    counts = np.asarray(
        smcgpu.simulate(jax.random.key(1), model, PARAMS, steps=_ROWS).sites["count"][0]
    )
    for _, size in parse_sizes(only, ["1x1000", "1x100000"]):

        def ours(key: jax.Array, size: int = size) -> Any:
            return smcgpu.filter(key, model, {"count": counts}, PARAMS, particles=size)

        engines = {
            "smcgpu": [Way(ours, (), jitted=False)],
            "NumPy": [Way(_in_numpy, (counts, size), jitted=False, on_device=False)],
        }
        yield from lines(
            f"birth_death 1x{size}",
            race.run(engines, first_runs=12),
            lambda timing, size=size: timing.seconds * 1e9 / (size * _ROWS),
            "ns",
            {"smcgpu": 2},
            size,
        )


def _in_numpy(key: jax.Array, counts: np.ndarray, size: int) -> float:
    """Only the particles with time left take part in each round of events."""
    rng, total = np.random.default_rng(np.asarray(jax.random.key_data(key))), 0.0
    alive, log_weights = np.full(size, PARAMS["first"], np.float32), np.zeros(size)
    for count in counts:
        places, now, time = np.arange(size), alive.copy(), np.zeros(size, np.float32)
        while len(places):
            gain = PARAMS["arrival"] + PARAMS["birth"] * now
            rate = gain + PARAMS["death"] * now
            time += rng.standard_exponential(len(now), np.float32) / rate
            change = (rng.random(len(now), np.float32) * rate < gain) * np.float32(2) - 1
            ended = np.flatnonzero(~(going := time < 1))
            alive[places[ended]] = now[ended]
            now += change
            if len(ended):
                places, now, time = places[going], now[going], time[going]
        mean = PARAMS["seen"] * alive + 0.1
        log_weights += count * np.log(mean) - mean - gammaln(count + 1)
        weights = np.exp(log_weights - (peak := log_weights.max()))
        total += (increment := peak + np.log(weights.mean()))
        log_weights -= increment
        if weights.sum() ** 2 < size / 2 * weights @ weights:
            edges = np.floor(np.cumsum(weights) * (size / weights.sum()) + rng.random())
            alive = np.resize(np.repeat(alive, np.diff(edges, prepend=0).astype(int)), size)
            log_weights[:] = 0
    return total
