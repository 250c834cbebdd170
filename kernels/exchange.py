"""Resampling's scans and gathers for arrays that are cut into one block for each device.

A child's parent is nearly always in its own block or at the edge of the next, so devices swap only
those edges. When that is not enough, the blocks go round a ring. No device holds more than a few.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from . import scans
from .scans import PARALLEL, Position, Scans

AXIS = "devices"
CUT, WHOLE = PartitionSpec(AXIS), PartitionSpec()

_EDGE = 16  # a block is this many times as long as each of its edges

# (what is found so far, some consecutive elements, the first one's index) -> what is found then
_Visit = Callable[[Any, Any, Array], Any]


def on_blocks(mesh: Mesh, function: Callable[..., Any], outputs: Any = CUT) -> Callable[..., Any]:
    """`function` gets each device's block of its arguments. What it closes over is not cut."""
    return jax.shard_map(function, mesh=mesh, in_specs=CUT, out_specs=outputs, check_vma=False)


def scans_over(mesh: Mesh) -> Scans:
    running_sum, count_below = on_blocks(mesh, _running_sum), on_blocks(mesh, _count_below)

    def parents(ends: Array) -> Array:
        # Rounding can leave the count a child short, which then goes to the last parent.
        ends = jnp.where(ends < jnp.minimum(ends.max(), ends.size), ends, ends.size)
        return on_blocks(mesh, _parents)(ends.astype(np.int32))

    def locate_units(start: Array, lengths: Array, longest: Array) -> Array:
        return parents(running_sum(Position.of(lengths)).plus(Position(jnp.uint32(0), start)).whole)

    return Scans(parents, running_sum, locate_units, count_below)


def gather(arrays: Any, ancestors: Array) -> Any:
    """On each device, its block of `array[ancestors]` for each array of a pytree."""

    def visit(found: Any, block: Any, first: Array) -> Any:
        def taken(old: Array, array: Array) -> Array:
            place = ancestors - first
            here = jnp.expand_dims((place >= 0) & (place < len(array)), range(1, array.ndim))
            return jnp.where(here, scans.take(array, jnp.clip(place, 0, len(array) - 1)), old)

        return jax.tree.map(taken, found, block)

    near, first, length = _with_edges(arrays, len(ancestors))
    enough = (ancestors.min() >= first) & (ancestors.max() < first + length)
    return lax.cond(
        _everywhere(enough),
        lambda: jax.tree.map(lambda array: scans.take(array, ancestors - first), near),
        lambda: _round_the_ring(visit, arrays, arrays, len(ancestors)),
    )


def _running_sum(steps: Position) -> Position:
    own = scans.running_sum(steps)
    totals = lax.all_gather(own.take(jnp.int32(own.whole.size - 1)), AXIS)
    before = scans.running_sum(jax.tree.map(lambda x: jnp.pad(x, (1, 0)), totals))
    return own.plus(before.take(lax.axis_index(AXIS)))


def _parents(ends: Array) -> Array:
    size = ends.size
    low = lax.axis_index(AXIS) * size
    begins = jnp.concatenate([jnp.where(low > 0, _passed_on(ends[-1:], 1), 0), ends[:-1]])

    def spans(block: tuple[Array, Array]) -> list[Array]:
        return [jnp.clip(x - low, 0, size) for x in block]

    def visit(marks: Array, block: tuple[Array, Array], first: Array) -> Array:
        begin, end = spans(block)
        own = first + lax.iota(np.int32, begin.size)
        return marks.at[jnp.where(end > begin, begin, size)].max(own, mode="drop")

    near, first, length = _with_edges((begins, ends), size)
    (begin, end), own = spans(near), first + lax.iota(np.int32, length)
    wrapped = (own < 0) | (own >= size * lax.axis_size(AXIS))
    enough = jnp.where(wrapped, 0, end - begin).sum() == size
    blank = jnp.zeros(size, np.int32)
    near = jax.tree.map(lambda x: jnp.where(wrapped, 0, x), near)
    marks = lax.cond(
        _everywhere(enough),
        lambda: visit(blank, near, first),
        lambda: _round_the_ring(visit, blank, (begins, ends), size),
    )
    return scans.fill(marks)


def _count_below(points: Position, bounds: Position) -> Array:
    def visit(counts: Array, block: Position, first: Array) -> Array:
        return counts + PARALLEL.count_below(block, bounds)

    return _round_the_ring(visit, jnp.zeros_like(bounds.whole), points, points.whole.size)


def _with_edges(block: Any, size: int) -> tuple[Any, Array, int]:
    """Between its neighbours' edges; and the index of the first of all those, and their number."""
    edge = -(-size // _EDGE)
    near = jax.tree.map(
        lambda x: jnp.concatenate([_passed_on(x[-edge:], 1), x, _passed_on(x[:edge], -1)]), block
    )
    return near, lax.axis_index(AXIS) * size - edge, size + 2 * edge


def _round_the_ring(visit: _Visit, found: Any, block: Any, size: int) -> Any:
    count = lax.axis_size(AXIS)

    def hop(now: tuple[Any, Any], hops: Array) -> tuple[Any, None]:
        owner = (lax.axis_index(AXIS) - hops) % count
        passed = jax.tree.map(functools.partial(_passed_on, places=1), now[1])
        return (visit(*now, owner * size), passed), None

    return lax.scan(hop, (found, block), jnp.arange(count, dtype=np.int32))[0][0]


def _passed_on(array: Array, places: int) -> Array:
    count = lax.axis_size(AXIS)
    return lax.ppermute(array, AXIS, [(i, (i + places) % count) for i in range(count)])


def _everywhere(flag: Array) -> Array:
    return lax.pmin(flag.astype(np.int32), AXIS) > 0
