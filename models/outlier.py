"""A random walk whose sensor now and then reads nonsense, at an unknown rate."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    return {
        "x": numpyro.sample("first", dist.Normal(0.0, 10.0)),
        "p": numpyro.sample("p", dist.Beta(100.0, 1000.0)),
    }


def step(params: Named, state: Named, inputs: Named) -> Named:
    x = numpyro.sample("x", dist.Normal(state["x"], 1.0))
    flag = numpyro.sample("flag", dist.Bernoulli(state["p"]))
    numpyro.sample("y", dist.Normal(jnp.where(flag, 0.0, x), jnp.where(flag, 10.0, 1.0)))
    return state | {"x": x}


model = smcgpu.Model(init, step)
