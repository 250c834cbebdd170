"""An even mixture of an unknown number of normal components."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

import smcgpu


def program(y: Array, capacity: int = 72) -> None:
    count = numpyro.deterministic("components", 1 + numpyro.sample("more", dist.Geometric(0.25)))
    _, used = smcgpu.Slots.empty("components", capacity).reserve(count)
    with numpyro.plate("slots", capacity), numpyro.handlers.mask(mask=used):
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 1.0))
        mean = numpyro.sample("mean", dist.Normal(0.0, jnp.sqrt(10 * variance)))
    shares = dist.Categorical(logits=jnp.where(used, 0.0, -jnp.inf))
    mixture = dist.MixtureSameFamily(shares, dist.Normal(mean, jnp.sqrt(variance)))
    numpyro.sample("y", mixture, obs=y)
