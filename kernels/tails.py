"""Tail probabilities of standard symmetric distributions, as logarithms that never underflow.

A point is given as `anchor + offset`, where `anchor` is not negative, and `offset` is negative only
if `anchor` is 0. Results share an additive constant that depends on `anchor`, and is 0 when it is.
That keeps the normal's precision at any distance from its mean.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc, ndtri

from .densities import LOG_SQRT_TWO_PI

LOG_TWO = math.log(2)

_NORMAL_TAIL_START = 8.0  # from here the continued fraction converges in a few terms
_LINEAR_TAIL_START = 20.0  # from here arctan(exp(-z)) equals exp(-z) in float64


class Tail(NamedTuple):
    """A standard distribution that is symmetric about 0.

    Attributes:
        log_density: `(anchor, offset)`.
        log_survival: `(anchor, offset)`, the log probability of a larger value.
        find_offset: `(anchor, log_survival)`, the inverse of `log_survival`.
    """

    log_density: Callable[[Array, Array], Array]
    log_survival: Callable[[Array, Array], Array]
    find_offset: Callable[[Array, Array], Array]


def compute_log_complement(log_probability: Array) -> Array:
    """`log(1 - p)`, with a finite gradient where `p` is 0 or 1."""
    is_proper = log_probability < 0
    complement = jax.nn.log1mexp(-jnp.where(is_proper, log_probability, -1.0))
    return jnp.where(is_proper, complement, jnp.where(log_probability >= 0, -jnp.inf, jnp.nan))


def _compute_normal_log_density(anchor: Array, offset: Array) -> Array:
    return -offset * (anchor + offset / 2) - LOG_SQRT_TWO_PI


def _compute_normal_hazard(z: Array) -> Array:
    """Density over survival, by Laplace's continued fraction, for `z >= _NORMAL_TAIL_START`."""
    inverse_square, numerator, denominator = (1 / z) ** 2, jnp.ones_like(z), jnp.ones_like(z)
    for depth in range(5 if z.dtype == np.float32 else 16, 0, -1):
        numerator, denominator = numerator + depth * inverse_square * denominator, numerator
    return z * numerator / denominator


def _compute_normal_log_survival(anchor: Array, offset: Array) -> Array:
    z = anchor + offset
    is_far = z > _NORMAL_TAIL_START
    hazard = _compute_normal_hazard(jnp.where(is_far, z, _NORMAL_TAIL_START))
    exponent = jnp.where(is_far, _compute_normal_log_density(anchor, offset), anchor**2 / 2)
    return exponent + jnp.log(jnp.where(is_far, 1 / hazard, erfc(z * math.sqrt(0.5)) / 2))


def _find_normal_offset(anchor: Array, log_survival: Array) -> Array:
    is_far = anchor > _NORMAL_TAIL_START
    survival = jnp.exp(jnp.where(is_far, -1.0, log_survival - anchor**2 / 2))
    near_offset = -ndtri(jnp.minimum(survival, 1 - np.finfo(survival.dtype).epsneg)) - anchor

    start = jnp.where(is_far, anchor, _NORMAL_TAIL_START)
    hazard = _compute_normal_hazard(start)
    # The hazard integrates to `decrease` over the offset. Taken as linear, it gives a quantile
    # whose level is within 1e-5, which Newton's method refines in float64.
    decrease = jnp.where(is_far, -LOG_SQRT_TWO_PI - jnp.log(hazard) - log_survival, 1.0)
    inverse = 1 / hazard
    curvature = 2 * decrease * inverse**2 * (1 - inverse**2)
    offset = 2 * decrease * inverse / (1 + jnp.sqrt(1 + curvature))
    for _ in range(0 if offset.dtype == np.float32 else 2):
        end_hazard = _compute_normal_hazard(start + offset)
        integral = offset * (start + offset / 2) + jnp.log(end_hazard / hazard)
        offset += (decrease - integral) / end_hazard
    return jnp.where(is_far, offset, near_offset)


def _build_tail(
    log_density: Callable[[Array], Array],
    log_survival: Callable[[Array], Array],
    find_point: Callable[[Array], Array],
) -> Tail:
    """From functions of the upper half alone: points from 0, and log survivals to `-log(2)`."""

    def compute_log_survival(anchor: Array, offset: Array) -> Array:
        z = anchor + offset
        smaller_tail = log_survival(jnp.where(z < 0, -z, z))
        return jnp.where(z < 0, jnp.log1p(-jnp.exp(smaller_tail)), smaller_tail)

    def find_offset(anchor: Array, target: Array) -> Array:
        is_lower = target > -LOG_TWO
        target = jnp.minimum(target, -np.finfo(target.dtype).epsneg)
        z = find_point(jnp.where(is_lower, jax.nn.log1mexp(-target), target))
        return jnp.where(is_lower, -z, z) - anchor

    return Tail(
        lambda anchor, offset: log_density(abs(anchor + offset)), compute_log_survival, find_offset
    )


def _compute_soft_laplace_log_survival(z: Array) -> Array:
    near = jnp.where(z < _LINEAR_TAIL_START, z, _LINEAR_TAIL_START)
    return jnp.log(jnp.arctan(jnp.exp(-near)) * (2 / math.pi)) - (z - near)


def _find_soft_laplace_point(log_survival: Array) -> Array:
    near = jnp.maximum(log_survival, -_LINEAR_TAIL_START)
    return -jnp.log(jnp.tan(jnp.exp(near) * (math.pi / 2))) + (near - log_survival)


NORMAL = Tail(_compute_normal_log_density, _compute_normal_log_survival, _find_normal_offset)
LAPLACE = _build_tail(
    lambda z: -z - LOG_TWO, lambda z: -z - LOG_TWO, lambda log_q: -log_q - LOG_TWO
)
LOGISTIC = _build_tail(
    lambda z: jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z),
    lambda z: jax.nn.log_sigmoid(-z),
    lambda log_q: jnp.log1p(-jnp.exp(log_q)) - log_q,
)
CAUCHY = _build_tail(
    lambda z: -jnp.log1p(z**2) - math.log(math.pi),
    lambda z: jnp.log(jnp.arctan2(jnp.ones_like(z), z) / math.pi),
    lambda log_q: 1 / jnp.tan(math.pi * jnp.exp(log_q)),
)
SOFT_LAPLACE = _build_tail(
    lambda z: math.log(2 / math.pi) - jnp.logaddexp(z, -z),
    _compute_soft_laplace_log_survival,
    _find_soft_laplace_point,
)
