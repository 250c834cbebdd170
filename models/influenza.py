"""Influenza in a boarding school of 763, with the boys in bed counted exactly each day."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

# British Medical Journal, 1978.
IN_BED = [6, 25, 73, 222, 294, 258, 237, 191, 125, 69, 27, 11, 4]


def prior() -> Named:
    return {name: numpyro.sample(name, dist.Beta(2.0, 2.0)) for name in ("delta", "gamma")}


def init(params: Named) -> Named:
    return {"s": 760, "i": 3}


def step(params: Named, state: Named, inputs: Named) -> Named:
    s, i = state["s"], state["i"]
    contacts = numpyro.sample("contacts", dist.Binomial(s, -jnp.expm1(-10 * i / 763)))
    infections = numpyro.sample("infections", dist.Binomial(contacts, params["delta"]))
    recoveries = numpyro.sample("recoveries", dist.Binomial(i, params["gamma"]))
    return {
        "s": s - infections,
        "i": numpyro.sample("in_bed", dist.Delta(i + infections - recoveries)),
    }


model = smcgpu.Model(init, step, prior)
