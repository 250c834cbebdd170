"""Births, arrivals and deaths one at a time, by Gillespie's algorithm, between rough counts."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

import smcgpu
from smcgpu.models import Named

PARAMS = {"birth": 0.4, "death": 0.5, "arrival": 2.0, "seen": 0.8, "first": 20}


def init(params: Named) -> Named:
    return {"alive": params["first"]}


def step(params: Named, state: Named, inputs: Named) -> Named:
    def next_event(now: tuple[Array, Array]) -> tuple[Array, Array]:
        time, alive = now
        gain, loss = params["arrival"] + params["birth"] * alive, params["death"] * alive
        time += numpyro.sample("wait", dist.Exponential(gain + loss))
        change = 2 * numpyro.sample("is_gain", dist.Bernoulli(gain / (gain + loss))) - 1
        return time, jnp.where(time < 1, alive + change, alive)

    _, alive = lax.while_loop(lambda now: now[0] < 1, next_event, (jnp.zeros(()), state["alive"]))
    numpyro.sample("count", dist.Poisson(params["seen"] * alive + 0.1))
    return {"alive": alive}


model = smcgpu.Model(init, step)
