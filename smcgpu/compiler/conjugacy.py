"""The table of conjugate pairs.

A rule says only what one observation adds to the prior's parameters. Predictive densities and draws
follow from the two families' own.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.families import continuous as real
from smcgpu.compiler.families import discrete as whole
from smcgpu.compiler.families.family import Family


class Prior(NamedTuple):
    """A site's value is a variable of `family`, raised to `power`."""

    family: Family
    power: int = 1


class Rule(NamedTuple):
    """The parameter at `position` of `child` may be `k * v**power`, for `v` of the family `prior`.

    `increments(value, *parameters)` gets k in that parameter's place. k is 1 unless `v` is a gamma.
    A rule is `linear` if one observation's predictive density is the child's at the prior's mean.
    """

    prior: Family
    child: Family
    position: int
    increments: Callable[..., tuple[Array | float, ...]]
    power: float = 1
    linear: bool = False


def _squares(value: Array, loc: Array | float, k: Array) -> tuple[float, Array]:
    return 0.5, 0.5 * jnp.square((value - loc) / k)


FINITE = whole.CATEGORICAL_LOGITS

PRIORS = {
    real.BETA: Prior(real.BETA),
    real.GAMMA: Prior(real.GAMMA),
    real.INVERSE_GAMMA: Prior(real.GAMMA, power=-1),
    real.DIRICHLET: Prior(real.DIRICHLET),
    real.INVERSE_WISHART: Prior(real.INVERSE_WISHART),  # of Gaussian sites only
    # Any likelihood is conjugate to a variable with few values.
    whole.BERNOULLI: Prior(FINITE),
    whole.BERNOULLI_LOGITS: Prior(FINITE),
    whole.CATEGORICAL: Prior(FINITE),
    whole.CATEGORICAL_LOGITS: Prior(FINITE),
}

NORMAL_PRECISION = Rule(real.GAMMA, real.NORMAL, 1, _squares, power=-0.5)

RULES = [
    Rule(real.BETA, whole.BERNOULLI, 0, lambda y, k: (y, 1 - y), linear=True),
    Rule(real.BETA, whole.BINOMIAL, 1, lambda y, n, k: (y, n - y)),
    Rule(real.BETA, whole.GEOMETRIC, 0, lambda y, k: (1.0, y)),
    Rule(real.BETA, whole.NEGATIVE_BINOMIAL_PROBS, 1, lambda y, r, k: (y, r)),
    Rule(real.GAMMA, whole.POISSON, 0, lambda y, k: (y, k)),
    Rule(real.GAMMA, real.EXPONENTIAL, 0, lambda y, k: (1.0, k * y)),
    Rule(real.GAMMA, real.GAMMA, 1, lambda y, shape, k: (shape, k * y)),
    Rule(real.GAMMA, real.INVERSE_GAMMA, 1, lambda y, shape, k: (shape, k / y)),
    NORMAL_PRECISION,
    Rule(real.GAMMA, real.HALF_NORMAL, 0, lambda y, k: _squares(y, 0.0, k), power=-0.5),
    Rule(
        real.GAMMA, real.LOG_NORMAL, 1, lambda y, loc, k: _squares(jnp.log(y), loc, k), power=-0.5
    ),
    Rule(real.GAMMA, real.LAPLACE, 1, lambda y, loc, k: (1.0, abs(y - loc) / k), power=-1),
    Rule(
        real.DIRICHLET,
        whole.CATEGORICAL,
        0,
        lambda y, k: (y[..., None] == jnp.arange(k.shape[-1]),),
        linear=True,
    ),
    Rule(real.DIRICHLET, whole.MULTINOMIAL, 1, lambda y, n, k: (y,)),
]
