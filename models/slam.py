"""A robot that maps a corridor of black and white cells as it slips along it."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    with numpyro.plate("corridor", params.get("cells", 100)):
        return {"map": numpyro.sample("map", dist.Bernoulli(0.5)), "position": 0}


def step(params: Named, state: Named, inputs: Named) -> Named:
    moved = numpyro.sample("moved", dist.Bernoulli(0.5))
    position = jnp.minimum(state["position"] + moved, len(state["map"]) - 1)
    numpyro.sample("colour", dist.Bernoulli(jnp.where(state["map"][position], 0.9, 0.1)))
    return state | {"position": position}


model = smcgpu.Model(init, step)
