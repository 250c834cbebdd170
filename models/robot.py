"""A robot on a line, with an accelerometer in every row and a position fix now and then.

The state is its position, speed and acceleration. Inputs: the `command`ed acceleration. Give `fix`
as NaN in the rows that have none.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

MOTION = np.array([[1.0, 0.1, 0.005], [0.0, 1.0, 0.1], [0.0, 0.0, 0.5]])
THRUST = np.array([0.0, 0.0, 0.5])
JITTER = np.array([0.01, 0.01, 0.1])


def init(params: Named) -> Named:
    return {"motion": numpyro.sample("first", dist.Normal(jnp.zeros(3), 1.0))}


def move(state: Named, inputs: Named) -> Named:
    expected = MOTION @ state["motion"] + THRUST * inputs["command"]
    motion = numpyro.sample("motion", dist.Normal(expected, JITTER))
    numpyro.sample("acceleration", dist.Normal(motion[2], 0.2))
    return {"motion": motion}


def step(params: Named, state: Named, inputs: Named) -> Named:
    state = move(state, inputs)
    numpyro.sample("fix", dist.Normal(state["motion"][0], 0.5))
    return state


model = smcgpu.Model(init, step)
