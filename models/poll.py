"""A poll: how likely is it that over half of all voters agree?"""

import numpyro
import numpyro.distributions as dist
from jax import Array


def program(votes: Array, asked: int = 100) -> None:
    share = numpyro.sample("share", dist.Uniform(0.0, 1.0))
    numpyro.sample("votes", dist.Binomial(asked, share), obs=votes)
