"""A copy of a distribution in which each part checks its own support and uses our kernels."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import Distribution

from smcgpu.compiler.families import structure
from smcgpu.compiler.families.censored import CENSORED_TYPES, compute_censored_log_density
from smcgpu.compiler.families.family import Family, Readers, find_reader
from smcgpu.compiler.families.membership import (
    check_membership,
    get_declared_support,
    get_feasible_value,
)
from smcgpu.compiler.families.truncated import build_truncation, has_truncation_kernel
from smcgpu.compiler.families.validity import has_parameter_at_limit
from smcgpu.kernels.numerics import Shape, as_real, real_type
from smcgpu.kernels.random import Counter

_Methods = dict[str, Callable[..., Any]]


def rewrite_parts(holder: Any, readers: Readers, *, score_sampler: bool = False) -> Any:
    """With `score_sampler`, a `log_prob` that is overridden without `sample` is restored."""
    rewrite = functools.partial(rewrite_parts, readers=readers, score_sampler=score_sampler)
    if type(holder) in (list, tuple):
        return type(holder)(map(rewrite, holder))
    if type(holder) is dict:
        return {name: rewrite(item) for name, item in holder.items()}
    if not isinstance(holder, Distribution):
        return holder
    part = copy.copy(holder)
    if reader := find_reader(part, readers):
        vars(part).update(_build_family_methods(part, *reader(part)))
    else:
        vars(part).update(rewrite(vars(holder)))
        vars(part).update(_build_methods(holder, part, score_sampler))
    return part


def _build_family_methods(part: Any, family: Family, parameters: tuple[Any, ...]) -> _Methods:
    def sample(key: Array, sample_shape: Shape = ()) -> Array:
        shape = part.shape(sample_shape)
        return jnp.broadcast_to(family.draw(Counter.from_key(key), shape, *parameters), shape)

    def log_prob(value: Array, intermediates: Any = None) -> Array:
        value = jnp.asarray(value) if family.discrete else as_real(value)
        density = family.compute_limiting_log_density(value, *parameters)
        return density.sum(range(family.event_rank - part.event_dim, 0))  # a Delta's elements

    return {"sample": sample, "log_prob": log_prob}


def _build_methods(original: Any, part: Any, score_sampler: bool) -> _Methods:
    kind = type(part)
    if structure.has_stale_density(original):
        return {
            "log_prob": functools.partial(_refuse_density, kind),
            # An inherited one may bypass the new `sample`.
            "sample_with_intermediates": lambda *args, **kwargs: (part.sample(*args, **kwargs), []),
        }
    if kind in structure.WRAPPER_TYPES:
        return {}
    if kind is dist.IntervalCensoredDistribution:
        return {
            "sample": functools.partial(_draw_exact_interval, part),
            "log_prob": _guard_limits(
                original, functools.partial(compute_censored_log_density, part)
            ),
        }
    if kind in CENSORED_TYPES:
        log_prob = functools.partial(compute_censored_log_density, part)
        return {"log_prob": _guard_limits(original, log_prob)}
    if has_truncation_kernel(part):
        return {
            "sample": functools.partial(_draw_truncated, part),
            "log_prob": _guard_limits(
                original, lambda value: build_truncation(part).compute_log_density(as_real(value))
            ),
        }

    methods: _Methods = {}
    log_prob = part.log_prob
    if sampler_class := structure.find_sampler_class(original):
        if kind.support is not sampler_class.support:
            methods["sample"] = functools.partial(_refuse_draw, kind)
        elif score_sampler:
            log_prob = functools.partial(sampler_class.log_prob, part)
    return methods | {"log_prob": _guard_limits(original, _mask_outside(part, log_prob))}


def _mask_outside(part: Any, log_prob: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`log_prob`, made minus infinity outside the support, as NumPyro's is only if it validates."""

    def compute_log_prob(value: Array) -> Array:
        support = get_declared_support(part)
        if support is not None and not support.is_discrete and value.dtype.kind in "biu":
            value = as_real(value)
        if (inside := check_membership(part, value)) is None:
            return log_prob(value)
        with contextlib.suppress(NotImplementedError):  # this keeps NaN out of gradients
            feasible = lax.stop_gradient(get_feasible_value(part)).astype(value.dtype)
            value = jnp.where(inside[(..., *[None] * part.event_dim)], value, feasible)
        return jnp.where(inside, log_prob(value), -jnp.inf)

    return compute_log_prob


def _guard_limits(original: Any, log_prob: Callable[[Array], Array]) -> Callable[..., Array]:
    def compute_log_prob(value: Array, intermediates: Any = None) -> Array:
        density = as_real(log_prob(jnp.asarray(value)))
        return jnp.where(has_parameter_at_limit(original) & ~(density < jnp.inf), -jnp.inf, density)

    return compute_log_prob


def _draw_truncated(part: Any, key: Array, sample_shape: Shape = ()) -> Array:
    level = jax.random.uniform(key, part.shape(sample_shape), real_type())
    return build_truncation(part).compute_quantile(level)


def _draw_exact_interval(part: Any, key: Array, sample_shape: Shape = ()) -> Array:
    """NumPyro draws the uncensored value, with no axis for the two bounds."""
    value = as_real(part.base_dist.expand(part.batch_shape).sample(key, sample_shape))
    return jnp.stack([value, value], axis=-1)


def _refuse_density(kind: type, *_: Any) -> Array:
    raise NotImplementedError(
        f"{kind.__name__} overrides sample but inherits log_prob, which describes its base class. "
        "Define log_prob in the subclass too."
    )


def _refuse_draw(kind: type, *_: Any, **__: Any) -> Array:
    raise NotImplementedError(
        f"{kind.__name__} overrides log_prob and support but inherits sample, which draws from "
        "its base class. Define sample in the subclass too."
    )
