"""Arrays of beta, gamma and Dirichlet variables, updated by the rules of `conjugacy`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.beliefs.values import Formed, Hyper, Scaled, add_at, masked, pick, uses
from smcgpu.compiler.conjugacy import NORMAL_PRECISION, Rule
from smcgpu.compiler.families import continuous
from smcgpu.compiler.forms import Form
from smcgpu.compiler.site import Site
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.random import Counter

_POWERS: dict[float, Callable[[Array], Array]] = {
    1: jnp.positive,
    -1: jnp.reciprocal,
    0.5: jnp.sqrt,
    -0.5: lax.rsqrt,
}


def born(form: Form, parameters: Sequence[Array]) -> tuple[Hyper, Scaled]:
    shape = form.node.shape
    event = shape[len(form.node.batch_shape) :]
    ones = as_real(jnp.ones(shape)) if form.family is continuous.GAMMA else None
    hyper = tuple(jnp.broadcast_to(each, shape).reshape(-1, *event) for each in parameters)
    return hyper, Scaled(ones, jnp.asarray(form.indices, np.int32))


def typical(form: Form, hyper: Hyper) -> Array:
    """The mean."""
    if form.family is continuous.GAMMA:
        return hyper[0] / hyper[1]
    if form.family is continuous.BETA:
        return jnp.minimum(hyper[0] / (hyper[0] + hyper[1]), 1 - np.finfo(hyper[0].dtype).epsneg)
    return hyper[0] / hyper[0].sum(-1, keepdims=True)


def draw(form: Form, counter: Counter, hyper: Hyper) -> Array:
    return form.family.draw(counter, hyper[0].shape, *hyper)


def value(formed: Formed, variables: Array) -> Array:
    return _transformed(formed.form, formed.scaled.k, _gather_elements(formed, variables))


def moments(formed: Formed, hyper: Hyper) -> tuple[Array, Array] | None:
    form, (k, index) = formed
    if form.family is not continuous.GAMMA:
        total = hyper[0] + hyper[1] if len(hyper) == 2 else hyper[0].sum(-1, keepdims=True)
        mean = hyper[0] / total
        variance = mean * (total - hyper[0]) / (total * (total + 1))
        return value(formed, mean), _gather_elements(formed, variance)
    shape, rate = (pick(each, index) for each in hyper)
    if form.power == 1:
        return k * shape / rate, shape * jnp.square(k / rate)
    if form.power == -1:
        mean = k * rate / jnp.maximum(shape - 1, 0.0)
        return mean, mean**2 / jnp.maximum(shape - 2, 0.0)
    return None


def child(site: Site, parameters: Sequence[Any]) -> "Child":
    ((position, (form, (k, index))),) = [
        (i, p) for i, p in enumerate(parameters) if isinstance(p, Formed)
    ]
    assert site.family is not None
    rule = form.rule_for(site.family, position)
    assert rule is not None
    index = jnp.maximum(index, 0) if form.is_nullable else index  # a NaN is masked, or a fault
    index = index[..., 0] // form.node.shape[-1] if form.family.event_rank else index
    others = tuple(None if i == position else p for i, p in enumerate(parameters))
    return Child(rule, form, jnp.broadcast_to(index, site.batch_shape), k, others)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Child:
    rule: Rule = dataclasses.field(metadata={"static": True})
    form: Form = dataclasses.field(metadata={"static": True})
    index: Array  # the variable of each outcome
    k: Array | None
    parameters: tuple[Any, ...]  # with None in the form's place

    def log_density(self, hyper: Hyper, value: Array, seen: Array | None) -> Array:
        if self.index.size == 1:
            return masked(self.marginal_log_densities(hyper, value), seen).sum()
        # By Bayes' rule: likelihood times prior over posterior, read at the posterior's mean.
        later = self.updated(hyper, value, seen)
        likelihood = masked(self._likelihood(value, self._own(later)), seen).sum()
        if self.index.size >= len(hyper[0]):
            return likelihood + self._log_ratio(hyper, later).sum()
        ratios = self._log_ratio(self._own(hyper), self._own(later))
        return likelihood + (ratios / uses(self.index, len(hyper[0]))).sum()

    def marginal_log_densities(self, hyper: Hyper, value: Array) -> Array:
        own = self._own(hyper)
        if self.rule.linear:
            return self._likelihood(value, own)
        later = tuple(map(jnp.add, own, self._increments(hyper, value, None)))
        return self._likelihood(value, later) + self._log_ratio(own, later)

    def updated(self, hyper: Hyper, value: Array, seen: Array | None) -> Hyper:
        pairs = zip(hyper, self._increments(hyper, value, seen), strict=True)
        return tuple(add_at(each, self.index, more) for each, more in pairs)

    def plausible(self, counter: Counter, hyper: Hyper) -> tuple[Array, ...]:
        if self.index.size > 1:
            return self._given(pick(draw(self.form, counter, hyper), self.index))
        own = self._own(hyper)
        return self._given(
            typical(self.form, own) if self.rule.linear else draw(self.form, counter, own)
        )

    def _likelihood(self, value: Array, own: Hyper) -> Array:
        return self.rule.child.log_density(value, *self._given(typical(self.form, own)))

    def _log_ratio(self, before: Hyper, after: Hyper) -> Array:
        at, density = typical(self.form, after), self.form.family.log_density
        return density(at, *before) - density(at, *after)

    def _own(self, hyper: Hyper) -> Hyper:
        return tuple(pick(each, self.index) for each in hyper)

    def _given(self, picked: Array) -> tuple[Array, ...]:
        return self._with(_transformed(self.form, self.k, picked))

    def _with(self, parameter: Array) -> tuple[Array, ...]:
        return tuple(parameter if each is None else each for each in self.parameters)

    def _increments(self, hyper: Hyper, value: Array, seen: Array | None) -> Hyper:
        event = hyper[0].shape[1:]
        added = self.rule.increments(
            as_real(value), *self._with(jnp.ones(event) if self.k is None else self.k)
        )
        seen = None if seen is None else seen[(..., *[None] * len(event))]
        # An impossible value has weight zero, and must not leave NaN behind it.
        finite = [jnp.where((x >= 0) & (x < jnp.inf), x, 0.0) for x in map(as_real, added)]
        return tuple(
            jnp.broadcast_to(masked(x, seen), self.index.shape + event)
            for x in (finite[::-1] if self.form.flipped else finite)
        )


@dataclasses.dataclass(frozen=True)
class Precision:
    """A gamma as the precision of Gaussian blocks. `index` is each block's element of it."""

    node: Site
    index: np.ndarray

    def absorb(self, hyper: Hyper, innovations: Array, seen: Array) -> tuple[Array, Hyper]:
        form = dataclasses.replace(Form.of(self.node), power=NORMAL_PRECISION.power)
        index = jnp.broadcast_to(self.index, innovations.shape)
        normal = Child(NORMAL_PRECISION, form, index, jnp.ones(()), (jnp.zeros(()), None))
        return normal.log_density(hyper, innovations, seen), normal.updated(
            hyper, innovations, seen
        )

    def scaled(self, variables: Array, standard: Array) -> Array:
        return standard * lax.rsqrt(pick(variables, self.index))

    def variances(self, hyper: Hyper) -> Array:
        return pick(hyper[1] / jnp.maximum(hyper[0] - 1, 0.0), self.index)


def _gather_elements(formed: Formed, variables: Array) -> Array:
    indices = formed.scaled.which
    elements = pick(variables.ravel(), indices)
    return jnp.where(indices < 0, jnp.nan, elements) if formed.form.is_nullable else elements


def _transformed(form: Form, k: Array | None, picked: Array) -> Array:
    raised = _POWERS[form.power](picked) if form.power in _POWERS else picked**form.power
    raised = 1 - raised if form.flipped else raised
    return raised if k is None else k * raised
