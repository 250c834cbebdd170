"""Rain that falls only from clouds, and is heavier when it is warm. A gauge may read it."""

import numpyro
import numpyro.distributions as dist
from jax import Array, lax


def program(gauge: Array | None = None) -> None:
    temperature = numpyro.sample("temperature", dist.Normal(25.0, 2.0))
    cloudy = numpyro.sample("cloudy", dist.Bernoulli(0.9))

    def shower() -> Array:
        return numpyro.sample("shower", dist.Gamma(2.0, 1 / (5 + temperature / 25)))

    rain = numpyro.deterministic("rain", lax.cond(cloudy, shower, lambda: 0.0))
    numpyro.sample("gauge", dist.Normal(rain, 1.0), obs=gauge)
