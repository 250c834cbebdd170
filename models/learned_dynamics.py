"""A small neural network gives the transition's mean and scale. Train it with `smcgpu.fit`."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

PARAMS = {"noise": 0.5}


def network(seed: int = 0, width: int = 8) -> Named:
    """First weights, for `start={"network": ...}`."""
    first, offsets = jax.random.normal(jax.random.key(seed), (2, width)) / 2
    return {"hidden": (first, offsets), "output": (jnp.zeros((2, width)), jnp.zeros(2))}


def init(params: Named) -> Named:
    return {"x": numpyro.sample("first", dist.Normal(0.0, 1.0))}


def step(params: Named, state: Named, inputs: Named) -> Named:
    (slopes, offsets), (weights, biases) = (params["network"][n] for n in ("hidden", "output"))
    mean, log_scale = weights @ jnp.tanh(slopes * state["x"] + offsets) + biases
    x = numpyro.sample("x", dist.Normal(mean, jnp.exp(log_scale)))
    numpyro.sample("y", dist.Normal(x, params["noise"]))
    return {"x": x}


model = smcgpu.Model(init, step)
