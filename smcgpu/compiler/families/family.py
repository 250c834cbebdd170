"""What the engine needs to know of a family of distributions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from smcgpu.kernels.supports import Support


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A family's operations, as functions of its parameters, which always come last.

    Attributes:
        name: For messages.
        requires: What `valid` demands, in words.
        valid: `(*parameters)`, true for each distribution of the batch that is well defined.
        draw: `(counter, shape, *parameters)`, where `shape` is that of the whole value.
        log_density: `(value, *parameters)`, minus infinity outside the support.
        event_rank: How many of a value's last axes make up one outcome.
        ranks: The same for each parameter. Empty when all are scalars.
        discrete: Whether values are integers.
        dtype: The type of values, if not the default integer or real type.
        opaque: Whether the parameters are arbitrary arrays, unrelated to the batch's shape.
        pathwise: Whether gradients flow through `draw`, if values are real.
        can_overflow: Whether `draw` may return `OVERFLOW`.
        blurred: `(value, *parameters)`, true where rounding is as large as the noise.
        complete: `(counter, value, present, *parameters)` draws a vector's missing elements. Such
            a family's `log_density` takes `present` as a last argument and gives their marginal.
        overflowed: `(value, *parameters)`, true where a parameter is infinite, and the density of
            `value` tends to zero as the parameter tends there.
        underflowed: The same for a parameter on the finite boundary of its range.
        valid_for_scoring: Replaces `valid` for an observed value, if `log_density` itself handles
            parameters that have overflowed or underflowed.
        sampler_log_density: The density of `draw`, if it is not `log_density`. Draws are then
            weighted by the ratio.
        allows_infinite_data: Whether an observed value may be infinite.
        scorable: Whether there is a `log_density` to speak of.
        is_singular: Whether real values have a point mass, so that `log_density` cannot move them.
        support: For real values that have a density, the coordinates in which they are moved.
        has_density: `(*parameters)`, false where a valid distribution is degenerate.
        edges: The places of the parameters that move the edge of the support.
    """

    name: str
    requires: str
    valid: Callable[..., Array]
    draw: Callable[..., Array]
    log_density: Callable[..., Array]
    event_rank: int = 0
    ranks: tuple[int, ...] = ()
    discrete: bool = False
    dtype: Any = None
    opaque: bool = False
    pathwise: bool = True
    can_overflow: bool = False
    blurred: Callable[..., Array] | None = None
    complete: Callable[..., Array] | None = None
    overflowed: Callable[..., Array] | None = None
    underflowed: Callable[..., Array] | None = None
    valid_for_scoring: Callable[..., Array] | None = None
    sampler_log_density: Callable[..., Array] | None = None
    allows_infinite_data: bool = False
    scorable: bool = True
    is_singular: bool = False
    support: Support | None = None
    has_density: Callable[..., Array] | None = None
    edges: tuple[int, ...] = ()

    def has_zero_limit(self, value: Array, *parameters: Array) -> Array:
        """Where a parameter has `overflowed` or `underflowed`."""
        limits = [test(value, *parameters) for test in (self.overflowed, self.underflowed) if test]
        return functools.reduce(jnp.logical_or, limits, jnp.array(False))

    def compute_limiting_log_density(self, value: Array, *parameters: Array) -> Array:
        """`log_density`, but minus infinity at a zero limit, and NaN if otherwise invalid."""
        density = jnp.where(self.valid(*parameters), self.log_density(value, *parameters), jnp.nan)
        return jnp.where(self.has_zero_limit(value, *parameters), -jnp.inf, density)


# NumPyro class -> the family and parameters of one of its instances
Reader = Callable[[Any], tuple[Family, tuple[Any, ...]]]
Readers = dict[type, Reader]


def find_reader(distribution: Any, readers: Readers) -> Reader | None:
    """By exact type, since a subclass may have changed the meaning of what it inherits."""
    return None if has_instance_methods(distribution) else readers.get(type(distribution))


def has_instance_methods(distribution: Any) -> bool:
    return not {"sample", "log_prob"}.isdisjoint(vars(distribution))


def positive(x: Array) -> Array:
    return (x > 0) & (x < jnp.inf)


def nonnegative(x: Array) -> Array:
    return (x >= 0) & (x < jnp.inf)
