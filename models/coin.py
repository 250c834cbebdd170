"""Tosses of a coin whose bias is unknown."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def step(params: Named, state: Named, inputs: Named) -> Named:
    numpyro.sample("y", dist.Bernoulli(state["p"]))
    return state


model = smcgpu.Model(lambda params: {"p": numpyro.sample("p", dist.Beta(1.0, 1.0))}, step)
