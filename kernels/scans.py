"""The running sums and searches inside resampling, each in a serial and a parallel form.

A CPU is fastest with one scalar loop, which would be ruinous on a GPU. The two forms give the same
results, except that float32 may round a point to the other side of an end in `locate_units`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .numerics import as_real

_GROUP, _WIDEST = 16, 256
_WINDOW = 8
_LEAD = _WINDOW**2 - 1
_UNROLL = 4  # any longer, and XLA stops compiling the loop into one CPU kernel


class Position(NamedTuple):
    """Fixed-point numbers with 32 unsigned bits on each side of the point. Their sums are exact."""

    whole: Array
    fraction: Array

    @staticmethod
    def of(value: Array) -> "Position":
        whole = value.astype(np.int32)
        half_fraction = ((value - as_real(whole)) * 2.0**31).astype(np.int32)
        return Position(whole.astype(np.uint32), half_fraction.astype(np.uint32) << 1)

    def plus(self, other: "Position") -> "Position":
        fraction = self.fraction + other.fraction
        return Position(self.whole + other.whole + (fraction < other.fraction), fraction)

    def take(self, index: Array) -> "Position":
        return Position(take(self.whole, index), take(self.fraction, index))

    def below(self, other: "Position") -> Array:
        tied = self.whole == other.whole
        return jnp.where(tied, self.fraction < other.fraction, self.whole < other.whole)


_Walk = tuple[Array, Position, Array]


class Scans(NamedTuple):
    parents: Callable[[Array], Array]  # of each child, from the running count of children
    running_sum: Callable[[Position], Position]
    # (start, lengths, the longest): which length each whole number above the start falls in
    locate_units: Callable[[Array, Array, Array], Array]
    count_below: Callable[[Position, Position], Array]  # (points, bounds), both sorted


def take(values: Array, index: Array) -> Array:
    """Index the first axis, without the bounds checks that would slow a fused loop."""
    if index.ndim == 0:
        return lax.dynamic_index_in_dim(values, index, 0, False, allow_negative_indices=False)
    return values.at[index.astype(np.uint32)].get(mode="promise_in_bounds")


def _first_children(children_so_far: Array) -> Array:
    """Zeros, with each particle's index written at the place of its first child."""
    size = children_so_far.size
    children_so_far = lax.optimization_barrier(children_so_far)  # or its end is redone per element
    # Rounding can leave the count a child short. With no mark there, it goes to the last parent.
    place = jnp.where(children_so_far < children_so_far[-1], children_so_far, size)
    return _marked(place, lax.iota(np.int32, size) + 1)


def _marked(places: Array, marks: Array, zero: Array | int = 0) -> Array:
    return jnp.full_like(marks, zero).at[places].max(marks, mode="drop")


def places_of(flags: Array, most: int) -> Array:
    """The indices of the first `most` true flags, padded with the number of flags."""
    steps = Position(flags.astype(np.uint32), jnp.zeros(flags.shape, np.uint32))
    ranks = jnp.where(flags, running_sum(steps).whole - 1, most)
    own = lax.iota(np.int32, flags.size)
    return jnp.full(most, flags.size, np.int32).at[ranks].set(own, mode="drop")


def fill(marks: Array) -> Array:
    """Replace each zero among rising marks by the mark before it, as suits the device."""
    return lax.platform_dependent(marks, cpu=_serial_fill, default=_parallel_fill)


def running_sum(steps: Position) -> Position:
    """In the form that suits the device."""
    return lax.platform_dependent(steps, cpu=_serial_sum, default=_parallel_sum)


def put(values: Array, index: Array, value: Array) -> Array:
    # An index past the end is clamped, not dropped.
    return lax.dynamic_update_index_in_dim(values, value, index, 0, allow_negative_indices=False)


def _serial_fill(marks: Array) -> Array:
    def advance(last: Array, mark: Array) -> tuple[Array, Array]:
        last = mark | (last & ((mark - 1) >> 31))  # a maximum compiles to a mispredicted branch
        return last, last

    return lax.scan(advance, jnp.int32(0), marks, unroll=_UNROLL)[1]


def _serial_sum(steps: Position) -> Position:
    def add(total: Position, step: Position) -> tuple[Position, Position]:
        total = total.plus(step)
        return total, total

    return lax.scan(add, Position(jnp.uint32(0), jnp.uint32(0)), steps)[1]


def _serial_units(start: Array, lengths: Array, longest: Array) -> Array:
    def advance(walk: _Walk, step: Position) -> tuple[_Walk, None]:
        index, total, marks = walk  # a childless particle's mark is overwritten by the next
        return (index + 1, total.plus(step), put(marks, total.whole, index)), None

    # Computed flat, the steps vectorise; in the loop's fours they do not.
    steps, size = lax.optimization_barrier(Position.of(lengths)), lengths.size
    begin = (
        jnp.int32(0),
        Position(jnp.uint32(_LEAD), start),
        jnp.zeros(_LEAD + size + 1, np.int32),
    )
    _, total, marks = lax.scan(advance, begin, steps, unroll=_UNROLL)[0]

    def in_turn(marks: Array) -> Array:
        return _serial_fill(put(marks, total.whole, jnp.int32(0))[_LEAD:-1])

    def from_nearby(marks: Array) -> Array:
        marks = marks[:-1]
        for stride in (1, _WINDOW):
            kept = marks.size - stride * (_WINDOW - 1)
            behind = [marks[step * stride :][:kept] for step in range(_WINDOW)]
            marks = lax.optimization_barrier(functools.reduce(jnp.maximum, behind))
        return marks

    # Where no mark is ever far behind, the largest in a window will do, and that vectorises.
    complete = total.whole >= _LEAD + size
    return lax.cond(complete & (longest < _LEAD - 1), from_nearby, in_turn, marks)


def _merge(points: Position, bounds: Position) -> Array:
    size = bounds.whole.size

    def advance(_: Array, walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, bound, counts = walk
        passed = (point < size) & points.take(point).below(bounds.take(bound))
        return point + passed, bound + ~passed, put(counts, bound, point)

    begin = (jnp.uint32(0), jnp.uint32(0), jnp.zeros(size + 1, np.uint32))
    return lax.fori_loop(0, 2 * size, advance, begin)[2][:size]


def _parallel_sum(steps: Position) -> Position:
    fraction = lax.cumsum(steps.fraction)  # it wraps, and each wrap carries one
    return Position(lax.cumsum(steps.whole + (fraction < steps.fraction)), fraction)


def _parallel_units(start: Array, lengths: Array, longest: Array) -> Array:
    """Within a short group a float32 sum is fine enough, which spares two passes in fixed point."""
    size, groups = lengths.size, _grouped(lengths, _GROUP)
    ends = _wide_scan(Position.plus, _totals(Position.plus, Position.of(groups)))
    within = Position.of(lax.cumsum(jnp.pad(groups[:, :-1], ((0, 0), (1, 0))), 1))
    starts = jax.tree.map(lambda x: _shifted(x)[:, None], ends)
    begins = within.plus(Position(jnp.uint32(0), start)).plus(starts)
    # Only parents leave a mark, but any that lives may stand in for the first one.
    is_parent = begins.plus(Position.of(groups)).whole > begins.whole
    place = jnp.where(is_parent | ((begins.whole == 0) & (groups > 0)), begins.whole, size)
    place = place.ravel()[:size]
    zero = jnp.minimum(ends.whole[0].astype(np.int32), 0)  # rows would share a constant, by copies
    return _parallel_fill(_marked(place, lax.iota(np.int32, size), zero))


def _parallel_fill(marks: Array) -> Array:
    groups = _grouped(marks, _GROUP)
    before = _shifted(_wide_scan(lax.max, groups.max(1)))
    return jnp.maximum(lax.cummax(groups, 1), before[:, None]).ravel()[: marks.size]


def _wide_scan(combine: Callable[[Any, Any], Any], values: Any) -> Any:
    """Running totals from zero of a pytree of short vectors, in few launches but with much work."""

    def within(rows: Any) -> Any:
        earlier = np.tri(width, dtype=bool)
        return _totals(combine, jax.tree.map(lambda x: jnp.where(earlier, x[:, None], 0), rows))

    size = jax.tree.leaves(values)[0].size
    width = math.ceil(size ** (1 / max(math.ceil(math.log(size, _WIDEST)), 1)))
    totals = within(jax.tree.map(lambda x: _grouped(x, width), values))
    if width < size:
        ends = _wide_scan(combine, jax.tree.map(lambda x: x[:, -1], totals))
        totals = combine(totals, jax.tree.map(lambda x: _shifted(x)[:, None], ends))
    return jax.tree.map(lambda x: x.ravel()[:size], totals)


def _totals(combine: Callable[[Any, Any], Any], rows: Any) -> Any:
    zeros = jax.tree.map(lambda x: x.dtype.type(0), rows)
    return lax.reduce(rows, zeros, combine, [jax.tree.leaves(rows)[0].ndim - 1])


def _grouped(values: Array, width: int) -> Array:
    return jnp.pad(values, (0, -values.size % width)).reshape(-1, width)


def _shifted(values: Array) -> Array:
    return jnp.pad(values[:-1], (1, 0))


def _bisect(points: Position, bounds: Position) -> Array:
    size = points.whole.size
    counts = jnp.zeros_like(bounds.whole)
    for bit in reversed(range(size.bit_length())):
        trial = counts + np.uint32(1 << bit)
        passed = (trial <= size) & points.take(jnp.minimum(trial, size) - 1).below(bounds)
        counts = jnp.where(passed, trial, counts)
    return counts


SERIAL = Scans(lambda n: _serial_fill(_first_children(n)), _serial_sum, _serial_units, _merge)
PARALLEL = Scans(
    lambda n: _parallel_fill(_first_children(n)), _parallel_sum, _parallel_units, _bisect
)
