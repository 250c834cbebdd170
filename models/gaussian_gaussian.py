"""Readings whose mean and spread both have Gaussian priors."""

import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    return {
        "mu": numpyro.sample("mu", dist.Normal(0.0, 10**0.5)),
        "s": numpyro.sample("s", dist.Normal(0.0, 1.0)),
    }


def step(params: Named, state: Named, inputs: Named) -> Named:
    numpyro.sample("y", dist.Normal(state["mu"], abs(state["s"])))
    return state


model = smcgpu.Model(init, step)
