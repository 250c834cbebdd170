"""Statements for use inside a model, which steer or read delayed sampling."""

from typing import Any

import jax.numpy as jnp
import numpyro
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from smcgpu.compiler.tracing import is_recording


def value(x: Any) -> Any:
    """`x`, any pytree, with whatever it depends on drawn far enough to make it concrete."""
    return checkpoint_name(x, "smcgpu.value")


def predictive(distribution: Distribution, at: ArrayLike) -> Array:
    """The log density with which each outcome of `distribution` would be observed as `at`.

    Marginalised parameters are integrated out, given the sites before this statement. Nothing is
    conditioned on `at`, and no weight changes. Outside smcgpu it is `distribution.log_prob(at)`.
    """
    if not is_recording():
        return distribution.log_prob(at)
    outcomes = jnp.shape(at)[: jnp.ndim(at) - distribution.event_dim]
    distribution = distribution.expand(jnp.broadcast_shapes(distribution.batch_shape, outcomes))
    return numpyro.sample("predictive", distribution, obs=at, infer={"predictive": True})
