"""The run-time part of a form, and what every kind of prior offers."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from smcgpu.compiler.forms import Form
from smcgpu.compiler.site import Site
from smcgpu.kernels.matrices import SMALL
from smcgpu.kernels.random import Counter

Hyper = tuple[Array, ...]  # a prior's parameters, each with the variables along its first axis


class Scaled(NamedTuple):
    """Which variable each element stands for, and its factor; for a finite one, its table."""

    k: Any
    which: Array


class Formed(NamedTuple):
    form: Form
    scaled: Scaled


class Child(Protocol):
    """A site with parameters that are forms. It is a pytree."""

    def log_density(self, hyper: Hyper, value: Array, seen: Array | None) -> Array:
        """The joint predictive density of the `seen` outcomes."""

    def marginal_log_densities(self, hyper: Hyper, value: Array) -> Array:
        """The predictive density of each outcome on its own."""

    def updated(self, hyper: Hyper, value: Array, seen: Array | None) -> Hyper: ...

    def plausible(self, counter: Counter, hyper: Hyper) -> tuple[Array, ...]:
        """Parameters from which a draw is a draw from the joint predictive."""


class Kind(Protocol):
    """A module for one kind of prior. `variables` are values for all of a node's variables."""

    def born(self, form: Form, parameters: Sequence[Array]) -> tuple[Hyper, Scaled]: ...

    def typical(self, form: Form, hyper: Hyper) -> Array:
        """Variables that are possible."""

    def draw(self, form: Form, counter: Counter, hyper: Hyper) -> Array: ...

    def value(self, formed: Formed, variables: Array) -> Array: ...

    def moments(self, formed: Formed, hyper: Hyper) -> tuple[Array, Array] | None:
        """The mean and variance, where they have a simple form."""

    def child(self, site: Site, parameters: Sequence[Any]) -> Child: ...


class Precision(Protocol):
    """A prior that scales all of a cluster's noise terms. Arrays have the blocks last."""

    def absorb(self, hyper: Hyper, innovations: Array, seen: Array) -> tuple[Array, Hyper]:
        """The innovations' predictive density, and the posterior."""

    def scaled(self, variables: Array, standard: Array) -> Array: ...

    def variances(self, hyper: Hyper) -> Array:
        """The expected variance of a noise term in each block."""


def pick(table: Array, index: Any) -> Array:
    """`table[index]`. A short table is read by selection, which fuses where a gather would not."""
    index = jnp.asarray(index)
    shape = index.shape + table.shape[1:]
    if len(table) > SMALL:
        return table.at[index].get(mode="clip")
    index = index[(..., *[None] * (table.ndim - 1))]
    picked = functools.reduce(
        lambda rest, i: jnp.where(index == i, table[i], rest), range(1, len(table)), table[0]
    )
    return jnp.broadcast_to(picked, shape)


def add_at(table: Array, index: Array, values: Array) -> Array:
    values = values.reshape(index.size, *table.shape[1:])
    if len(table) == 1:
        return table + values.sum(0)
    index = jnp.clip(index.ravel(), 0, len(table) - 1)
    if index.size > 1 or math.prod(table.shape) > 4096:
        return table.at[index].add(values, mode="promise_in_bounds")
    chosen = lax.broadcasted_iota(index.dtype, table.shape, 0) == index[0]
    return table + jnp.where(chosen, values[0], 0.0)


def uses(index: Array, count: int) -> Array | float:
    """For each element, how many elements stand for its variable."""
    if index.size == 1:
        return 1.0
    return pick(add_at(jnp.zeros(count), index, jnp.ones(index.shape)), index)


def masked(terms: Array, seen: Array | None) -> Array:
    return terms if seen is None else jnp.where(seen, terms, 0.0)
