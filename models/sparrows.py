"""A population's log size, whose growth depends on its density."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def prior() -> Named:
    q, r = (numpyro.sample(name, dist.InverseGamma(2.5, 2.5)) for name in "qr")
    b = numpyro.sample("b", dist.Normal(jnp.ones(2), jnp.sqrt(q)).to_event(1))
    return {"q": q, "r": r, "b": b, "c": numpyro.sample("c", dist.Normal(1.0, 2**0.5))}


def init(params: Named) -> Named:
    return {"x": numpyro.sample("first", dist.Normal(3.5, 0.1**0.5))}


def step(params: Named, state: Named, inputs: Named) -> Named:
    growth = params["b"][0] + params["b"][1] * jnp.exp(params["c"] * state["x"])
    x = numpyro.sample("x", dist.Normal(state["x"] + growth, jnp.sqrt(params["q"])))
    numpyro.sample("y", dist.Normal(jnp.exp(x), jnp.sqrt(params["r"])))
    return {"x": x}


model = smcgpu.Model(init, step, prior)
