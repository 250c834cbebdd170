"""The true support of a composite distribution.

NumPyro declares only the outermost: the last transform's codomain, or a mixture's first component.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints, transforms

from smcgpu.compiler.families.censored import CENSORED_TYPES
from smcgpu.compiler.families.structure import HURDLE_TYPES, WRAPPER_TYPES
from smcgpu.compiler.families.truncated import build_truncation, has_truncation_kernel
from smcgpu.kernels.densities import is_simplex
from smcgpu.kernels.numerics import as_real

# Their kernels have a density at 0, which NumPyro's `positive` excludes.
_CLOSED_AT_ZERO = (dist.Exponential, dist.HalfNormal, dist.Gamma, dist.Chi2)


def get_declared_support(distribution: Distribution) -> Any:
    """None if it declares none."""
    support = distribution.support
    return None if support is None or constraints.is_dependent(support) else support


def get_enclosing_support(distribution: Any) -> Any:
    """A constraint that every value satisfies."""
    if type(distribution) in WRAPPER_TYPES:
        support = get_enclosing_support(distribution.base_dist)
    elif type(distribution) is dist.MixtureGeneral and distribution._support is None:
        first, *others = map(get_enclosing_support, distribution.component_distributions)
        support = first if all(other is first for other in others) else constraints.real
    else:
        return get_declared_support(distribution)
    missing_rank = 0 if support is None else distribution.event_dim - support.event_dim
    return constraints.independent(support, missing_rank) if missing_rank > 0 else support


def check_membership(distribution: Any, value: Array) -> Array | None:
    """Whether each outcome is in the support, or None if the density has no boundary.

    The result reads every parameter that moves a discontinuity of the density.
    """
    kind = type(distribution)
    value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, distribution.shape()))
    checks: list[Array | None]
    if kind in WRAPPER_TYPES:
        checks = [check_membership(distribution.base_dist, value)]
    elif kind in CENSORED_TYPES:  # a censored value may be anywhere
        inside = check_membership(distribution.base_dist, _drop_event(distribution, value))
        checks = [None if inside is None else inside | True]
    elif kind is dist.MixtureGeneral:
        components = [
            check_membership(each, value) for each in distribution.component_distributions
        ]
        checks = [_check_union(components), _check_constraint(distribution._support, value)]
    elif kind is dist.MixtureSameFamily:
        components = distribution.component_distribution
        inside = check_membership(components, jnp.expand_dims(value, distribution.mixture_dim))
        checks = [None if inside is None else inside.any(-1)]
    elif isinstance(distribution, (dist.discrete.ZeroInflatedProbs, HURDLE_TYPES)):
        inside = check_membership(distribution.base_dist, value)
        checks = [None if inside is None else inside | (value == 0)]
    elif _inherits_transformed_support(distribution):
        checks = _check_transformed(distribution, value)
    elif has_truncation_kernel(distribution):
        attributes = vars(distribution)
        checks = [
            value >= attributes.get("low", -jnp.inf),
            value <= attributes.get("high", jnp.inf),
        ]
    elif kind in _CLOSED_AT_ZERO:
        checks = [value >= 0]
    else:
        checks = [_check_constraint(get_declared_support(distribution), value)]
    batch_rank = value.ndim - distribution.event_dim
    reduced = [each.all(range(batch_rank, each.ndim)) for each in checks if each is not None]
    return functools.reduce(jnp.logical_and, reduced) if reduced else None


def get_feasible_value(distribution: Any) -> Array:
    """A value in the support, which broadcasts to the distribution's shape.

    Raises:
        NotImplementedError: If its constraint has no `feasible_like`.
    """
    if type(distribution) in WRAPPER_TYPES:
        return get_feasible_value(distribution.base_dist)
    if type(distribution) is dist.MixtureGeneral:
        return get_feasible_value(distribution.component_distributions[0])
    if has_truncation_kernel(distribution):
        return build_truncation(distribution).origin
    if _inherits_transformed_support(distribution):
        base = distribution.base_dist
        value = jnp.broadcast_to(get_feasible_value(base), base.shape())
        return transforms.ComposeTransform(distribution.transforms)(value)
    prototype = as_real(jnp.zeros(distribution.shape()))
    support = get_declared_support(distribution)
    return prototype if support is None else jnp.asarray(support.feasible_like(prototype))


def _inherits_transformed_support(distribution: Distribution) -> bool:
    kind, parent = type(distribution), dist.TransformedDistribution
    return (
        issubclass(kind, parent)
        and kind.support is parent.support
        and kind.log_prob is parent.log_prob
    )


def _check_transformed(distribution: Any, value: Array) -> list[Array | None]:
    checks = []
    for transform in reversed(list(_flatten_transforms(distribution.transforms))):
        checks.append(_check_constraint(transform.codomain, value))
        value = transform.inv(value)
    return [*checks, check_membership(distribution.base_dist, value)]


def _flatten_transforms(parts: Sequence[Any]) -> Iterator[Any]:
    for part in parts:
        if type(part) is transforms.ComposeTransform:
            yield from _flatten_transforms(part.parts)
        else:
            yield part


def _check_constraint(constraint: Any, value: Array) -> Array | None:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is None or constraint is constraints.real:
        return None
    # NumPyro's tolerance for a simplex is too tight for float32.
    return (
        is_simplex(value) if constraint is constraints.simplex else jnp.asarray(constraint(value))
    )


def _check_union(checks: Sequence[Array | None]) -> Array | None:
    bounded = [each for each in checks if each is not None]
    has_unbounded = jnp.array(len(bounded) < len(checks))
    return functools.reduce(jnp.logical_or, bounded, has_unbounded) if bounded else None


def _drop_event(distribution: Distribution, value: Array) -> Array:
    return value[..., 0] if distribution.event_dim else value
