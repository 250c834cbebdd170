"""A coin picks one of two models of some counts: Poisson, or geometric."""

import numpyro
import numpyro.distributions as dist
from jax import Array, lax


def program(counts: Array) -> None:
    def poisson() -> None:
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    def geometric() -> None:
        chance = numpyro.sample("chance", dist.Beta(2.0, 2.0))
        numpyro.sample("counts", dist.Geometric(chance), obs=counts)

    lax.cond(numpyro.sample("is_poisson", dist.Bernoulli(0.5)), poisson, geometric)
