"""Linear regression with an unknown variance, one row at a time. Inputs: the regressors, `x`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    variance = numpyro.sample("variance", dist.InverseGamma(3.0, 0.4))
    with numpyro.plate("regressors", params["regressors"]):
        slopes = numpyro.sample("slopes", dist.Normal(0.0, jnp.sqrt(variance)))
    return {"variance": variance, "slopes": slopes}


def step(params: Named, state: Named, inputs: Named) -> Named:
    numpyro.sample("y", dist.Normal(inputs["x"] @ state["slopes"], jnp.sqrt(state["variance"])))
    return state


model = smcgpu.Model(init, step)
