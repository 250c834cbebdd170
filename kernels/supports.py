"""Maps from unconstrained coordinates onto the supports of distributions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Support(NamedTuple):
    """Each function takes a point, and then the distribution's parameters."""

    value: Callable[..., Array]
    coordinates: Callable[..., Array]
    log_slope: Callable[..., Array]  # of `value`, for each outcome


def _log_logistic_slope(x: Array) -> Array:
    return jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)


def _with_reference(log_ratios: Array) -> Array:
    return jnp.concatenate([log_ratios, jnp.zeros((*log_ratios.shape[:-1], 1))], axis=-1)


REAL = Support(lambda x, *_: x, lambda value, *_: value, lambda x, *_: jnp.zeros(()))
POSITIVE = Support(lambda x, *_: jnp.exp(x), lambda value, *_: jnp.log(value), lambda x, *_: x)
INTERVAL = Support(
    lambda x, low, high: jnp.clip(low + (high - low) * jax.nn.sigmoid(x), low, high),
    lambda value, low, high: jnp.log(value - low) - jnp.log(high - value),
    lambda x, low, high: jnp.log(high - low) + _log_logistic_slope(x),
)
UNIT = Support(
    lambda x, *_: jnp.minimum(jax.nn.sigmoid(x), 1 - jnp.finfo(x.dtype).epsneg),
    lambda value, *_: jnp.log(value) - jnp.log1p(-value),
    lambda x, *_: _log_logistic_slope(x),
)
# Ratios to the last element keep tiny shares apart, where stick-breaking would round them away.
SIMPLEX = Support(
    lambda x, *_: jax.nn.softmax(_with_reference(x)),
    lambda value, *_: jnp.log(value[..., :-1]) - jnp.log(value[..., -1:]),
    lambda x, *_: jax.nn.log_softmax(_with_reference(x)).sum(-1),
)
