"""Tempered SMC against blackjax: time x variance of the log evidence, or time at equal error."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from benchmarks.mixed import time_by_variance
from benchmarks.timing import Line, Race, Way, installed, lines

_PARTICLES, _RUNS = 4000, 40


class Target(NamedTuple):
    size: int
    prior_sd: float
    log_likelihood: Callable[[jax.Array], jax.Array]

    def program(self) -> None:
        x = numpyro.sample("x", dist.Normal(jnp.zeros(self.size), self.prior_sd))
        numpyro.factor("likelihood", self.log_likelihood(x))


def _logistic(rows: int = 200, size: int = 12) -> Target:
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, size)) + 0.5 * rng.normal(size=(rows, 1))
    signs = np.sign(design @ rng.normal(0, 0.5, size) + rng.logistic(size=rows))
    signed = np.float32(signs[:, None] * design)
    return Target(size, 2.5, lambda x: jax.nn.log_sigmoid(signed @ x).sum())


def _multimodal(size: int = 4) -> Target:
    """Sixteen narrow modes, one in each orthant."""
    return Target(size, 3.0, lambda x: -8 * jnp.square(jnp.square(x) - 4).sum())


def run(race: Race, only: Any) -> Iterator[Line]:
    for name, target in {"logistic": _logistic(), "multimodal": _multimodal()}.items():
        if only and name not in only:
            continue
        program = target.program
        engines = {
            "smcgpu": [Way(lambda k, p=program: smcgpu.infer(k, p, particles=_PARTICLES), ())]
        }
        if installed({"blackjax": None}):
            for label, settings in _SETTINGS.items():
                engines[f"blackjax {label}"] = [
                    Way(functools.partial(_blackjax, target, *settings), ())
                ]
        timings = race.run(engines, runs=_RUNS)
        yield from lines(
            name, timings, time_by_variance, "ms x variance", {"smcgpu": 2}, _PARTICLES
        )


# Leapfrog steps, or 0 for a random walk; moves for each particle; states kept of each chain.
_SETTINGS = {"RW": (0, 10, 1), "RW wf": (0, 1, 100), "HMC": (4, 2, 1), "HMC wf": (4, 1, 20)}


def _blackjax(target: Target, leapfrogs: int, moves: int, chain: int, key: jax.Array) -> Any:
    """Its kernels are scaled to the population at each stage, and the step to the acceptance."""
    import blackjax
    from blackjax.smc import base, resampling, waste_free

    def walk(key: Any, state: Any, density: Any, step: Any, covariance: Any) -> Any:
        root = jnp.linalg.cholesky(covariance) * step * 2 / target.size**0.5
        proposal = blackjax.mcmc.random_walk.normal(root)
        return blackjax.additive_step_random_walk.build_kernel()(key, state, density, proposal)

    def hmc(key: Any, state: Any, density: Any, step: Any, covariance: Any) -> Any:
        return blackjax.hmc.build_kernel()(key, state, density, step / 2, covariance, leapfrogs)

    def stage(now: Any) -> Any:
        key, state, step, total = now
        key, own = jax.random.split(key)
        covariance = jnp.cov(state.particles.T, aweights=state.weights)
        strategy = {"update_strategy": waste_free.waste_free_smc(_PARTICLES, chain)}
        state, info = blackjax.adaptive_tempered_smc(
            lambda x: -jnp.square(x / target.prior_sd).sum() / 2,
            target.log_likelihood,
            hmc if leapfrogs else walk,
            blackjax.hmc.init if leapfrogs else blackjax.rmh.init,
            base.extend_params({"step": step, "covariance": covariance}),
            resampling.systematic,
            target_ess=0.5,
            num_mcmc_steps=None if chain > 1 else moves,
            **(strategy if chain > 1 else {}),
        ).step(own, state)
        surplus = info.update_info.acceptance_rate.mean() - (0.7 if leapfrogs else 0.25)
        return key, state, step * jnp.exp(2 * surplus), total + info.log_likelihood_increment

    key, own = jax.random.split(key)
    particles = target.prior_sd * jax.random.normal(own, (_PARTICLES, target.size))
    first = (key, blackjax.adaptive_tempered_smc.init(particles), 1.0, 0.0)
    return jax.lax.while_loop(lambda now: now[1].tempering_param < 1, stage, first)[3]
