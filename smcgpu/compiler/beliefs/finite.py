"""Arrays of independent variables with a few values each, held as tables of log probabilities.

A function of such a variable is held as its value in each state, states first. Any likelihood that
reads one variable for each outcome keeps the variables independent.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from smcgpu.compiler.beliefs.values import Formed, Hyper, Scaled, add_at, masked, pick, uses
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.forms import Form
from smcgpu.compiler.site import Site
from smcgpu.kernels.discrete import categorical
from smcgpu.kernels.numerics import as_real, count_type
from smcgpu.kernels.random import Counter


def born(form: Form, parameters: Sequence[Array]) -> tuple[Hyper, Scaled]:
    family, shape = form.node.family, form.node.shape
    assert family is not None
    count = parameters[0].shape[-1] if family.ranks else 2
    states = jnp.broadcast_to(
        jnp.arange(count, dtype=count_type()).reshape(-1, *[1] * len(shape)), (count, *shape)
    )
    logs = jax.vmap(lambda state: family.log_density(state, *parameters), out_axes=-1)(states)
    return (logs.reshape(-1, count),), Scaled(states, jnp.asarray(form.indices, np.int32))


def typical(form: Form, hyper: Hyper) -> Array:
    return hyper[0].argmax(-1)


def draw(form: Form, counter: Counter, hyper: Hyper) -> Array:
    return categorical(counter, hyper[0].shape[:-1], jnp.exp(hyper[0]))


def log_probability(hyper: Hyper, variables: Array) -> Array:
    return _in_state(hyper[0].T, variables).sum()


def value(formed: Formed, variables: Array) -> Array:
    return _in_state(formed.scaled.k, pick(variables, formed.scaled.which))


def moments(formed: Formed, hyper: Hyper) -> tuple[Array, Array]:
    shares = jnp.moveaxis(jnp.exp(pick(hyper[0], formed.scaled.which)), -1, 0)
    table = jnp.where(shares > 0, as_real(formed.scaled.k), 0.0)
    mean = (shares * table).sum(0)
    return mean, (shares * jnp.square(table - mean)).sum(0)


def child(site: Site, parameters: Sequence[Any]) -> "Child":
    assert site.family is not None
    form, (_, index) = next(p for p in parameters if isinstance(p, Formed))
    index = index.ravel()[0] if form.single else index
    tabled = tuple(isinstance(p, Formed) for p in parameters)
    arrays = tuple(p.scaled.k if isinstance(p, Formed) else p for p in parameters)
    return Child(site.family, form, tabled, jnp.broadcast_to(index, site.batch_shape), arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Child:
    family: Family = dataclasses.field(metadata={"static": True})
    form: Form = dataclasses.field(metadata={"static": True})
    tabled: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    index: Array  # the variable of each outcome
    parameters: tuple[Array, ...]

    def log_density(self, hyper: Hyper, value: Array, seen: Array | None) -> Array:
        return self._shares(hyper, self._likelihoods(hyper, value, seen)).sum()

    def marginal_log_densities(self, hyper: Hyper, value: Array) -> Array:
        return logsumexp(pick(hyper[0], self.index) + self._likelihoods(hyper, value, None), -1)

    def updated(self, hyper: Hyper, value: Array, seen: Array | None) -> Hyper:
        likelihoods = self._likelihoods(hyper, value, seen)
        return (
            add_at(hyper[0], self.index, likelihoods - self._shares(hyper, likelihoods)[..., None]),
        )

    def plausible(self, counter: Counter, hyper: Hyper) -> tuple[Array, ...]:
        if self.form.single:
            states = draw(self.form, counter, (pick(hyper[0], self.index.ravel()[0]),))
        else:
            states = pick(draw(self.form, counter, hyper), self.index)
        pairs = zip(self.parameters, self.tabled, strict=True)
        return tuple(_in_state(table, states) if tabled else table for table, tabled in pairs)

    def _likelihoods(self, hyper: Hyper, value: Array, seen: Array | None) -> Array:
        """With the states last. An invalid parameter in a possible state gives NaN."""

        def in_state(*parameters: Array) -> Array:
            density = self.family.compute_limiting_log_density(value, *parameters)
            return jnp.broadcast_to(masked(density, seen), self.index.shape)

        found = jax.vmap(in_state, [0 if each else None for each in self.tabled], -1)(
            *self.parameters
        )
        return jnp.where(pick(hyper[0], self.index) > -jnp.inf, found, 0.0)

    def _shares(self, hyper: Hyper, likelihoods: Array) -> Array:
        """Each variable's predictive density, divided among the outcomes that read it."""
        if self.index.size == 1:
            return logsumexp(pick(hyper[0], self.index) + likelihoods, -1)
        joint = pick(add_at(hyper[0], self.index, likelihoods), self.index)
        return logsumexp(joint, -1) / uses(self.index, len(hyper[0]))


def _in_state(table: Array, states: Array) -> Array:
    shape = jnp.broadcast_shapes(table.shape[1:], states.shape)
    table, states = jnp.broadcast_to(table, (len(table), *shape)), jnp.broadcast_to(states, shape)
    return jnp.take_along_axis(table, states[None], 0, mode="clip")[0]
