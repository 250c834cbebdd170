"""SMC² (Chopin, Jacob and Papaspiliopoulos 2013): a filter for each parameter particle.

A row that would deplete the population is brought in by degrees, with moves between them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.particle import Row
from smcgpu.compiler.stages import Stages
from smcgpu.inference import options
from smcgpu.inference.compiling import is_outermost
from smcgpu.inference.devices import Devices, spread_of
from smcgpu.inference.ending import with_params
from smcgpu.inference.jobs import Run, job
from smcgpu.inference.population import Failure, Population
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.inference.problem import Guide
from smcgpu.inference.reporting import log_evidence, outcome_fields
from smcgpu.inference.sweeps import Sweep
from smcgpu.inference.tempering import largest_rise
from smcgpu.kernels import genealogy, moves
from smcgpu.kernels.moves import RandomWalk, Scale
from smcgpu.kernels.random import Counter
from smcgpu.kernels.resampling import resample, systematic
from smcgpu.kernels.spreading import Spread
from smcgpu.kernels.weights import CompensatedSum, Weights
from smcgpu.learning.checks import check_posterior, needs_unknowns
from smcgpu.learning.likelihood import (
    Likelihood,
    Study,
    ending_of,
    is_fault,
    log_likelihood,
    with_unknowns_free,
)
from smcgpu.learning.prior import Prior
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.parameters import SMC2Result

_MOVE = RandomWalk(acceptance=0.2)
_ACCEPTED, _MOST_MOVES = 1.5, 12  # moves are made until each particle has had so many accepted
_STARVED = 0.12  # the acceptance rate below which the filters are doubled
_LEAST_SHARE = 0.4  # of the particles that stay effective; under a half, they are moved
_MOST_DEGREES = 64  # by which one row is brought in
_MOST_PARTICLES = 2**26  # over all filters, past which they do not grow


@options.checked
@select_precision
def smc2(
    key: Array,
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    particles: int = 128,
    param_particles: int = 1000,
    max_particles: int | None = None,
    delay: bool = True,
    resampler: str = "systematic",
    ess_threshold: float = 0.5,
    proposal: Guide | None = None,
    lookahead: Guide | None = None,
    alive: bool | int = False,
    devices: Devices = None,
    chunk: int | None = None,
) -> SMC2Result:
    """The unknown parameters' posterior, and the evidence after every row.

    The other arguments are those of `filter`.

    Args:
        particles: In each filter at first. They are doubled when under 12% of moves are accepted,
            though not under `jit` or `vmap`.
        param_particles: The number of filters, and of draws.
        max_particles: The most that a filter grows to; by default 2**26 over all filters.
        devices: Those that share the filters.
        chunk: The most filters that a device runs at a time, to bound its working memory.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows = {"flow": [1120.0, 1160.0, 963.0, 1210.0]}
        >>> smcgpu.smc2(jax.random.key(0), nile.plain, flows).draws["sd_flow"].shape
        (1000,)
    """
    options.check_key(key)
    most = max_particles or _MOST_PARTICLES // param_particles
    scheme = options.scheme(resampler, ess_threshold, alive)
    stages, plan, study = with_unknowns_free(
        model, data, params, inputs, delay=delay, proposal=proposal, lookahead=lookahead
    )
    needs_unknowns(stages)
    likelihood = Likelihood(plan, particles, scheme)
    if likelihood.is_exact(study):
        likelihood, most = likelihood._replace(size=1), 1
    spread = spread_of(devices, "param_particles", param_particles, chunk)
    settings = _Settings(stages, likelihood, param_particles, most if is_outermost() else 0, spread)
    run = job(_nested, settings, _work, _estimate_step_work)
    result = with_params(run(len(study.rows.number), key, study), study.params)
    return labelled(check_posterior(result, stages, plan, study), data, inputs)


class _Settings(NamedTuple):
    stages: Stages
    likelihood: Likelihood
    filters: int
    most: int
    spread: Spread

    @property
    def can_grow(self) -> bool:
        return 2 * self.likelihood.size <= self.most


def _estimate_step_work(settings: _Settings, key: Array, study: Study) -> float:
    return settings.likelihood.estimate_step_work(study) * settings.filters


def _work(settings: _Settings, key: Array, study: Study) -> float:
    if settings.can_grow:  # the host must be at hand for that
        return np.inf
    return _estimate_step_work(settings, key, study) * 30


def _nested(run: Run, settings: _Settings, key: Array, study: Study) -> SMC2Result:
    result, last = run(_Nested, settings, key, study, None)
    while settings.can_grow and not result.status and last.rows < len(study.rows.number):
        doubled = settings.likelihood._replace(size=2 * settings.likelihood.size)
        settings = settings._replace(likelihood=doubled)
        result, last = run(_Nested, settings, key, study, last)
    return result


class _Filter(NamedTuple):
    """One parameter particle."""

    position: Array
    population: Any
    earlier: Array  # the log density of its position and of the rows before the latest
    latest: Array  # that of the latest row given those


class _Swarm(NamedTuple):
    filters: _Filter
    log_weights: Array
    log_evidence: CompensatedSum
    step: Array
    rows: Array
    failure: Failure
    faults: Array
    starved: Array
    increment: Array  # of the log evidence, since the last row ended
    by_row: Any  # increments, effective sizes and acceptance rates


class _Nested(Sweep):
    """It may take over from the `earlier` swarm of smaller filters."""

    label = "smc2"

    def __init__(self, settings: _Settings, key: Array, study: Study, earlier: _Swarm | None):
        self.settings, self.study, self.earlier = settings, study, earlier
        self.spread = settings.spread
        self.likelihood, self.prior = settings.likelihood, Prior(settings.stages, study.params)
        self.counter = Counter.from_key(key).fork(f"{self.likelihood.size} particles")
        self.items, self.numbers = study.rows, study.rows.number

    def begin(self) -> _Swarm:
        counters, count = self._each(self.counter.fork("start")), self.settings.filters
        if self.earlier is not None:  # exchange each filter for a larger one
            old = self.earlier.filters
            new = self._filtered(old.position, counters, self.earlier.rows)
            change = jnp.nan_to_num(
                new.earlier + new.latest - old.earlier - old.latest, nan=-jnp.inf, neginf=-jnp.inf
            )
            return self._weighed(
                self.earlier._replace(filters=new, starved=jnp.array(False)), change
            )

        def begun(counter: Counter) -> _Filter:
            values, _, log_prior = self.prior.at(position := self.prior.draw(counter.fork("prior")))
            first = self.likelihood.filter(self.study, values, counter).begin()
            return _Filter(position, first, log_prior, jnp.zeros(()))

        zero, blank = jnp.zeros(()), jnp.full(len(self.numbers), jnp.nan, float)
        return _Swarm(
            self.spread.map(begun)(counters),
            jnp.zeros(count),
            CompensatedSum.of(zero),
            zero + 2,
            jnp.int32(0),
            Failure(jnp.int32(-1), zero),
            jnp.int32(0),
            jnp.array(False),
            zero,
            (blank, blank, blank),
        )

    def done(self, first: _Swarm) -> Array:
        return first.rows

    def halts(self, now: _Swarm) -> Array:
        return verdict.failed(now.failure.verdict) | (now.starved & self.settings.can_grow)

    def advance(self, now: _Swarm, row: Row, counter: Counter) -> tuple[_Swarm, None]:
        def advanced(old: _Filter, counter: Counter) -> _Filter:
            values = self.prior.at(old.position).values
            sweep = self.likelihood.filter(self.study, values, counter)
            new = sweep.advance(old.population, row, counter)[0]
            return _Filter(old.position, new, old.earlier + old.latest, _latest(new, row.number))

        filters = self.spread.map(advanced)(now.filters, self._each(counter))
        alive = (now.log_weights + filters.latest > -jnp.inf).any()
        worst = genealogy.at(
            filters.population.failure, filters.population.failure.verdict.argmax()
        )
        cause = jnp.where(
            alive, 0.0, jnp.where(verdict.failed(worst.verdict), worst.verdict, verdict.DEAD)
        )
        now = now._replace(
            filters=filters, rows=row.number + 1, failure=now.failure.or_else(row.number, cause)
        )
        final = row.number == len(self.numbers) - 1

        def by_a_degree(each: tuple[_Swarm, Array, Array, Array, Array]) -> Any:
            now, power, degrees, _, _ = each
            rise = largest_rise(now.filters.latest, 1 - power, _LEAST_SHARE, now.log_weights)
            rise = jnp.where(degrees < _MOST_DEGREES, rise, 1 - power)
            power = jnp.where(rise < 1 - power, power + rise, 1.0)
            now = self._weighed(now, rise * now.filters.latest)
            ess = Weights.from_log(now.log_weights).ess()
            due = (power < 1) | final | (ess < self.settings.filters / 2)
            own = counter.fork("move").fold(degrees)
            now, acceptance = lax.cond(
                due, lambda: self._moved(now, power, own), lambda: (now, each[4])
            )
            return now, power, degrees + 1, ess, acceptance

        by_row, nan = now.by_row, jnp.full((), jnp.nan, float)
        begun = (now._replace(by_row=None), jnp.zeros(()), jnp.int32(0), nan, nan)
        now, _, _, ess, acceptance = lax.while_loop(
            lambda each: (each[1] < 1) & alive, by_a_degree, begun
        )
        figures = (jnp.where(alive, now.increment, jnp.nan), ess, acceptance)
        by_row, zero = genealogy.written(by_row, row.number, figures), jnp.zeros(())
        return now._replace(by_row=by_row, increment=zero, starved=acceptance < _STARVED), None

    def finish(self, last: _Swarm, outputs: None) -> tuple[SMC2Result, _Swarm]:
        stages, (plan, size, _), count, *_ = self.settings
        values, carried, _ = jax.vmap(self.prior.at)(last.filters.position)
        counters = self._each(self.counter.fork("last"))
        state = self.spread.map(self.likelihood.last_state)(last.filters.population, counters)
        outcome = outcome_fields(plan.stages, last.failure)
        result = SMC2Result(
            draws=values,
            log_evidence=log_evidence(outcome["status"], last.log_evidence.rounded),
            increments=last.by_row[0],
            ess=last.by_row[1],
            acceptance=last.by_row[2],
            faults=last.faults,
            particles=size,
            ending=ending_of(stages, [*state, *carried], count, last.failure),
            **outcome,
        )
        last = last._replace(filters=last.filters._replace(population=None))
        return self.spread.whole((result, last))

    def _each(self, counter: Counter) -> Counter:
        return jax.vmap(counter.fold)(jnp.arange(self.settings.filters))

    def _filtered(self, positions: Array, counters: Counter, rows: Array) -> _Filter:
        def one(position: Array, counter: Counter) -> _Filter:
            values, _, log_prior = self.prior.at(position)
            sweep = self.likelihood.filter(self.study, values, counter)
            last = sweep.stretch(sweep.prepared(sweep.begin()), rows).now
            latest = _latest(last, rows - 1)
            earlier = jnp.where(latest > -jnp.inf, log_likelihood(last) - latest, -jnp.inf)
            return _Filter(position, last, log_prior + earlier, latest)

        return self.spread.map(one)(positions, counters)

    def _weighed(self, now: _Swarm, log_factors: Array) -> _Swarm:
        weights = Weights.from_log(now.log_weights + log_factors)
        evidence = now.log_evidence.plus(weights.log_mean())
        increment = now.increment + weights.log_mean()
        return now._replace(
            log_weights=weights.centred(), log_evidence=evidence, increment=increment
        )

    def _moved(self, now: _Swarm, power: Array, counter: Counter) -> tuple[_Swarm, Array]:
        weights, position = Weights.from_log(now.log_weights), now.filters.position.T
        scale = Scale.of(position, weights.relative, weights.ess(), moves.spread(position))
        filters = self.spread.inherit(
            now.filters, resample(systematic, counter, weights.relative, weights.total)
        )
        least_step = 0.0 if self.likelihood.is_exact(self.study) else 1 / self.prior.size**0.5

        def sweep(each: tuple[_Swarm, Array, Array]) -> tuple[_Swarm, Array, Array]:
            (now, made, total), own = each, counter.fold(each[1])

            def log_density(position: Array) -> tuple[Array, _Filter]:
                new = self._filtered(position.T, self._each(own), now.rows)
                return new.earlier + power * new.latest, new

            old = now.filters
            point = moves.Point(
                scale.standard(old.position.T), old.earlier + power * old.latest, None, old
            )
            chains = moves.Chains(_MOVE, log_density, scale, jnp.isnan(position))
            proposal, log_ratio = chains.propose(own, point, now.step)
            numbers = lax.iota(np.uint32, self.settings.filters)
            accepted, chances = moves.accept(own.at(numbers), proposal.log_density, log_ratio)
            faulty = is_fault(proposal.extra.population.failure)
            now = now._replace(
                filters=moves.either(accepted, proposal.extra, old),
                step=jnp.maximum(moves.adapted(_MOVE, now.step, chances.mean()), least_step),
                faults=now.faults + faulty.sum(dtype=np.int32) * (now.rows == len(self.numbers)),
            )
            return now, made + 1, total + chances.mean()

        now = now._replace(filters=filters, log_weights=jnp.zeros_like(now.log_weights))
        now, made, total = lax.while_loop(
            lambda each: (each[1] < _MOST_MOVES) & (each[2] < _ACCEPTED),
            sweep,
            (now, jnp.int32(0), jnp.zeros(())),
        )
        return now, total / made


def _latest(last: Population, number: Array) -> Array:
    """The log density of its latest row. That of the first includes the start's."""
    own = jnp.where(number == 0, last.log_evidence.rounded, last.weights.log_mean())
    return jnp.where(verdict.failed(last.failure.verdict), -jnp.inf, own)
