"""An autoregression seen through counts. The link is drawn, and the state marginalised."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named
from smcgpu.models.linear_gaussian import init


def step(params: Named, state: Named, inputs: Named) -> Named:
    x = numpyro.sample("x", dist.Normal(0.8 * state["x"], 1.0))
    z = numpyro.sample("z", dist.Normal(10 * x, 0.1))
    numpyro.sample("count", dist.Poisson(jnp.exp(0.1 * z)))
    return {"x": x}


model = smcgpu.Model(init, step)
