"""The one loop: resample, propagate, weigh and move a population, row after row."""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry, Summary
from smcgpu.compiler.particle import Row
from smcgpu.compiler.program import Program, Propagated
from smcgpu.compiler.tape import Record
from smcgpu.compiler.vectorised import inherited
from smcgpu.inference.alive import until_alive
from smcgpu.inference.moving import Mover, Past
from smcgpu.kernels.gradients import score_term
from smcgpu.kernels.moves import Move
from smcgpu.kernels.random import Counter
from smcgpu.kernels.resampling import RESAMPLERS, independent_ancestors
from smcgpu.kernels.spreading import Spread
from smcgpu.kernels.staging import settle
from smcgpu.kernels.weights import CompensatedSum, Weights

_UNGUIDED = 0.05  # the share of ancestors chosen without the lookahead, which bounds its harm

# New particles, their ancestors, and whether those were resampled, where None is always.
_Descent = tuple[Propagated, Array, Array | None]


class Failure(NamedTuple):
    """The first row to fail and its largest verdict. With no failure, the latest row's."""

    row: Array
    verdict: Array

    def or_else(self, row: Array, largest: Array) -> "Failure":
        earlier = verdict.failed(self.verdict)
        row = jnp.where(earlier, self.row, row.astype(np.int32))
        return Failure(row, jnp.where(earlier, self.verdict, largest))


class Population(NamedTuple):
    particles: Carry
    weights: Weights  # of verdicts, so that a fault shows in their peak
    log_evidence: CompensatedSum
    failure: Failure
    past: Past | None


class _Odds(NamedTuple):
    """How likely each particle is to be an ancestor, and the log of the factor that favours it."""

    weights: Weights
    favour: Array | None
    spread: Spread

    def of_children(self, ancestors: Array) -> Array:
        """Their log weights."""
        take = self.spread.inherit
        equal = score_term(take, ancestors.shape, self.weights.centred(), ancestors)
        return equal if self.favour is None else equal - take(self.favour, ancestors)


class Scheme(NamedTuple):
    """How a population is renewed. `rounds` above zero make it an alive filter."""

    resampler: str = "systematic"
    ess_threshold: float = 0.0
    rounds: int = 0
    move: Move | None = None


class Step(NamedTuple):
    """A population after a row, and how it came about."""

    population: Population
    sites: dict[str, Summary]
    record: Record
    ancestors: Array


class Loop:
    """The steps of a run. Moves replay earlier `rows`; the last is final unless it is `endless`."""

    def __init__(
        self, program: Program, counter: Counter, rows: Row, scheme: Scheme, endless: bool = False
    ) -> None:
        self.program, self.counter = program, counter
        self.resampler, self.ess_threshold, self.rounds, move = scheme
        self.mover = Mover.create(move, program, counter, rows, endless) if move else None

    @property
    def is_light(self) -> bool:
        simple = self.program.weights_vary and not (
            self.mover or self.rounds or self.program.spread.mesh or self.program.spread.chunk
        )
        return simple and self.program.code.is_light

    def start(self) -> Population:
        first = self.program.start(self.counter.fork("start"))
        weights = Weights.from_log(first.verdicts)
        past = self.mover.begin(first) if self.mover else None
        failure = Failure(jnp.int32(-1), weights.peak)
        evidence = CompensatedSum.of(weights.log_mean())
        return Population(first.particles, weights, evidence, failure, past)

    def advance(self, population: Population, counter: Counter, row: Row) -> Step:
        retrying = self.rounds and self.program.weights_vary
        propagate = self._retried if retrying else self._propagated
        new, ancestors, due = propagate(population, counter, row)
        new = new._replace(
            particles=jax.tree.map(settle, new.particles), verdicts=settle(new.verdicts)
        )
        weights, past = Weights.from_log(new.verdicts), population.past
        failure = population.failure.or_else(row.number, weights.peak)
        if self.mover and past:
            lineage = self.inherited(past.lineage, ancestors, due)
            past = self.mover.extended(past, lineage, new.record, row.number)
        log_evidence = population.log_evidence.plus(weights.log_mean())
        population = Population(new.particles, weights, log_evidence, failure, past)
        return Step(population, new.sites, new.record, ancestors)

    def refresh(
        self, population: Population, counter: Counter, row: Row
    ) -> tuple[Population, Array]:
        particles, weights, *_, past = population
        if not (self.mover and past):
            return population, jnp.full((), jnp.nan)
        due = self._due(weights)
        particles, past, weights, acceptance = self.mover.refresh(
            particles,
            past,
            weights,
            counter,
            row.number,
            jnp.array(True) if due is None else due,
            self.equalised,
        )
        return population._replace(particles=particles, weights=weights, past=past), acceptance

    def lineages(self, last: Population, rows: Array) -> Array:
        """If the unknowns move given earlier draws, the effective number of ancestors halfway."""
        if not (self.mover and last.past and last.past.archive):
            return jnp.full((), jnp.nan)
        ancestors = self.mover.history.midway_ancestors(last.past.lineage, last.past.archive, rows)
        return lax.stop_gradient(last.weights).ess_of_groups(ancestors)

    def equalised(self, counter: Counter, weights: Weights, tree: Any) -> tuple[Any, Weights]:
        """The batches of `tree` resampled, unless that is never done, and their new weights."""
        if self.ess_threshold == 0:
            return tree, weights
        equal = Weights.from_log(jnp.zeros_like(weights.log))
        return self.inherited(tree, self.ancestors(weights, counter)), equal

    def ancestors(self, weights: Weights, counter: Counter, due: Array | None = None) -> Array:
        resampler = RESAMPLERS[self.resampler]
        return self.program.spread.resample(
            resampler, counter, weights.relative, weights.total, due
        )

    def inherited(self, tree: Any, ancestors: Array, due: Array | None = None) -> Any:
        return inherited(tree, ancestors, due, self.program.spread)

    def _propagated(self, population: Population, counter: Counter, row: Row) -> _Descent:
        """Log weights go into a step with exponentials that average one."""
        parents, log_weights = population.particles, population.weights.centred()
        ancestors, due = lax.iota(np.int32, self.program.size), cast(Any, jnp.array(False))
        if not (self.program.model.weighted and self.program.weights_vary):
            log_weights = jnp.zeros_like(log_weights)
        elif self.ess_threshold > 0:
            odds = self._odds(population, counter, row)
            due = self._due(odds.weights)
            ancestors = self.ancestors(odds.weights, counter.fork("resample"), due)
            parents, fresh = self.inherited(parents, ancestors, due), odds.of_children(ancestors)
            log_weights = fresh if due is None else jnp.where(due, fresh, log_weights)
        return self.program.advance(parents, log_weights, counter.fork("step"), row), ancestors, due

    def _retried(self, population: Population, counter: Counter, row: Row) -> _Descent:
        odds, size = self._odds(population, counter, row), self.program.size
        choose = independent_ancestors(odds.weights.relative, odds.weights.total)

        def attempt(number: Array) -> tuple[Any, Array]:
            own = counter.at(number.astype(np.uint32) * np.uint32(size + 1))
            tries = own.fork("resample").at(own.particle + lax.iota(np.uint32, size + 1))
            ancestors = choose(tries).astype(np.int32)
            parents = inherited(population.particles, ancestors)
            new = self.program.advance(parents, odds.of_children(ancestors), own.fork("step"), row)
            return (new._replace(verdicts=None), Batch.of(ancestors)), new.verdicts  # type: ignore[arg-type]

        most = min(self.rounds, 2**32 // (size + 1))  # each try has a 32-bit number
        rounds = jnp.where(verdict.failed(population.failure.verdict), 1, most)
        (new, ancestors), verdicts = until_alive(attempt, size, rounds)
        return new._replace(verdicts=verdicts), ancestors.stacked(), None

    def _odds(self, population: Population, counter: Counter, row: Row) -> _Odds:
        if "lookahead" not in self.program.model.plan.stages.guides:
            return _Odds(population.weights, None, self.program.spread)
        centred = population.weights.centred()
        scores = self.program.lookahead(population.particles, counter.fork("lookahead"), row)
        scores = jnp.where(verdict.is_dead(centred), 0.0, lax.stop_gradient(scores))
        scores -= Weights.from_log(lax.stop_gradient(centred) + scores).log_mean()
        # Any favour is right, so scores that say nothing, as on a row with gaps, are ignored.
        favour = jnp.logaddexp(math.log1p(-_UNGUIDED) + scores, math.log(_UNGUIDED))
        favour = jnp.where(jnp.isfinite(favour).all(), favour, 0.0)
        return _Odds(Weights.from_log(centred + favour), favour, self.program.spread)

    def _due(self, weights: Weights) -> Array | None:
        """Whether to resample; None for always."""
        if self.ess_threshold == 1:
            return None
        return weights.ess() < self.ess_threshold * self.program.size


def draw_ancestors(weights: Weights, counter: Counter, count: int) -> Array:
    """Independently, so that any of them are as good a sample as any others."""
    choose = independent_ancestors(weights.relative, weights.total)
    return choose(counter.at(lax.iota(np.uint32, count))).astype(np.int32)
