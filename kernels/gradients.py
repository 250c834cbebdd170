"""Gradients through random choices that cannot be differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from .numerics import Shape, real_type
from .staging import identity_primitive


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def score_term(log_probability: Callable[..., Array], shape: Shape, *args: Any) -> Array:
    """Zeros that have the derivatives of `log_probability(*args)`, and cost nothing otherwise.

    Added to a log weight for every discrete draw and every resampling, this makes the gradient of
    the log evidence a consistent estimator (Ścibior and Wood 2021, "Differentiable particle
    filtering without modifying the forward pass").
    """
    # Depending on every argument, in name only, makes `vmap` batch value and slope alike.
    nothing = (
        jnp.where(False, jnp.any(arg), 0.0)
        for arg in jax.tree.leaves(args)
        if isinstance(arg.dtype, np.dtype)
    )
    return sum(nothing, jnp.zeros(shape, real_type()))


@score_term.defjvp
def _score_term_jvp(
    log_probability: Callable[..., Array], shape: Shape, args: Any, tangents: Any
) -> tuple[Array, Array]:
    zeros = score_term(log_probability, shape, *args)
    return zeros, (1 + lax.stop_gradient(zeros)) * jax.jvp(log_probability, args, tangents)[1]


def has_gradient(function: Callable[..., Array], *arguments: Any) -> bool:
    """In its first argument. False where JAX has none, as for a callback or a while loop."""
    jax.eval_shape(function, *arguments)  # so that a fault of its own is not taken for that
    try:
        jax.eval_shape(jax.grad(function, allow_int=True), *arguments)
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


def refusing_derivatives(name: str, message: str) -> Callable[[Array], Array]:
    """An identity that raises where it is differentiated."""

    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    # A primitive, since some JAX versions drop a `custom_jvp` rule when they differentiate a loop.
    primitive = identity_primitive(name)
    ad.primitive_jvps[primitive] = refuse
    return primitive.bind


# For use in a derivative rule whose own derivative would be wrong.
first_order_only = refusing_derivatives(
    "first_order_only",
    "Second derivatives through a marginalised Gaussian state are not available. "
    "Take finite differences of the gradient, or pass delay=False.",
)
