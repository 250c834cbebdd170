"""Stochastic volatility: returns whose log variance is a stationary autoregression."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

PARAMS = {"mu": -1.02, "rho": 0.9702, "sigma": 0.178}


def prior() -> Named:
    return {
        "mu": numpyro.sample("mu", dist.Normal(0.0, 2.0)),
        "rho": numpyro.sample("rho", dist.Beta(9.0, 1.0)),
        "sigma": numpyro.sample("sigma", dist.Gamma(2.0, 4.0)),
    }


def init(params: Named) -> Named:
    spread = params["sigma"] / jnp.sqrt(1 - params["rho"] ** 2)
    return {"x": numpyro.sample("first", dist.Normal(params["mu"], spread))}


def step(params: Named, state: Named, inputs: Named) -> Named:
    mean = params["mu"] + params["rho"] * (state["x"] - params["mu"])
    x = numpyro.sample("x", dist.Normal(mean, params["sigma"]))
    numpyro.sample("y", dist.Normal(0.0, jnp.exp(x / 2)))
    return {"x": x}


model = smcgpu.Model(init, step, prior)
