"""An epidemic in continuous time, by Euler steps between reports that come at irregular times.

Inputs: the `days` since the last report, and `school`, a covariate that raises transmission.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

import smcgpu
from smcgpu.models import Named

FIXED = {"people": 10_000, "first": 20, "recovery": 0.25, "noise": 0.1, "school": 0.3, "size": 20.0}
PARAMS = FIXED | {"transmission": 0.5, "reporting": 0.6}
LONGEST_TICK = 0.25  # days


def prior() -> Named:
    return {
        "transmission": numpyro.sample("transmission", dist.LogNormal(-0.5, 0.5)),
        "reporting": numpyro.sample("reporting", dist.Beta(2.0, 2.0)),
    }


def init(params: Named) -> Named:
    return {"s": params["people"] - params["first"], "i": params["first"]}


def step(params: Named, state: Named, inputs: Named) -> Named:
    ticks = jnp.ceil(inputs["days"] / LONGEST_TICK).astype(int)
    tick, variance = inputs["days"] / ticks, params["noise"] ** 2
    rate = params["transmission"] * jnp.exp(params["school"] * inputs["school"]) / params["people"]

    def advance(_: Array, now: tuple[Array, ...]) -> tuple[Array, ...]:
        s, i, cases = now
        exposure = numpyro.sample("exposure", dist.Gamma(tick / variance, 1 / variance))
        infected = numpyro.sample("infected", dist.Binomial(s, -jnp.expm1(-rate * i * exposure)))
        recovered = numpyro.sample(
            "recovered", dist.Binomial(i, -jnp.expm1(-params["recovery"] * tick))
        )
        return s - infected, i + infected - recovered, cases + infected

    s, i, cases = lax.fori_loop(0, ticks, advance, (state["s"], state["i"], 0))
    numpyro.sample("reports", dist.NegativeBinomial2(params["reporting"] * cases, params["size"]))
    return {"s": s, "i": i}


model = smcgpu.Model(init, step, prior)
