"""The Nile's annual flow at Aswan: a level that drifts, and in `jumps` now and then leaps."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named


def prior() -> Named:
    return {
        "sd_level": numpyro.sample("sd_level", dist.LogNormal(3.5, 1.0)),
        "sd_flow": numpyro.sample("sd_flow", dist.LogNormal(4.5, 1.0)),
    }


def init(params: Named) -> Named:
    return {"level": numpyro.sample("first", dist.Normal(1000.0, 300.0))}


def drift(params: Named, state: Named, inputs: Named) -> Named:
    level = numpyro.sample("level", dist.Normal(state["level"], params["sd_level"]))
    numpyro.sample("flow", dist.Normal(level, params["sd_flow"]))
    return {"level": level}


def leap(params: Named, state: Named, inputs: Named) -> Named:
    jump = numpyro.sample("jump", dist.Bernoulli(params["p_jump"]))
    sd_level = jnp.where(jump, params["sd_jump"], params["sd_level"])
    return drift(params | {"sd_level": sd_level}, state, inputs)


plain = smcgpu.Model(init, drift, prior)
jumps = smcgpu.Model(init, leap)
