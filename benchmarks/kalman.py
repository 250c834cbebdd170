"""The exact log evidence of linear Gaussian models, with a tenth of the readings missing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from benchmarks.timing import Line, Race, Way, installed, lines

# (independent series, state size, readings, rows)
SHAPES = [(1, 1, 1, 1000), (1, 4, 2, 1000), (1, 32, 8, 1000), (1000, 1, 1, 100)]


class System(NamedTuple):
    """x starts standard normal; x = transition @ x + noise; y = reading @ x + error."""

    transition: np.ndarray
    reading: np.ndarray
    noise_sd: float
    error_sd: float
    y: np.ndarray  # (rows, series, readings)


def run(race: Race, only: Any) -> Iterator[Line]:
    engines = {"smcgpu": _smcgpu} | installed({"dynamax": _dynamax, "statsmodels": _statsmodels})
    for series, size, readings, rows in SHAPES:
        if only and f"{series}x{size}" not in only:
            continue
        rng = np.random.default_rng(size)
        transition = 0.9 * np.linalg.qr(rng.normal(size=(size, size)))[0]
        y = np.where(
            rng.uniform(size=(rows, series, readings)) < 0.1,
            np.nan,
            rng.normal(size=(rows, series, readings)),
        )
        system = System(transition, rng.normal(size=(readings, size)) / size**0.5, 0.5, 0.7, y)
        timings = race.run({name: engine(system) for name, engine in engines.items()})
        yield from lines(
            f"kalman {series} x size {size}",
            timings,
            lambda t, n=rows: t.seconds / n * 1e6,
            "us a row",
            {"smcgpu": 2},
            1,
        )


def _smcgpu(system: System) -> list[Way]:
    def init(params: Any) -> Any:
        return numpyro.sample(
            "first", dist.Normal(jnp.zeros((system.y.shape[1], len(system.transition))), 1.0)
        )

    def step(params: Any, x: Any, inputs: Any) -> Any:
        x = numpyro.sample("x", dist.Normal(x @ params["transition"].T, params["noise_sd"]))
        numpyro.sample("y", dist.Normal(x @ params["reading"].T, params["error_sd"]))
        return x

    def evidence(key: jax.Array, params: Any) -> jax.Array:
        return smcgpu.filter(
            key, smcgpu.Model(init, step), {"y": params.pop("y")}, params
        ).log_evidence

    return [Way(evidence, (system._asdict(),))]


def _dynamax(system: System) -> list[Way]:
    """It has no missing values, so a missing reading becomes a 0 that the state does not affect."""
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    def evidence(key: jax.Array, system: System) -> jax.Array:
        transition, reading, noise_sd, error_sd, y = system
        states, errors = jnp.eye(len(transition)), jnp.eye(len(reading))
        first = transition @ transition.T + noise_sd**2 * states

        def one(y: jax.Array) -> jax.Array:
            seen = ~jnp.isnan(y)
            readings = seen[..., None] * reading
            params = make_lgssm_params(
                jnp.zeros(len(states)),
                first,
                transition,
                noise_sd**2 * states,
                readings,
                error_sd**2 * errors,
            )
            total = lgssm_filter(params, jnp.where(seen, y, 0.0)).marginal_loglik
            return total - (~seen).sum() * jax.scipy.stats.norm.logpdf(0.0, 0.0, error_sd)

        return one(y[:, 0]) if y.shape[1] == 1 else jax.vmap(one, 1)(y).sum()

    return [Way(evidence, (system,))]


def _statsmodels(system: System) -> list[Way]:
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    transition, reading, noise_sd, error_sd, y = system
    states = np.eye(len(transition))

    def build(series: np.ndarray, univariate: bool) -> Any:
        model = KalmanFilter(
            len(reading),
            len(states),
            design=reading,
            obs_cov=error_sd**2 * np.eye(len(reading)),
            transition=transition,
            selection=states,
            state_cov=noise_sd**2 * states,
        )
        model.bind(np.ascontiguousarray(series))
        model.initialize_known(
            np.zeros(len(states)), transition @ transition.T + noise_sd**2 * states
        )
        model.filter_univariate = univariate
        return model

    def way(univariate: bool) -> Way:
        models = [build(series, univariate) for series in y.swapaxes(0, 1)]
        return Way(
            lambda key: sum(model.loglike() for model in models), (), jitted=False, on_device=False
        )

    return [way(False), way(True)]
