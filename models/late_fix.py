"""The robot, with each fix referring to its position `lag` rows earlier: an input, up to 5."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named, robot


def init(params: Named) -> Named:
    state = robot.init(params)
    return state | {"past": jnp.full(6, state["motion"][0])}


def step(params: Named, state: Named, inputs: Named) -> Named:
    moved = robot.move(state, inputs)
    past = jnp.concatenate([moved["motion"][:1], state["past"][:-1]])
    numpyro.sample("fix", dist.Normal(past[inputs["lag"]], 0.5))
    return moved | {"past": past}


model = smcgpu.Model(init, step)
