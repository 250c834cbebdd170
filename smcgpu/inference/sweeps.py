"""A pass over rows, as one compiled loop or a stretch at a time."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcgpu.kernels import genealogy
from smcgpu.kernels.random import Counter

_UNROLLED = 4  # which spares copies of the state and the loop's own launches


class Sweep(abc.ABC):
    """One pass. It is made from hashable settings, and then from pytrees of arrays."""

    label = ""
    unit = "row"
    reverse = False
    open_ended = False  # whether `halts` is how it usually ends
    light = False  # whether a row is so little code that a GPU should take several in each pass

    counter: Counter
    numbers: Array  # of the rows, which have a counter each
    items: Any = None  # a pytree with the rows first

    @abc.abstractmethod
    def begin(self) -> Any:
        """What is carried into the first row."""

    @abc.abstractmethod
    def advance(self, now: Any, item: Any, counter: Counter) -> tuple[Any, Any]:
        """What is carried on, and the row's output."""

    @abc.abstractmethod
    def finish(self, last: Any, outputs: Any) -> Any:
        """The result."""

    def done(self, first: Any) -> Array:
        """How many rows were run before `begin`, if it takes over from another sweep."""
        return jnp.int32(0)

    def halts(self, now: Any) -> Array:
        """Whether the host should be asked how to go on, if there is one."""
        return jnp.array(False)

    @staticmethod
    def resumed(now: Any) -> Any:
        """On the host after a halt: what to go on from, or None to finish."""
        return None

    def whole(self) -> Any:
        if self.open_ended:
            return self.finish(*self.stretch(self.prepared(self.begin()), len(self.numbers))[1:])

        def advance(now: Any, each: Any) -> tuple[Any, Any]:
            return self.advance(now, each[0], self.counter._replace(key0=each[1], key1=each[2]))

        keys = self.counter.fold(self.numbers)[:2]  # all at once: a launch less in each row
        scan = functools.partial(lax.scan, advance, reverse=self.reverse)
        if self.light:
            unrolled = functools.partial(scan, unroll=_UNROLLED)
            scan = functools.partial(lax.platform_dependent, cpu=scan, default=unrolled)
        return self.finish(*scan(self.begin(), (self.items, *keys)))

    def prepared(self, now: Any) -> "Stretch":
        """With room for the outputs."""
        example = jax.eval_shape(self._advance_at, now, jnp.int32(0))[1]
        return Stretch(self.done(now), now, genealogy.blank(example, len(self.numbers)))

    def stretch(self, first: "Stretch", until: Array | int) -> "Stretch":
        """Go on until that many rows are done, or a halt."""

        def advance(each: Stretch) -> Stretch:
            place = len(self.numbers) - 1 - each.done if self.reverse else each.done
            now, output = self._advance_at(each.now, place)
            return Stretch(each.done + 1, now, genealogy.written(each.outputs, place, output))

        return lax.while_loop(lambda s: (s.done < until) & ~self.halts(s.now), advance, first)

    def _advance_at(self, now: Any, place: Array) -> tuple[Any, Any]:
        item, number = genealogy.at((self.items, self.numbers), place)
        return self.advance(now, item, self.counter.fold(number))


class Stretch(NamedTuple):
    done: Array
    now: Any
    outputs: Any
