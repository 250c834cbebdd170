"""A vehicle's speed and rate of turn, seen only through its two wheels."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def step(params: Named, state: Named, inputs: Named) -> Named:
    v = numpyro.sample("v", dist.Normal(state["v"], 1.0))
    w = numpyro.sample("w", dist.Normal(state["w"], 1.0))
    numpyro.sample("left", dist.Normal(v - 2 * w, 1.0))
    numpyro.sample("right", dist.Normal(v + 2 * w, 0.95**0.5))
    return {"v": v, "w": w}


model = smcgpu.Model(lambda params: {"v": 0.0, "w": 0.0}, step)
