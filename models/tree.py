"""A fixed mean with a new child in every row, both read with noise."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def step(params: Named, state: Named, inputs: Named) -> Named:
    b = numpyro.sample("b", dist.Normal(state["a"], 10**0.5))
    numpyro.sample("y_a", dist.Normal(state["a"], 1000**0.5))
    numpyro.sample("y_b", dist.Normal(b, 1000**0.5))
    return state


model = smcgpu.Model(lambda params: {"a": numpyro.sample("a", dist.Normal(0.0, 10.0))}, step)
