"""The multivariate normal, given by its Cholesky factor, with any elements missing."""

import jax.numpy as jnp
from jax import Array

from .densities import LOG_SQRT_TWO_PI
from .matrices import cholesky, diagonal, gram, matvec, solve_lower
from .numerics import Shape
from .random import Counter, normal


def draw(counter: Counter, shape: Shape, loc: Array, lower: Array) -> Array:
    return loc + matvec(lower, normal(counter, shape))


def log_density(value: Array, loc: Array, lower: Array, present: Array | None = None) -> Array:
    """The density of the elements in `present`, by default all."""
    residual, size = value - loc, jnp.asarray(lower.shape[-1])
    if present is not None:
        lower = _factor_of(present, gram(lower))
        residual, size = jnp.where(present, residual, 0.0), present.sum(-1)
    log_scale = jnp.log(diagonal(lower)).sum(-1)
    return -0.5 * (solve_lower(lower, residual) ** 2).sum(-1) - (log_scale + size * LOG_SQRT_TWO_PI)


def complete(counter: Counter, value: Array, present: Array, loc: Array, lower: Array) -> Array:
    """Draw the missing elements given the others, by correcting an unconditional draw."""
    free, covariance = draw(counter, value.shape, loc, lower), gram(lower)
    factor = _factor_of(present, covariance)
    whitened = solve_lower(factor, jnp.where(present, value - free, 0.0))
    gains = solve_lower(factor[..., None, :, :], covariance * present[..., None, :])
    return free + matvec(gains, whitened)


def _factor_of(present: Array, covariance: Array) -> Array:
    """The Cholesky factor once each missing element is made an independent standard normal."""
    both = present[..., :, None] & present[..., None, :]
    identity = jnp.eye(covariance.shape[-1], dtype=covariance.dtype)
    return cholesky(jnp.where(both, covariance, identity))
