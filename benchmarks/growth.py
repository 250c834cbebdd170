"""Inputs that nothing was tuned to, at one size and at ten times that."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

import smcgpu
from benchmarks.timing import Line, Race, Way

Job = tuple[smcgpu.Model, np.ndarray]


def counts(rows: int, shape: tuple[int, ...] = (), missing: float = 0.0) -> Job:
    def step(params: Any, x: Any, inputs: Any) -> Any:
        x = sample("x", dist.Normal(0.9 * x, 0.3))
        sample("y", dist.Poisson(jnp.exp(x * (jnp.linspace(0, 0.1, *shape) if shape else 1))))
        return x

    rng = np.random.default_rng(0)
    y = rng.poisson(1, (rows, *shape))
    return smcgpu.Model(lambda params: 0.0, step), np.where(
        rng.random(y.shape) < missing, np.nan, y
    )


def readings(size: int) -> Job:
    def step(params: Any, x: Any, inputs: Any) -> Any:
        x = sample("x", dist.Normal(0.9 * x, 0.3 * jnp.exp(sample("h", dist.Normal()))))
        sample("y", dist.Normal(x * jnp.linspace(0, 0.1, size)))
        return x

    return smcgpu.Model(lambda params: 0.0, step), np.random.default_rng(0).normal(size=(100, size))


def ring(bend: Any, size: int) -> Job:
    def step(params: Any, x: Any, inputs: Any) -> Any:
        x = sample("x", dist.Normal(0.8 * bend(x) + 0.1 * jnp.roll(x, 1), 0.3))
        sample("y", dist.Normal(x.mean()))
        return x

    return smcgpu.Model(lambda params: jnp.zeros(size), step), np.random.default_rng(0).normal(
        size=100
    )


def sites(count: int) -> Job:
    def step(params: Any, xs: Any, inputs: Any) -> Any:
        xs = [sample(f"x{n}", dist.Normal(jnp.sin(x), 0.3)) for n, x in enumerate(xs)]
        sample("y", dist.Normal(sum(xs) / count))
        return xs

    model = smcgpu.Model(lambda params: [0.0] * count, step)
    return model, np.random.default_rng(0).normal(size=100)


JOBS = {
    "rows": (counts, 1000),
    "float64 rows": (counts, 1000),
    "gappy rows": (functools.partial(counts, missing=0.9), 1000),
    "counts": (lambda size: counts(100, (size,)), 100),
    "readings": (readings, 100),
    "linear": (functools.partial(ring, lambda x: x), 10),
    "nonlinear": (functools.partial(ring, jnp.tanh), 20),
    "sites": (sites, 10),
}
CALLS = {"filter": smcgpu.filter, "smooth": functools.partial(smcgpu.smooth, draws=100)}


def run(race: Race, only: Any) -> Iterator[Line]:
    for (name, (make, size)), times in itertools.product(JOBS.items(), (1, 10)):
        if only and name not in only:
            continue
        model, y = make(size * times)
        ways = {
            label: [Way(call, (model, {"y": y}), False, False)] for label, call in CALLS.items()
        }
        with jax.enable_x64("float64" in name):
            timings = race.run(ways)
        for label, timing in timings.items():
            figures = timing.compile_seconds, None, float(np.mean(timing.evidences))
            yield Line(
                f"{size * times} {name}", label, timing.seconds, "s", None, None, *figures, True
            )
