"""What particles remember of their earlier draws, and how those are replayed."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.particle import Row
from smcgpu.compiler.program import Program, Propagated
from smcgpu.compiler.tape import Record, unmade
from smcgpu.kernels import genealogy
from smcgpu.kernels.random import Counter
from smcgpu.kernels.resampling import inherit
from smcgpu.kernels.scans import take
from smcgpu.kernels.weights import CompensatedSum


class Lineage(NamedTuple):
    """Each particle's own memory, which its children inherit."""

    origin: Record | None  # the draws of `prior` and `init`, if the unknowns move
    family: Batch | None  # which particle it descends from, among those after they last moved
    link: Batch | None  # its ancestor's place in the archive's last row
    anchor: Carry | None  # its state before the recent rows
    recent: list[Record]


class Archive(NamedTuple):
    """Every particle of every row before the recent ones, each written once. Rows come first."""

    records: Record
    links: Array  # into the row before


@dataclasses.dataclass(frozen=True)
class History:
    """The memory of a run over `rows`: of the last `window`, and of all if `whole`."""

    program: Program
    counter: Counter
    rows: Row
    window: int
    whole: bool

    def begin(self, start: Propagated) -> tuple[Lineage, Archive | None]:
        blank = jax.tree.map(unmade, self.program.blank_record())
        archived = self.whole and bool(jax.tree.leaves(blank))
        lineage = Lineage(
            start.record if self.whole else None,
            self.own_places() if self.whole else None,
            self.own_places() if archived else None,
            start.particles if self.window else None,
            [blank] * self.window,
        )
        if not archived:
            return lineage, None
        example = Archive(blank, self.own_places().stacked())
        return lineage, genealogy.blank(example, len(self.rows.number))

    def extended(
        self, lineage: Lineage, archive: Archive | None, record: Record, number: Array
    ) -> tuple[Lineage, Archive | None]:
        """With the record of row `number`."""
        leaving, *recent = (*lineage.recent, record)
        if lineage.anchor is not None:
            anchor = self.replay_recent(lineage.anchor, [leaving], number - self.window)[0]
            lineage = lineage._replace(anchor=anchor, recent=recent)
        if archive is None or lineage.link is None:
            return lineage, None
        place = jnp.maximum(number - self.window, 0)
        archive = genealogy.written(archive, place, Archive(leaving, lineage.link.stacked()))
        return lineage._replace(link=self.own_places()), archive

    def traced(self, lineage: Lineage, archive: Archive | None, count: Array) -> Record:
        """The first `count` rows of the archive, with each particle's ancestors in its place."""
        if archive is None or lineage.link is None:
            return Record({}, None)

        def back(done: Array, now: tuple[Array, Record]) -> tuple[Array, Record]:
            (places, paths), number = now, count - 1 - done
            record, links = inherit(genealogy.at(archive, number), places)
            return links, genealogy.written(paths, number, record)

        empty = jax.tree.map(jnp.zeros_like, archive.records)
        return lax.fori_loop(0, count, back, (lineage.link.stacked(), empty))[1]

    def midway_ancestors(self, lineage: Lineage, archive: Archive, rows: Array) -> Array:
        """Each particle's ancestor halfway through the `rows` that have been run."""
        assert lineage.link is not None
        last = rows - self.window - 1

        def back(done: Array, places: Array) -> Array:
            return take(take(archive.links, last - done), places)

        return lax.fori_loop(jnp.zeros_like(last), last - rows // 2, back, lineage.link.stacked())

    def replay_start(self, origin: Record) -> tuple[Carry, Array]:
        return self.program.replay(self.counter.fork("start"), origin)

    def replay_archived(
        self, particles: Carry, paths: Record, count: Array, reversible: bool
    ) -> tuple[Carry, Array]:
        """Replay the first `count` rows. Only a loop of fixed length can be run in reverse."""

        def replay(number: Array, now: _Replayed) -> _Replayed:
            return self._replay_row(now, genealogy.at(paths, number), number)

        def if_reached(now: _Replayed, number: Array) -> tuple[_Replayed, None]:
            return lax.cond(number < count, replay, lambda _, now: now, number, now), None

        first = (particles, CompensatedSum.of(jnp.zeros(self.program.size)))
        if reversible:
            particles, total = lax.scan(jax.checkpoint(if_reached), first, self.rows.number)[0]
        else:
            particles, total = lax.fori_loop(jnp.zeros_like(count), count, replay, first)
        return particles, total.rounded

    def replay_recent(
        self, particles: Carry, records: list[Record], last: Array
    ) -> tuple[Carry, Array]:
        """Replay the rows up to number `last`, leaving out any before the first."""

        def if_real(now: _Replayed, each: tuple[Record, Array]) -> tuple[_Replayed, None]:
            # A branch would make a GPU wait. The first selection keeps NaN out of gradients.
            chosen = functools.partial(jax.tree.map, functools.partial(jnp.where, each[1] >= 0))
            before, record = chosen((now, each[0]), lax.stop_gradient((now, each[0])))
            return chosen(self._replay_row(before, record, jnp.maximum(each[1], 0)), now), None

        numbers = last + np.arange(1 - len(records), 1, dtype=np.int32)
        stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *records)
        first = (particles, CompensatedSum.of(jnp.zeros(self.program.size)))
        particles, total = lax.scan(if_real, first, (stacked, numbers))[0]
        return particles, total.rounded

    def own_places(self) -> Batch:
        return Batch.of(lax.iota(np.int32, self.program.size))

    def _replay_row(self, now: "_Replayed", record: Record, number: Array) -> "_Replayed":
        counter, row = self.counter.fold(number).fork("step"), self.rows.numbered(number)
        particles, log_density = self.program.replay(counter, record, now[0], row)
        return particles, now[1].plus(log_density)


_Replayed = tuple[Carry, CompensatedSum]
