"""Resampling: from weights to the index of each new particle's ancestor.

Lay the particles end to end, each as long as its expected number of children. A scheme scatters
points along that line, and each point is a child of the particle under it. The line is measured in
fixed point, since a float32 running sum cannot tell neighbours apart among 2**24 particles.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .numerics import as_real
from .random import Counter, exponential, index_below, unit_interval
from .scans import PARALLEL, SERIAL, Position, Scans, running_sum, take
from .staging import stage

# (scans, counter, each particle's expected number of children, the largest of those) -> ancestors
Resampler = Callable[[Scans, Counter, Array, Array], Array]

_METROPOLIS_BIAS = 1e-4
_METROPOLIS_STEPS = 256
_CHEAPER_THAN_A_WAIT = 2**16  # particles that a GPU resamples sooner than it can ask the host


def systematic(scans: Scans, counter: Counter, expected: Array, most: Array) -> Array:
    """Evenly spaced points, with one random offset."""
    return systematic_at(scans, counter.words()[0], expected, most)


def systematic_at(scans: Scans, offset: Array, expected: Array, most: Array) -> Array:
    """Systematic resampling with the points at `offset / 2**32` past each whole number."""
    return scans.locate_units(~offset, expected, most)


def stratified(scans: Scans, counter: Counter, expected: Array, most: Array) -> Array:
    """One uniform point in each unit of the line."""
    ends = scans.running_sum(Position.of(expected))
    offsets = counter.at(ends.whole).words()[0]
    return scans.parents(ends.whole + (offsets < ends.fraction))


def multinomial(scans: Scans, counter: Counter, expected: Array, most: Array) -> Array:
    """Independent uniform points."""
    return scans.parents(_points_up_to(scans, counter, expected, jnp.uint32(expected.size)))


def residual(scans: Scans, counter: Counter, expected: Array, most: Array) -> Array:
    """The whole part of each expectation for certain, and independent points for the rest."""
    whole = jnp.floor(expected)
    certain = scans.running_sum(Position.of(whole)).whole
    left = expected.size - jnp.minimum(certain[-1], expected.size)
    return scans.parents(certain + _points_up_to(scans, counter, expected - whole, left))


def metropolis(scans: Scans, counter: Counter, expected: Array, most: Array) -> Array:
    """A short Metropolis chain over ancestors for each particle. It is approximate.

    It needs no prefix sum (Murray, Lee and Jacob 2016, "Parallel resampling in the particle
    filter"). The chains run until each is within 1e-4 of the weights in total variation. Weights
    so uneven that this would take over 256 steps are resampled systematically instead.
    """
    size = expected.size
    own = lax.iota(np.int32, size)
    forgetting = jnp.minimum(1 / most, 1.0)
    steps = jnp.ceil(np.log(_METROPOLIS_BIAS).item() / jnp.log1p(-forgetting))

    def hop(step: Array, current: Array) -> Array:
        choice, level = counter.fold(step).at(own).words()
        proposed = index_below(choice, size).astype(np.int32)
        accepted = unit_interval(level) * take(expected, current) < take(expected, proposed)
        return jnp.where(accepted, proposed, current)

    def walk() -> Array:
        start = jnp.where(expected > 0, own, expected.argmax().astype(np.int32))
        return lax.fori_loop(0, jnp.minimum(steps, _METROPOLIS_STEPS).astype(np.int32), hop, start)

    return lax.cond(
        steps <= _METROPOLIS_STEPS, walk, lambda: systematic(scans, counter, expected, most)
    )


RESAMPLERS: dict[str, Resampler] = {
    scheme.__name__: scheme
    for scheme in (systematic, stratified, multinomial, residual, metropolis)
}


def resample(
    resampler: Resampler, counter: Counter, weights: Array, total: Array, due: Array | None = None
) -> Array:
    """Ancestors for `weights`, whose largest is 1 and whose sum is `total`; itself unless `due`."""
    serial = functools.partial(resample_by, SERIAL, True, resampler)
    parallel = functools.partial(
        resample_by, PARALLEL, weights.size > _CHEAPER_THAN_A_WAIT, resampler
    )
    # A CPU takes a batch of filters in turn, which keeps its loops scalar and its branch real.
    return lax.platform_dependent(
        counter,
        *lax.stop_gradient((weights, total)),
        due,
        cpu=jax.custom_batching.sequential_vmap(serial),
        default=parallel,
    )


def resample_by(
    scans: Scans,
    branches: bool,
    resampler: Resampler,
    counter: Counter,
    weights: Array,
    total: Array,
    due: Array | None,
) -> Array:
    """Unless it `branches` on `due`, it does the work in any case."""
    size, (weights, total) = weights.size, lax.stop_gradient((weights, total))

    def drawn() -> Array:
        return resampler(scans, counter, weights * (size / total), size / total)

    def kept() -> Array:
        return lax.iota(np.int32, size)

    if due is None:
        return drawn()
    return lax.cond(due, drawn, kept) if branches else jnp.where(due, drawn(), kept())


def independent_ancestors(weights: Array, total: Array) -> Callable[[Counter], Array]:
    """A function that draws an ancestor for each particle of a counter, in no order."""
    size, (weights, total) = weights.size, lax.stop_gradient((weights, total))
    ends = running_sum(Position.of(weights * (size / total)))
    heaviest = weights.argmax().astype(np.uint32)

    def draw(counter: Counter) -> Array:
        whole, fraction = counter.words()
        point = Position(stage(index_below(whole, size)), stage(fraction | 1))
        found = PARALLEL.count_below(ends, point)
        return jnp.where(found < size, found, heaviest)  # rounding can leave the line short

    return draw


def inherit(arrays: Any, ancestors: Array, due: Array | None = None) -> Any:
    """Each particle's copy of its ancestor's part of a pytree of arrays."""

    def gathered(arrays: Any) -> Any:
        return jax.tree.map(lambda array: take(array, ancestors), arrays)

    def if_due(arrays: Any) -> Any:  # on a CPU, a gather that moves nothing costs as much as any
        return lax.cond(due, gathered, lambda arrays: arrays, arrays)

    return (
        gathered(arrays)
        if due is None
        else lax.platform_dependent(arrays, cpu=if_due, default=gathered)
    )


def _points_up_to(scans: Scans, counter: Counter, lengths: Array, count: Array) -> Array:
    """How many of `count` uniform points lie before each particle's end; `lengths` sum to `count`.

    Normalised sums of exponentials give the points already sorted.
    """
    index = lax.iota(np.uint32, lengths.size)
    gaps = jnp.where(index < count, exponential(counter.at(index)), 0.0)
    gaps = gaps * (as_real(count) / (gaps.sum() + exponential(counter.fork("last gap"))))
    points = scans.running_sum(Position.of(gaps))
    ends = scans.running_sum(Position.of(lengths))
    return jnp.minimum(scans.count_below(points, ends), count)
