"""A random walk from 0, read with noise."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def step(params: Named, state: Named, inputs: Named) -> Named:
    x = numpyro.sample("x", dist.Normal(state["x"], 1.0))
    numpyro.sample("y", dist.Normal(x, 1.0))
    return {"x": x}


model = smcgpu.Model(lambda params: {"x": 0.0}, step)
