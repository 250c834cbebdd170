"""Models that 32 bits cannot get right, with their exact answers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import smcgpu

LARGE_OFFSET = {"start": 5.4e6, "start_sd": 10.0, "drift": 0.2, "step_sd": 0.05, "noise_sd": 30.0}
TINY_INCREMENT = {"start": 1e3, "start_sd": 0.1, "drift": 1e-3, "step_sd": 1e-5, "noise_sd": 0.1}
ORDINARY = {"start": 50.0, "start_sd": 10.0, "drift": 0.2, "step_sd": 0.5, "noise_sd": 3.0}


def init_drift(params):
    return numpyro.sample("x0", dist.Normal(params["start"], params["start_sd"]))


def step_drift(params, x, inputs):
    mean = x + params["drift"] + inputs.get("jump", 0.0)
    x = numpyro.sample("x", dist.Normal(mean, params["step_sd"]))
    numpyro.sample("y", dist.Normal(x, params["noise_sd"]))
    return x


DRIFT = smcgpu.Model(init_drift, step_drift)


def simulate_drift(params, row_count, jumps=0.0):
    rng = np.random.default_rng(0)
    steps = rng.normal(params["drift"], params["step_sd"], row_count) + jumps
    return params["start"] + steps.cumsum() + rng.normal(0, params["noise_sd"], row_count)


def filter_drift(params, series, jumps=0.0):
    """Return the Kalman filter's log evidence, last mean and last variance, in float64."""
    mean, variance, residuals, sds = params["start"], params["start_sd"] ** 2, [], []
    for value, jump in zip(series, np.broadcast_to(jumps, len(series)), strict=True):
        mean, variance = mean + params["drift"] + jump, variance + params["step_sd"] ** 2
        total = variance + params["noise_sd"] ** 2
        residuals.append(value - mean)
        sds.append(total**0.5)
        mean, variance = mean + variance / total * residuals[-1], variance * (1 - variance / total)
    return stats.norm.logpdf(residuals, scale=sds).sum(), mean, variance


def step_elapsed(params, previous_time, inputs):
    numpyro.sample("y", dist.Normal(0.0, jnp.sqrt(inputs["time"] - previous_time)))
    return inputs["time"]


ELAPSED = smcgpu.Model(lambda params: 1.7e9, step_elapsed)
TIMES = 1_700_000_000 + np.cumsum([10, 25, 5, 40, 200, 15])
READINGS = np.array([1.0, -4.0, 2.0, 7.0, -11.0, 3.0])
ELAPSED_EVIDENCE = stats.norm.logpdf(READINGS, scale=np.diff(TIMES, prepend=1.7e9) ** 0.5).sum()


def step_product(params, state, inputs):
    numpyro.sample("y", dist.Normal(params["price"] * inputs["quantity"] / 1e9, 1.0))
    return state


PRODUCT = smcgpu.Model(lambda params: 0.0, step_product)
