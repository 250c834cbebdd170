"""Lorenz '96 with an unknown forcing, after Murray, Singh and Lee, "Anytime Monte Carlo".

A row is 0.4 of a unit of time, and reads the first four of the eight states.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

import smcgpu
from smcgpu.models import Named

PARAMS = {"forcing": 4.8801}
TICK, TICKS_A_ROW = 0.05, 8


def prior() -> Named:
    return {"forcing": numpyro.sample("forcing", dist.Uniform(0.0, 7.0))}


def init(params: Named) -> Named:
    return {"x": numpyro.sample("first", dist.Normal(jnp.zeros(8), 0.01))}


def step(params: Named, state: Named, inputs: Named) -> Named:
    def slope(x: Array) -> Array:
        return jnp.roll(x, 1) * (jnp.roll(x, -1) - jnp.roll(x, 2)) - x + params["forcing"]

    def tick(_: Array, x: Array) -> Array:  # by the classical Runge-Kutta method
        a = slope(x)
        b = slope(x + TICK / 2 * a)
        c = slope(x + TICK / 2 * b)
        d = slope(x + TICK * c)
        return numpyro.sample(
            "x", dist.Normal(x + TICK / 6 * (a + 2 * b + 2 * c + d), 0.01 * TICK**0.5)
        )

    x = lax.fori_loop(0, TICKS_A_ROW, tick, state["x"])
    numpyro.sample("y", dist.Normal(x[:4], 0.5))
    return {"x": x}


model = smcgpu.Model(init, step, prior)
