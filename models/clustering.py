"""A Dirichlet-process mixture of normals, a point at a time. Inputs: the point, `y`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import smcgpu
from smcgpu.models import Named

PARAMS = {"concentration": 1.0, "capacity": 24}


def init(params: Named) -> Named:
    with numpyro.plate("clusters", params["capacity"]):
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 1.0))
        mean = numpyro.sample("mean", dist.Normal(0.0, jnp.sqrt(10 * variance)))
    seating = smcgpu.ChineseRestaurant.empty("clusters", params["capacity"])
    return {"seating": seating, "mean": mean, "variance": variance}


def step(params: Named, state: Named, inputs: Named) -> Named:
    cluster, seating = state["seating"].seat("cluster", params["concentration"])
    numpyro.deterministic("clusters", seating.tables.count)
    with numpyro.handlers.mask(mask=cluster == jnp.arange(params["capacity"])):
        point = dist.Normal(state["mean"], jnp.sqrt(state["variance"]))
        numpyro.sample("y", point, obs=inputs["y"])
    return state | {"seating": seating}


model = smcgpu.Model(init, step)
