"""Whole generations of particles, kept in a ring, and the fixed-lag estimates made from them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.backward import Backward
from smcgpu.compiler.beliefs.knowledge import Carry, Summary
from smcgpu.compiler.particle import Row
from smcgpu.compiler.program import Program
from smcgpu.compiler.tape import Record
from smcgpu.compiler.vectorised import batches_of, inherited
from smcgpu.inference.population import Population, Step
from smcgpu.kernels import genealogy
from smcgpu.kernels.random import Counter
from smcgpu.kernels.scans import take


class Generation(NamedTuple):
    particles: Carry
    record: Record
    ancestors: Array | None  # None if the particles are all alike
    verdicts: Array | None

    @staticmethod
    def of(population: Population, record: Record, ancestors: Array, weighed: bool) -> "Generation":
        particles, verdicts = population.particles, population.weights.log if weighed else None
        differ = batches_of((particles, record))
        return Generation(particles, record, ancestors if differ else None, verdicts)

    def chosen(self, places: Array) -> tuple[Carry, Record]:
        return inherited((self.particles, self.record), places)

    def parents_of(self, places: Array) -> Array:
        return places if self.ancestors is None else take(self.ancestors, places)


class Generations(NamedTuple):
    """Those after the latest rows. The start's is that after row -1."""

    ring: Generation

    @staticmethod
    def begin(program: Program, first: Population, count: int, weighed: bool) -> "Generations":
        own = lax.iota(np.int32, program.size)
        founders = Generation.of(first, program.blank_record(), own, weighed)
        return Generations(genealogy.written(genealogy.blank(founders, count), own[0], founders))

    def extended(self, step: Step, number: Array) -> "Generations":
        weighed = self.ring.verdicts is not None
        latest = Generation.of(step.population, step.record, step.ancestors, weighed)
        return Generations(genealogy.written(self.ring, self._place(number), latest))

    def after(self, number: Array) -> Generation:
        return genealogy.at(self.ring, self._place(number))

    def _place(self, number: Array) -> Array:
        return (number + 1) % len((jax.tree.leaves(self.ring) or [[0]])[0])


def lagged(
    program: Program, kept: Generations, rows: Row, last: Array, lag: int, counter: Counter
) -> list[Summary]:
    """What each particle of row `last` says of the carried arrays `lag` rows before.

    `counter` is the run's own. Before that row exists, the answer means nothing.
    """
    places, numbers = lax.iota(np.int32, program.size), last - np.arange(lag + 1, dtype=np.int32)
    if (
        all(held is None for held in program.model.plan.layout)
        and not program.model.plan.table.sizes
    ):
        places = lax.scan(lambda p, n: (kept.after(n).parents_of(p), None), places, numbers[:-1])[0]
        return [Summary(x) for x in kept.after(numbers[-1]).chosen(places)[0].arrays]

    backward, fresh = Backward(program, frozenset()), counter.fold(last).fork("lagged")

    def back(now: tuple[Array, Any, Any], number: Array) -> tuple[Any, None]:
        places, later, _ = now
        parents = kept.after(number).parents_of(places)
        after, record = kept.after(number).chosen(places)
        before = kept.after(number - 1).chosen(parents)[0]
        counters = counter.fold(number).fork("step"), fresh.fold(number)
        earlier, found = backward.step(
            later, before, after, record, rows.numbered(number), counters
        )
        return (parents, earlier, found.carried), None

    later = backward.begin(kept.after(last).particles, fresh)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(back, (places, later, None), last)[0][2])
    return lax.scan(back, (places, later, blank), numbers)[0][2]
