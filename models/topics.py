"""Latent Dirichlet allocation, one word a row. Inputs: the word's `document`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def init(params: Named) -> Named:
    return {
        "mixes": numpyro.sample(
            "mixes", dist.Dirichlet(jnp.ones((params["documents"], params["topics"])))
        ),
        "usage": numpyro.sample(
            "usage", dist.Dirichlet(jnp.ones((params["topics"], params["words"])))
        ),
    }


def step(params: Named, state: Named, inputs: Named) -> Named:
    topic = numpyro.sample("topic", dist.Categorical(state["mixes"][inputs["document"]]))
    numpyro.sample("word", dist.Categorical(state["usage"][topic]))
    return state


model = smcgpu.Model(init, step)
