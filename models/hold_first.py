"""A noisy random walk that keeps its starting point in the state for ever."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named, kalman


def init(params: Named) -> Named:
    first = numpyro.sample("first", dist.Normal(0.0, 1.0))
    return {"first": first, "x": first}


def step(params: Named, state: Named, inputs: Named) -> Named:
    return state | kalman.step(params, state, inputs)


model = smcgpu.Model(init, step)
