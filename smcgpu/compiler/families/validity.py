"""Whether the parameters of a distribution with no family of its own are in range."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints

from smcgpu.compiler.families.family import Readers, find_reader
from smcgpu.compiler.families.structure import get_parts, is_from_numpyro, walk_parts
from smcgpu.kernels.densities import is_simplex
from smcgpu.kernels.numerics import Shape

# As one of these tends to infinity, or a positive one to 0, NumPyro's densities tend to 0.
_VANISHING_PARAMETERS = frozenset(
    {"loc", "scale", "rate", "alpha", "sharpness", "conditional_precision"}
    | {"concentration", "concentration0", "concentration1"}
)
_REALS = (constraints.real, constraints.real_vector)
_UNBOUNDED_PARAMETERS = frozenset({"low", "high", "logits", "gate_logits"})


def check_parameters(
    distribution: Distribution, readers: Readers, batch_shape: Shape, *, allow_limits: bool
) -> Array:
    """Whether the parameters of `distribution` and its parts are in range, for each of a batch.

    With `allow_limits`, one that has overflowed or underflowed is accepted. A value can then be
    scored, but not drawn.
    """
    if reader := find_reader(distribution, readers):
        family, parameters = reader(distribution)
        is_valid = family.valid(*parameters)
        if allow_limits and not family.ranks:
            is_valid |= family.valid(*map(_move_off_limits, parameters))
        checks = [is_valid]
    else:
        checks = [
            check_parameters(part, readers, distribution.batch_shape, allow_limits=allow_limits)
            for part in get_parts(distribution)
        ]
        checks += _check_arguments(distribution, allow_limits)
    is_aligned = distribution.batch_shape == batch_shape
    checks = [each if is_aligned and each.shape == batch_shape else each.all() for each in checks]
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def has_parameter_at_limit(distribution: Distribution) -> Array:
    """Whether a parameter has overflowed or underflowed, so that a NaN density stands for 0."""
    limits = [
        (jnp.isinf(value) | ((value == 0) & (rule is constraints.positive))).any()
        for part in walk_parts(distribution)
        if is_from_numpyro(type(part))
        for name, rule, value in _get_arguments(part)
        if name in _VANISHING_PARAMETERS
    ]
    return functools.reduce(jnp.logical_or, limits, jnp.array(False))


def _get_arguments(distribution: Distribution) -> Iterator[tuple[str, Any, Array]]:
    for name, rule in distribution.arg_constraints.items():
        value = vars(distribution).get(name)
        if isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
            yield name, rule, jnp.asarray(value)


def _check_arguments(distribution: Any, allow_limits: bool) -> Iterator[Array]:
    is_builtin = is_from_numpyro(type(distribution))
    for name, rule, value in _get_arguments(distribution):
        if type(distribution) is dist.ZeroInflatedPoisson and name == "rate":
            continue  # its Poisson part checks it, and accepts 0
        if allow_limits and is_builtin and name in _VANISHING_PARAMETERS:
            value = _move_off_limits(value)
        if rule is constraints.simplex:  # NumPyro's tolerance is too tight for float32
            yield is_simplex(value)
        elif rule in _REALS or constraints.is_dependent(rule) or rule.event_dim == 2:
            yield ~jnp.isnan(value)  # NumPyro has factorized a matrix, and a bad one left NaN
        else:
            yield jnp.asarray(rule(value))
            if name not in _UNBOUNDED_PARAMETERS and (is_builtin or not allow_limits):
                yield jnp.isfinite(value)
    if type(distribution) is dist.TwoSidedTruncatedDistribution:
        yield jnp.less(distribution.low, distribution.high)
    elif type(distribution) is dist.DiscreteUniform:
        yield jnp.less_equal(distribution.low, distribution.high)


def _move_off_limits(value: Array) -> Array:
    """The nearest value that is neither infinite nor 0."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    limits = np.finfo(value.dtype)
    return jnp.where(value == 0, limits.tiny, jnp.clip(value, limits.min, limits.max))
