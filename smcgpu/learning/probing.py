"""Detect the coordinates that a search left at their starting values, short of a maximum.

A search stalls where the gradient is zero or not finite, or where its steps are far too small for
a parameter's units. The test needs no gradient: it evaluates the likelihood along each coordinate,
at geometrically growing distances, until the likelihood falls.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.caches import cache_per_program
from smcgpu.errors import Status
from smcgpu.inference.compiling import compiled
from smcgpu.inference.population import Population
from smcgpu.kernels.random import Counter
from smcgpu.learning.coordinates import Space
from smcgpu.learning.likelihood import Likelihood, Study, log_likelihood

_MAX_COORDINATES = 16  # that are probed, those of each parameter that moved least first
_STALL_RATIO = 32  # of the distance to a better point to the distance that the search moved
_NEAR_OFFSET = 2.0**-6  # relative to the coordinate's size
_GROWTH, _MAX_ITERATIONS = 4, 24  # so offsets reach 1e11 times the coordinate's size
_MIN_GAIN = 0.02  # in log likelihood, beyond rounding and Monte Carlo error


class Probe(NamedTuple):
    """What was found along each probed coordinate, from the end of a search."""

    coordinate: Array  # an index into the position
    has_moved: Array
    gain: Array  # in log likelihood; 0 if none is significant
    offset: Array  # at which that gain is made
    is_flat: Array  # whether the likelihood is the same wherever it was evaluated
    nearby_failure: Array  # a verdict of PRECISION_LOST beside the end, or 0


class _LineSearch(NamedTuple):
    iteration: Array
    is_active: Array  # for each direction
    base: Array  # the log likelihood at an offset of zero
    probe: Probe


@cache_per_program
def build_probe(likelihood: Likelihood, space: Space) -> Callable[..., Probe]:
    """Return `probe(key, study, start, end, noise_sd)`, for positions in `space`.

    `noise_sd` is the Monte Carlo error of one filter's log likelihood at `end`.
    """

    def probe_coordinates(
        key: Array, study: Study, start: Array, end: Array, noise_sd: Array
    ) -> Probe:
        run_filter = functools.partial(_run_filter, likelihood, space, key, study)
        probe = functools.partial(_probe_coordinate, run_filter, start, end, noise_sd)
        return lax.map(probe, _select_coordinates(space, abs(end - start)))

    return compiled(probe_coordinates)


def compute_gradient(
    likelihood: Likelihood, key: Array, study: Study, space: Space, position: Array
) -> Array:
    def compute_log_likelihood(position: Array) -> Array:
        return log_likelihood(_run_filter(likelihood, space, key, study, position))

    return jax.jit(jax.grad(compute_log_likelihood))(position)


def _run_filter(
    likelihood: Likelihood, space: Space, key: Array, study: Study, position: Array
) -> Population:
    params = likelihood.plan.stages.signature.params.fill(study.given.params)
    counter = Counter.from_key(key).fork("probe")
    return likelihood.filter(study, space.values(params, position), counter).whole()


def _select_coordinates(space: Space, distances: Array) -> Array:
    names = space.list_coordinate_names()
    group_ids = np.unique(names, return_inverse=True)[1]
    order = jnp.lexsort((distances, jnp.asarray(group_ids)))
    sorted_ids = np.sort(group_ids)
    ranks = np.arange(len(names)) - np.searchsorted(sorted_ids, sorted_ids)
    return order[np.argsort(ranks, kind="stable")[:_MAX_COORDINATES]]


def _probe_coordinate(
    run_filter: Callable[[Array], Population],
    start: Array,
    end: Array,
    noise_sd: Array,
    index: Array,
) -> Probe:
    """Iteration 0 evaluates the end and the start, 1 the end's neighbors, and the rest go out."""
    movement, signs = (end - start)[index], jnp.array([1, -1], end.dtype)
    near = _NEAR_OFFSET * jnp.maximum(abs(end[index]), 1.0)
    first_distance = jnp.maximum(_STALL_RATIO * abs(movement), near)

    def evaluate_offset(offset: Array) -> tuple[Array, Array]:
        last = run_filter(end.at[index].add(offset))
        return log_likelihood(last), last.failure.verdict

    def run_iteration(state: _LineSearch) -> _LineSearch:
        iteration, is_active, base, probe = state
        is_far = iteration >= 2
        distance = jnp.where(is_far, first_distance * _GROWTH ** (iteration - 2), near)
        offsets = jnp.where(iteration == 0, jnp.minimum(signs, 0) * movement, signs * distance)
        values, verdicts = lax.map(evaluate_offset, offsets)
        base = jnp.where(iteration == 0, values[0], base)
        tolerance = _MIN_GAIN + 6 * noise_sd + 32 * np.finfo(base.dtype).eps * abs(base)
        gains = jnp.where(is_far & is_active & (values > base + tolerance), values - base, 0.0)
        is_imprecise = (iteration == 1) & (verdict.decode(verdicts)[0] == Status.PRECISION_LOST)
        failures = jnp.where(is_imprecise, verdicts, 0.0)
        probe = probe._replace(
            gain=jnp.maximum(probe.gain, gains.max()),
            offset=jnp.where(gains.max() > probe.gain, offsets[gains.argmax()], probe.offset),
            is_flat=probe.is_flat & ((values == base) | (values == -jnp.inf)).all(),
            nearby_failure=jnp.maximum(probe.nearby_failure, failures.max()),
        )
        is_active &= ~is_far | (values > base - tolerance)
        return _LineSearch(iteration + 1, is_active, base, probe)

    def should_continue(state: _LineSearch) -> Array:
        return state.is_active.any() & (state.iteration < _MAX_ITERATIONS)

    zero = jnp.zeros_like(movement)
    initial_probe = Probe(index, movement != 0, zero, zero, jnp.array(True), zero)
    initial = _LineSearch(zero, jnp.ones(2, bool), zero, initial_probe)
    final = lax.while_loop(should_continue, run_iteration, initial)
    return final.probe._replace(is_flat=final.probe.is_flat & jnp.isfinite(final.base))
