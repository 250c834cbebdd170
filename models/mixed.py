"""A nonlinear scalar driven by a linear vector."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

TRANSITION = np.array([[1.0, 0.3, 0.0], [0.0, 0.92, -0.3], [0.0, 0.3, 0.92]])
READING = np.array([1.0, -1.0, 1.0])


def init(params: Named) -> Named:
    return {
        "u": numpyro.sample("first_u", dist.Normal(0.0, 1.0)),
        "z": numpyro.sample("first_z", dist.Normal(jnp.zeros(3), 1.0)),
    }


def step(params: Named, state: Named, inputs: Named) -> Named:
    u = numpyro.sample("u", dist.Normal(jnp.arctan(state["u"]) + state["z"][0], 0.1))
    z = numpyro.sample("z", dist.Normal(TRANSITION @ state["z"], 0.1))
    numpyro.sample("y_n", dist.Normal(0.1 * u * abs(u), 0.1**0.5))
    numpyro.sample("y_l", dist.Normal(READING @ z, 0.1**0.5))
    return {"u": u, "z": z}


model = smcgpu.Model(init, step)
