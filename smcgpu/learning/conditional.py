"""The conditional filter, which draws a new path given an old one, and a path's own density."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.backward import Backward, seems_to_forget
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry, Summary
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.program import Blueprint, Program, Propagated, propagated
from smcgpu.compiler.tape import Record, Redraw, Script
from smcgpu.compiler.vectorised import COUNTER, Vectorised, inherited, numbered, stacked
from smcgpu.inference.population import Failure, draw_ancestors
from smcgpu.inference.trails import is_same
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.scans import take
from smcgpu.kernels.weights import CompensatedSum, Weights


class Path(NamedTuple):
    """The draws of one particle and its ancestors, as batches of one."""

    origin: Record
    records: Record  # rows first


class Paths:
    """`fixed` gives the draws that are off the tape, and must be the same at every iteration."""

    def __init__(self, code: Blueprint, given: Given, rows: Row, fixed: Counter) -> None:
        self.code, self.given, self.rows, self.fixed = code, given, rows, fixed
        self.one = Program(code, 1, given)

    def blank(self) -> Path:
        origin = jax.eval_shape(self.one.start, self.fixed).record
        records = jax.tree.map(
            lambda x: jnp.zeros((len(self.rows.number), *x.shape), x.dtype), self.one.blank_record()
        )
        return Path(jax.tree.map(jnp.zeros_like, origin), records)

    def replay(self, path: Path) -> tuple[Array, Carry, Carry]:
        """The joint density with the data, and the carry before each row and after the last."""

        def advance(now: tuple[Carry, CompensatedSum], each: tuple[Record, Row]) -> Any:
            after, density = self.one.replay(self._counter(each[1]), each[0], now[0], each[1])
            return (after, now[1].plus(density[0])), now[0]

        first, density = self.one.replay(self.fixed.fork("start"), path.origin)
        begun = (first, CompensatedSum.of(density[0]))
        (last, total), before = lax.scan(advance, begun, (path.records, self.rows))
        return jnp.where(jnp.isnan(total.rounded), -jnp.inf, total.rounded), before, last

    def filled(self, path: Path, names: frozenset[str], counter: Counter) -> tuple[Any, Any]:
        """Its states and the named sites, rows first, with whatever is marginalised drawn."""
        (_, before, last), backward = self.replay(path), Backward(self.one, names)

        def back(now: Any, each: tuple[Carry, Record, Row]) -> Any:
            (later, after), (before, record, row) = now, each
            counters = self._counter(row), counter.fold(row.number)
            earlier, found = backward.step(later, before, after, record, row, counters)
            wanted = self.code.model.plan.stages.state_of(found.carried), found.sites
            draws = jax.tree.map(lambda x: x.draw, wanted, is_leaf=lambda x: isinstance(x, Summary))
            return (earlier, before), jax.tree.map(lambda x: x[0], stacked(draws, 1))

        begun = backward.begin(last, counter), last
        return lax.scan(back, begun, (before, path.records, self.rows), reverse=True)[1]

    def redrawn(
        self, path: Path, known: Array, size: int, counter: Counter
    ) -> tuple[Path, Failure]:
        """A new path. The first particle follows `path` if that is `known`."""
        program, code = Program(self.code, size, self.given), self.code
        follows = known & (lax.iota(np.int32, size) == 0)
        rejoins = code.forgets() or seems_to_forget(code.model.plan, code.varies)

        def propagate(
            stage: int, fixed: Counter, old: Record, own: Counter, *later: Any
        ) -> Propagated:
            seeds = own.fork("seed").at(lax.iota(np.uint32, size)).words()[0]
            seeds = seeds if old.seed is None else jnp.where(follows, old.seed.stacked(), seeds)
            chance: Any = Batch.of(jnp.where(follows, -1.0, 1.0))
            script = Script(
                jax.tree.map(lambda x: x[0], stacked(old.values, 1)),
                Redraw(numbered(own, size), chance, chance),
            )
            varies = Propagated(code.varies, True, None, True)  # type: ignore[arg-type]
            seeded = fixed._replace(particle=Batch.of(seeds))  # type: ignore[arg-type]
            new = _mixing(code)[stage](
                self.given, seeded, script, *later, width=code.width, varies=varies
            )
            record = new.record._replace(seed=old.seed and seeded.particle)
            return new._replace(verdicts=new.verdicts.stacked(), record=record)

        def advance(now: tuple[Carry, Weights, Failure], each: tuple[Record, Row, Counter]) -> Any:
            (particles, weights, failure), (old, row, own) = now, each
            parent = jnp.int32(0)
            if rejoins:
                parent = self._parent(program, particles, weights, old, row, own.fork("parent"))
            ancestors = jnp.where(
                follows, parent, draw_ancestors(weights, own.fork("resample"), size)
            )
            new = propagate(1, self._counter(row), old, own, inherited(particles, ancestors), row)
            weights = Weights.from_log(new.verdicts)
            return (new.particles, weights, failure.or_else(row.number, weights.peak)), (
                new.record,
                ancestors,
            )

        def back(place: Array, each: tuple[Record, Array]) -> tuple[Array, Record]:
            return take(each[1], place), inherited(each[0], place)

        first = propagate(0, self.fixed.fork("start"), path.origin, counter.fork("start"))
        weights = Weights.from_log(first.verdicts)
        counters = jax.vmap(counter.fold)(self.rows.number)
        begun = first.particles, weights, Failure(jnp.int32(-1), weights.peak)
        (_, weights, failure), history = lax.scan(
            advance, begun, (path.records, self.rows, counters)
        )
        chosen = draw_ancestors(weights, counter.fork("chosen"), 1)
        founder, records = lax.scan(back, chosen, history, reverse=True)
        return Path(inherited(first.record, founder), records), failure

    def _parent(
        self,
        program: Program,
        particles: Carry,
        weights: Weights,
        old: Record,
        row: Row,
        counter: Counter,
    ) -> Array:
        """Ancestor sampling (Lindsten et al. 2014), among parents that lead to one state."""
        first = jnp.zeros(program.size, np.int32)
        after, density = program.replay(self._counter(row), inherited(old, first), particles, row)
        if not self.code.forgets():
            density = jnp.where(
                is_same(after, inherited(after, first), particles), density, -jnp.inf
            )
        odds = Weights.from_log(jnp.maximum(weights.centred() + density, verdict.DEAD))
        # Only the first is used, but a scalar search inside a vector loop stalls LLVM.
        return draw_ancestors(odds, counter, program.size)

    def _counter(self, row: Row) -> Counter:
        return self.fixed.fold(row.number).fork("step")


@cache_per_program
def _mixing(code: Blueprint) -> tuple[Vectorised, Vectorised]:
    """The start and the step, for particles that may each follow a script or draw afresh."""
    model, (given, row) = code.model, code.examples
    chance: Any = jax.ShapeDtypeStruct((), real_type())
    first, later = (
        Script(f.output.record.values, Redraw(COUNTER, chance, chance))
        for f in (code.start, code.step)
    )

    def step(given: Given, counter: Counter, script: Script, carry: Carry, row: Row) -> Propagated:
        return propagated(model.step(given, carry, jnp.zeros(()), counter, row, script))

    start = Vectorised(
        lambda *arguments: propagated(model.start(*arguments)), given, COUNTER, first
    )
    return start, Vectorised(step, given, COUNTER, later, code.shapes, row)
