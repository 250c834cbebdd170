"""An epidemic in daily steps, seen through a noisy count of new infections."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

PARAMS = {"population": 100_000, "infected": 50, "contact": 0.3, "recovery": 0.15, "reporting": 0.5}


def init(params: Named) -> Named:
    return {"s": params["population"] - params["infected"], "i": params["infected"]}


def step(params: Named, state: Named, inputs: Named) -> Named:
    s, i = state["s"], state["i"]
    risk = -jnp.expm1(-params["contact"] * i / params["population"])
    infections = numpyro.sample("infections", dist.Binomial(s, risk))
    recoveries = numpyro.sample("recoveries", dist.Binomial(i, params["recovery"]))
    numpyro.sample("reports", dist.Poisson(params["reporting"] * infections + 0.1))
    return {"s": s - infections, "i": i + infections - recoveries}


model = smcgpu.Model(init, step)
