"""A random walk of which nothing is observed."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def step(params: Named, state: Named, inputs: Named) -> Named:
    return {"x": numpyro.sample("x", dist.Normal(state["x"], 1.0))}


model = smcgpu.Model(lambda params: {"x": 0.0}, step)
