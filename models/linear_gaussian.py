"""An autoregression seen through a precise linear sensor."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    return {"x": numpyro.sample("first", dist.Normal(0.0, 1.0))}


def step(params: Named, state: Named, inputs: Named) -> Named:
    x = numpyro.sample("x", dist.Normal(0.8 * state["x"], 1.0))
    numpyro.sample("y", dist.Normal(10 * x, 0.1))
    return {"x": x}


model = smcgpu.Model(init, step)
