"""The mixed linear and nonlinear model, against a Rao-Blackwellised filter written by hand."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

import smcgpu
from benchmarks.timing import Line, Race, Way, lines, parse_sizes
from smcgpu.models import mixed

_RUNS = 400  # so that a ratio of two variances is good to about 10%


def run(race: Race, only: Any) -> Iterator[Line]:
    sites = smcgpu.simulate(jax.random.key(1), mixed.model, steps=100).sites
    data = {name: np.asarray(sites[name][0]) for name in ("y_n", "y_l")}
    for _, size in parse_sizes(only, ["1x1024", "1x16384"]):

        def ours(key: jax.Array, data: Any, size: int = size) -> jax.Array:
            return smcgpu.filter(key, mixed.model, data, particles=size).log_evidence

        by_hand = Way(lambda key, data, size=size: _by_hand(key, data, size), (data,))
        timings = race.run({"smcgpu": [Way(ours, (data,))], "by hand": [by_hand]}, runs=_RUNS)
        yield from lines(
            f"mixed 1x{size}", timings, time_by_variance, "ms x variance", {"smcgpu": 2}, size
        )


def time_by_variance(timing: Any) -> float:
    if not np.isfinite(timing.evidences).all():  # some runs had no survivors
        return np.inf
    return float(timing.seconds * 1e3 * np.var(timing.evidences))


def _by_hand(key: jax.Array, data: Any, size: int) -> jax.Array:
    """u is drawn given y_l, one covariance serves all particles, and resampling is adaptive."""
    moves = jnp.vstack([jnp.eye(3)[0], mixed.TRANSITION])  # z -> (u, z)
    reading = jnp.concatenate([jnp.zeros(1), mixed.READING])

    def resampled(key: jax.Array, u: Any, z: Any, log_weights: Any) -> Any:
        edges = jnp.ceil(jnp.cumsum(jnp.exp(log_weights)) * size - jax.random.uniform(key)).astype(
            int
        )
        ancestors = jnp.cumsum(jnp.zeros(size, int).at[edges[:-1]].add(1, mode="drop"))
        return u[ancestors], z[:, ancestors], jnp.full(size, -jnp.log(size))

    def step(carry: Any, row: Any) -> Any:
        (u, z, covariance, log_weights), (keys, y_n, y_l) = carry, row
        due = 1 / jnp.exp(2 * log_weights).sum() < size / 2
        u, z, log_weights = jax.lax.cond(
            due, resampled, lambda _, *kept: kept, keys[0], u, z, log_weights
        )
        mean = (moves @ z).at[0].add(jnp.arctan(u))
        covariance = moves @ covariance @ moves.T + 0.01 * jnp.eye(4)

        link, innovation = covariance @ reading, y_l - reading @ mean
        variance = reading @ link + 0.1
        log_weights += norm.logpdf(innovation, 0.0, jnp.sqrt(variance))
        mean = mean + jnp.outer(link / variance, innovation)
        covariance = covariance - jnp.outer(link, link) / variance

        gain = covariance[0] / jnp.sqrt(covariance[0, 0])
        mean = mean + jnp.outer(gain, jax.random.normal(keys[1], (size,)))
        covariance = covariance - jnp.outer(gain, gain)
        log_weights += norm.logpdf(y_n, 0.1 * mean[0] * abs(mean[0]), 0.1**0.5)
        increment = logsumexp(log_weights)
        return (mean[0], mean[1:], covariance[1:, 1:], log_weights - increment), increment

    first_key, key = jax.random.split(key)
    first = (
        jax.random.normal(first_key, (size,)),
        jnp.zeros((3, size)),
        jnp.eye(3),
        jnp.full(size, -jnp.log(size)),
    )
    keys = jax.random.split(key, (len(data["y_n"]), 2))
    return jax.lax.scan(step, first, (keys, data["y_n"], data["y_l"]))[1].sum()
