"""Dengue among the people and the mosquitoes of Yap, after Funk et al. (2016).

Inputs: `reported`, true on the days whose reports are not missing. Run it with `alive=True`.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

import smcgpu
from smcgpu.models import Named

PARAMS = {"people": 7370}


def prior() -> Named:
    def per_day(name: str, days: float) -> Array:
        return numpyro.sample(name, dist.Beta(1 + 2 / days, 3 - 2 / days))

    def share(name: str) -> Array:
        return numpyro.sample(name, dist.Beta(1.0, 1.0))

    return {
        "human": {
            "lambda": share("human/lambda"),
            "delta": per_day("human/delta", 4.4),
            "gamma": per_day("human/gamma", 4.5),
        },
        "mosquito": {"lambda": share("mosquito/lambda"), "delta": per_day("mosquito/delta", 6.5)},
        "rho": share("rho"),
    }


def init(params: Named) -> Named:
    i = 1 + numpyro.sample("ill", dist.Poisson(5.0))
    e = numpyro.sample("exposed", dist.Poisson(5.0))
    rest = jnp.maximum(params["people"] - i - e, 0)
    immune = jnp.floor((rest + 1) * numpyro.sample("immune", dist.Uniform())).astype(int)
    mosquitoes = params["people"] * 10 ** numpyro.sample("log_ratio", dist.Uniform(-1.0, 2.0))
    return {
        "human": {"s": rest - jnp.minimum(immune, rest), "e": e, "i": i},
        "mosquito": {"s": mosquitoes.astype(int), "e": 0, "i": 0},
        "unreported": i,
    }


def seir(rates: Named, own: Named, pressure: Array) -> tuple[Named, Array]:
    """A day in one population, and its onsets. Only people have a rate of recovery."""
    contacts = numpyro.sample("contacts", dist.Binomial(own["s"], -jnp.expm1(-pressure)))
    exposures = numpyro.sample("exposures", dist.Binomial(contacts, rates["lambda"]))
    onsets = numpyro.sample("onsets", dist.Binomial(own["e"], rates["delta"]))
    ill = own["i"] + onsets
    if "gamma" in rates:
        ill -= numpyro.sample("recoveries", dist.Binomial(own["i"], rates["gamma"]))
    return {"s": own["s"] - exposures, "e": own["e"] + exposures - onsets, "i": ill}, onsets


def step(params: Named, state: Named, inputs: Named) -> Named:
    human, mosquito = state["human"], state["mosquito"]
    with numpyro.handlers.scope(prefix="human"):
        people, onsets = seir(params["human"], human, mosquito["i"] / params["people"])
    with numpyro.handlers.scope(prefix="mosquito"):
        swarm, _ = seir(params["mosquito"], mosquito, human["i"] / params["people"])
        births = numpyro.sample("births", dist.Binomial(sum(swarm.values()), 1 / 7))
        swarm = {n: numpyro.sample(f"{n} left", dist.Binomial(x, 6 / 7)) for n, x in swarm.items()}
    unreported = state["unreported"] + onsets
    numpyro.sample("reports", dist.Binomial(unreported, params["rho"]))
    return {
        "human": people,
        "mosquito": swarm | {"s": swarm["s"] + births},
        "unreported": jnp.where(inputs["reported"], 0, unreported),
    }


model = smcgpu.Model(init, step, prior)
