"""Backward simulation: time x mean squared error of the smoothed means, or time at equal error."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import smcgpu
from benchmarks import elsewhere, grid
from benchmarks.timing import Line, Race, Timing, Way, installed, lines, parse_sizes
from smcgpu.models import volatility

_ROWS, _RUNS = 200, 12
_MU, _RHO, _SIGMA = (volatility.PARAMS[name] for name in ("mu", "rho", "sigma"))


def run(race: Race, only: Any) -> Iterator[Line]:
    y = grid.returns(_ROWS)
    truth = grid.forward(y, **volatility.PARAMS)[1]
    for _, size in parse_sizes(only, ["1x1000", "1x10000"]):
        ways = {"smcgpu": Way(functools.partial(_ours, size), (y,), jitted=False)}
        if installed({"cuthbert": None}):
            for steps in (0, 1, 4):
                ways[f"cuthbert {steps}"] = Way(functools.partial(_cuthbert, size, steps), (y,))
        timings = race.run({name: [way] for name, way in ways.items()}, runs=_RUNS)
        job = {"y": y.tolist(), "size": size, "params": volatility.PARAMS}
        timings |= elsewhere.run("particles", method="smooth", runs=_RUNS, **job)

        def cost(timing: Timing) -> float:
            errors = np.reshape(timing.evidences, (-1, _ROWS)) - truth
            return float(timing.seconds * 1e3 * np.square(errors).mean())

        for line in lines(f"smoothing 1x{size}", timings, cost, "ms x error", {"smcgpu": 2}, size):
            bias = np.reshape(timings[line.engine].evidences, (-1, _ROWS)).mean(0) - truth
            yield line._replace(log_evidence=np.nan, agrees=bool(np.square(bias).mean() < 0.05**2))


def _ours(size: int, key: jax.Array, y: Any) -> jax.Array:
    options = {"particles": size, "draws": size}
    return smcgpu.smooth(key, volatility.model, {"y": y}, volatility.PARAMS, **options).mean["x"]


def _cuthbert(size: int, steps: int, key: jax.Array, y: jax.Array) -> jax.Array:
    """With that many MCMC steps in each row, or with none by tracing ancestors."""
    import cuthbert
    from cuthbert.smc import backward_sampler, particle_filter
    from cuthbertlib.resampling import adaptive, systematic
    from cuthbertlib.smc.smoothing import mcmc, tracing

    def mean(x: jax.Array) -> jax.Array:
        return _MU + _RHO * (x - _MU)

    forward = particle_filter.build_filter(
        lambda key: _MU + _SIGMA / (1 - _RHO**2) ** 0.5 * jax.random.normal(key),
        lambda key, x, y: mean(x) + _SIGMA * jax.random.normal(key),
        lambda before, x, y: norm.logpdf(y, 0.0, jnp.exp(x / 2)),
        size,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )
    backward = backward_sampler.build_smoother(
        lambda before, x, y: norm.logpdf(x, mean(before), _SIGMA),
        functools.partial(mcmc.simulate, n_steps=steps) if steps else tracing.simulate,
        systematic.resampling,
        size,
    )
    keys = jax.random.split(key, 3)
    filtered = cuthbert.filter(forward, y, forward.init_prepare(key=keys[0]), key=keys[1])
    return cuthbert.smoother(backward, filtered, key=keys[2]).particles[1:].mean(1)
