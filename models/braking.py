"""A car brakes for a pedestrian. The evidence is the chance of a collision, found by splitting.

Factors reward the particles that look set to collide, and the last row takes the rewards back.
Inputs: `left`, the share of the time that is left after each row, as in `TICKS`.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

PARAMS = {"speed": 3.5, "noise": 0.1, "reward": 12.0}
TICKS = {"left": np.linspace(1, 0, 31)[1:]}
TICK = 0.1  # seconds
FULL_BRAKING = 4.0  # metres a second squared


def init(params: Named) -> Named:
    strength = numpyro.sample("strength", dist.TruncatedNormal(0.8, 0.02, low=0.5, high=1.0))
    threshold = numpyro.sample("threshold", dist.Uniform(4.0, 7.0))
    car = {"gap": 7.0, "speed": params["speed"], "reward": 0.0}
    return car | {"braking": FULL_BRAKING * strength, "threshold": threshold}


def step(params: Named, state: Named, inputs: Named) -> Named:
    slowing = jnp.where(state["gap"] < state["threshold"], state["braking"], 0.0)
    speed = numpyro.sample("speed", dist.Normal(state["speed"] - TICK * slowing, params["noise"]))
    speed = jnp.where(state["speed"] > 0, jnp.maximum(speed, 0.0), 0.0)
    gap = state["gap"] - TICK * speed

    overshoot = speed**2 / (2 * state["braking"]) - jnp.minimum(gap, state["threshold"])
    progress = 1 - inputs["left"]
    reward = params["reward"] * jnp.sqrt(progress) * jnp.minimum(overshoot, 0.0)
    reward = jnp.where(progress < 1, reward, jnp.where(gap <= 0, 0.0, -jnp.inf))
    numpyro.factor("splitting", reward - state["reward"])
    return state | {"gap": gap, "speed": speed, "reward": reward}


model = smcgpu.Model(init, step)
