"""Smoothing's passes: filter, follow paths back, remake what was not kept, and fill them in."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.backward import Backward
from smcgpu.compiler.beliefs.knowledge import Carry, Hindsight, Summary
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Blueprint, Program, blueprint
from smcgpu.compiler.vectorised import batches_of, inherited, stacked
from smcgpu.errors import Status
from smcgpu.inference.ending import Ending
from smcgpu.inference.jobs import Run
from smcgpu.inference.population import Loop, Population, Scheme, draw_ancestors
from smcgpu.inference.reporting import log_evidence, outcome_fields
from smcgpu.inference.summaries import summarise
from smcgpu.inference.sweeps import Sweep
from smcgpu.inference.trails import Archived, Branches, Link, Pruned, Trail
from smcgpu.kernels.random import Counter
from smcgpu.kernels.weights import Weights
from smcgpu.results.types import Trajectories

_NEIGHBOURS = 8  # that each path is compared with, to count the distinct ones


class Settings(NamedTuple):
    plan: Plan
    size: int
    scheme: Scheme
    draws: int
    names: frozenset[str]
    method: str
    trail: type[Trail]
    tree: tuple[Any, ...] = ()  # for a pruned trail, its own arguments

    def code(self, given: Given, rows: Row) -> Blueprint:
        return blueprint(ParticleModel(self.plan), given, rows)

    @property
    def skips(self) -> bool:
        return bool(self.tree) and self.tree[1] is not None


def smoothed(run: Run, settings: Settings, *arguments: Any) -> Trajectories:
    """The arguments are the key, what is given, and the rows."""
    filtered = run(_Filtering, settings, *arguments)
    paths = run(_Following, settings, *arguments, filtered)
    filtered = filtered._replace(kept=None, last=filtered.last._replace(past=None))
    if settings.skips or settings.trail is Archived:
        paths, faithful = run(_Remaking, settings, *arguments, paths)
        failed = verdict.failed(filtered.last.failure.verdict)
        if settings.skips and not faithful and not failed:  # it is chaotic: keep every row
            return smoothed(run, settings._replace(tree=(settings.tree[0], None)), *arguments)
    return run(_Filling, settings, *arguments, filtered, paths)


class _Pass(Sweep):
    def __init__(self, settings: Settings, key: Array, given: Given, rows: Row, *earlier: Any):
        self.settings, self.earlier = settings, earlier
        self.counter, self.items, self.numbers = Counter.from_key(key), rows, rows.number
        size = settings.draws if earlier else settings.size
        self.program = Program(settings.code(given, rows), size, given)
        self.trail = settings.trail(self.program, rows, *settings.tree)


class _Filtered(NamedTuple):
    last: Population
    kept: Any
    ess: Any = None


class _Filtering(_Pass):
    label = "filter"

    @property
    def loop(self) -> Loop:
        return Loop(self.program, self.counter, self.items, self.settings.scheme)

    def begin(self) -> _Filtered:
        first = self.loop.start()
        return _Filtered(first, self.trail.begin(first))

    def advance(self, now: _Filtered, row: Row, counter: Counter) -> tuple[_Filtered, Array]:
        step = self.loop.advance(now.last, counter, row)
        kept, weights = self.trail.extended(now.kept, step, row.number), step.population.weights
        population = self.loop.refresh(step.population, counter.fork("move"), row)[0]
        if isinstance(kept, Branches):
            overflow = jnp.where(kept.overflowed, verdict.encode(0, Status.PATHS_OVERFLOW), 0.0)
            population = population._replace(
                failure=population.failure.or_else(row.number, overflow)
            )
        return _Filtered(population, kept), weights.ess() * (self.program.size / weights.log.size)

    def halts(self, now: _Filtered) -> Array:
        failed = verdict.failed(now.last.failure.verdict)
        return failed | now.kept.crowded if self.settings.trail is Pruned else failed

    @staticmethod
    def resumed(now: _Filtered) -> _Filtered | None:
        if verdict.failed(now.last.failure.verdict):
            return None
        tree = now.kept.tree.doubled()
        return now._replace(kept=now.kept._replace(tree=tree, crowded=jnp.array(False)))

    def finish(self, last: _Filtered, outputs: Array) -> _Filtered:
        return last._replace(ess=outputs)


class _Paths(NamedTuple):
    links: Link  # rows first
    last: Carry
    origin: Any  # the draws of `prior` and `init`, if the unknowns have moved
    distinct: Array


class _Following(_Pass):
    label, reverse = "trace back", True

    def begin(self) -> Array:
        last, kept, _ = self.earlier[0]
        return self.trail.ends(kept, last, self._chosen())

    def advance(self, places: Array, row: Row, counter: Counter) -> tuple[Array, Any]:
        last, kept, _ = self.earlier[0]
        parents, link = self.trail.back(kept, last, places, row.number, counter)
        others = range(1, min(_NEIGHBOURS + 1, len(places)))
        shared = sum((places[k:] == places[:-k]).mean() for k in others) / max(len(others), 1)
        return parents, (link, len(places) / (1 + (len(places) - 1) * jnp.asarray(shared, float)))

    def finish(self, last: Array, outputs: tuple[Link, Array]) -> _Paths:
        population = self.earlier[0].last
        ends = (population.particles, population.past and population.past.lineage.origin)
        links, distinct = outputs
        if self.settings.method == "exact":
            distinct = jnp.full_like(distinct, self.settings.draws)
        return _Paths(links, *inherited(ends, self._chosen()), distinct)  # type: ignore[call-arg]

    def _chosen(self) -> Array:
        if self.settings.method == "exact":  # each particle is an independent path
            return jnp.arange(self.settings.draws, dtype=np.int32)
        weights = self.earlier[0].last.weights.spread(self.settings.size)
        return draw_ancestors(weights, self.counter.fork("paths"), self.settings.draws)


class _Remaking(_Pass):
    """It also finds whether the states that it makes lead to those that were stored."""

    label = "replay"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.paths = self.earlier[0]
        self.items = (self.items, self.paths.links)

    def begin(self) -> Carry:
        if self.paths.origin is not None:
            return self.program.replay(self.counter.fork("start"), self.paths.origin)[0]
        return jax.tree.map(lambda rows: rows[0], self.paths.links.before)

    def advance(self, now: Carry, item: tuple[Row, Link], counter: Counter) -> tuple[Carry, Any]:
        (row, link), own = item, counter.fork("step")
        if link.stored is None:
            return self.program.replay(own, link.record, now, row)[0], (
                Link(now, link.record),
                None,
            )
        before = jax.tree.map(functools.partial(jnp.where, link.stored), link.before, now)
        new = self.program.repeat(before, own, link.record.seed, row)
        return new.particles, (Link(before, new.record), _gaps(now, before))

    def finish(self, last: Carry, outputs: tuple[Link, Any]) -> tuple[_Paths, Array]:
        links, gaps = outputs
        if gaps is None:
            return self.paths._replace(links=links, last=last), jnp.array(True)
        faithful = jnp.array(True)
        values = jax.tree.leaves(batches_of(links.before))
        for gap, final, x in zip(gaps, _gaps(last, self.paths.last), values, strict=True):
            real = jnp.issubdtype(x.dtype, jnp.floating)
            slack = 1e-3 * jnp.nan_to_num(jnp.nanstd(x, (0, 1))) if real else 0
            faithful &= (jnp.maximum(gap.max(0), final) <= slack).all()
        return self.paths._replace(links=links), faithful


def _gaps(one: Carry, other: Carry) -> list[Array]:
    """For each array, the largest difference in any path, beyond its rounding."""

    def gap(a: Array, b: Array) -> Array:
        if not jnp.issubdtype(a.dtype, jnp.floating):
            return (a != b).any(0)
        return jnp.nan_to_num(abs(a - b) - 64 * np.finfo(a.dtype).eps * abs(b)).max(0)

    return jax.tree.leaves(jax.tree.map(gap, batches_of(one), batches_of(other)))


class _Filling(_Pass):
    label, reverse = "smooth", True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.filtered, self.paths = self.earlier
        self.items = (self.items, self.paths.links)
        self.backward = Backward(self.program, self.settings.names)

    def begin(self) -> tuple[Hindsight, Carry, Any]:
        later = self.backward.begin(self.paths.last, self.counter.fork("hindsight"))
        stages, draws = self.settings.plan.stages, self.settings.draws
        shapes = stages.unknowns_of(stages.step.outputs)
        unknowns = {name: jnp.zeros((draws, *v.shape), v.dtype) for name, v in shapes.items()}
        return later, self.paths.last, unknowns

    def advance(self, now: Any, item: tuple[Row, Link], counter: Counter) -> tuple[Any, Any]:
        (later, after, _), (row, link), size = now, item, self.settings.draws
        counters = (counter.fork("step"), counter.fork("hindsight"))
        stages = self.settings.plan.stages
        earlier, found = self.backward.step(later, link.before, after, link.record, row, counters)
        wanted = (stages.state_of(found.carried), found.sites)
        equal = Weights.from_log(jnp.zeros(size))
        draws = jax.tree.map(lambda x: x.draw, wanted, is_leaf=lambda x: isinstance(x, Summary))
        unknowns = stacked(stages.unknowns_of([each.draw for each in found.carried]), size)
        return (earlier, link.before, unknowns), (
            stacked(draws, size),
            *summarise(equal, wanted, ())[:2],
        )

    def finish(self, last: Any, outputs: Any) -> Trajectories:
        population, plan = self.filtered.last, self.settings.plan
        outcome = outcome_fields(plan.stages, population.failure)

        def unless_failed(x: Array) -> Array:
            real = jnp.issubdtype(x.dtype, jnp.floating)
            return jnp.where(outcome["status"] == Status.OK, x, jnp.nan) if real else x

        (paths, means, variances), unknowns = jax.tree.map(unless_failed, (outputs, last[2]))
        states, sites = jax.tree.map(lambda x: x.swapaxes(0, 1), paths)
        sound = (outcome["status"] == Status.OK) | (self.numbers < population.failure.row)
        return Trajectories(
            states=states,
            sites=sites,
            draws=unknowns,
            mean=means[0],
            var=variances[0],
            site_mean=means[1],
            site_var=variances[1],
            log_evidence=log_evidence(outcome["status"], population.log_evidence.rounded),
            ess=jnp.where(sound, self.filtered.ess, jnp.nan),
            distinct=unless_failed(self.paths.distinct),
            method=self.settings.method,
            particle_count=self.settings.size,
            draw_count=self.settings.draws,
            ending=Ending.of(plan, population),
            **outcome,
        )
