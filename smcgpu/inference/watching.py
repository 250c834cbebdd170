"""The population loop with a summary of each row, which both `filter` and `Stream` run."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Blueprint, Program, blueprint, summarised
from smcgpu.compiler.site import Role, all_sites
from smcgpu.compiler.vectorised import stacked
from smcgpu.errors import ModelError, Status
from smcgpu.inference.ending import Ending
from smcgpu.inference.generations import Generations, lagged
from smcgpu.inference.moving import replays
from smcgpu.inference.population import Loop, Population, Scheme, Step
from smcgpu.inference.predicting import Predictor
from smcgpu.inference.problem import Problem, prepare_filter
from smcgpu.inference.reporting import log_evidence, outcome_fields
from smcgpu.inference.size_limits import check_min_bytes
from smcgpu.inference.summaries import summarise
from smcgpu.inference.sweeps import Sweep
from smcgpu.kernels.random import Counter
from smcgpu.kernels.spreading import TOGETHER, Spread
from smcgpu.model import Model
from smcgpu.results.types import FilterResult

_UNCHECKED_PARTICLES = 10**5  # so that the check adds nothing to a short call


class Settings(NamedTuple):
    plan: Any  # a `Plan`, once there is data to make one for
    size: int
    scheme: Scheme
    levels: tuple[float, ...]
    lag: int
    predict: bool
    spread: Spread = TOGETHER

    def planned(
        self,
        model: Model,
        data: Any,
        params: Any,
        inputs: Any,
        missing: Collection[str],
        delay: bool,
        move: Any,
        rows: int | None = None,
        **guides: Any,
    ) -> tuple["Settings", Problem]:
        problem, move = prepare_filter(
            model, data, params, inputs, missing, delay, move, self.lag > 0, rows, **guides
        )
        if move and self.lag:
            raise ModelError(
                "Moves change the past that lag looks back on. Pass move=None, give the unknown "
                "parameters values in params, or use smooth."
            )
        settings = self._replace(plan=problem.plan, scheme=self.scheme._replace(move=move))
        if self.lag or self.size > _UNCHECKED_PARTICLES:
            particle_bytes, shared_bytes = settings.code(problem.given, problem.rows).stored_bytes()
            sizes = {"particles": self.size} | ({"lag": self.lag} if self.lag else {})
            check_min_bytes((self.lag + 2) * (self.size * particle_bytes + shared_bytes), sizes)
        return settings, problem

    def code(self, given: Given, rows: Row) -> Blueprint:
        return blueprint(_with_derived_sites(self.plan, bool(self.levels)), given, rows)


@cache_per_program
def _with_derived_sites(plan: Plan, with_draws: bool) -> ParticleModel:
    sites = all_sites(plan.stages.step)
    return ParticleModel(
        plan, frozenset(s.name for s in sites if s.role is Role.DETERMINISTIC), with_draws
    )


def estimate_step_work(settings: Any, key: Array, given: Given, rows: Row) -> float:
    """Return the scalar operations in propagating all particles once."""
    return settings.code(given, rows).work(settings.size)


def row_work(settings: Settings, key: Array, given: Given, rows: Row) -> float:
    """Roughly how many operations on one number a row takes."""
    move, retries = settings.scheme.move, min(settings.scheme.rounds, 1000)
    runs = 1 + retries + 2 * settings.lag + len(settings.levels) + 4 * settings.predict
    again = replays(move, len(rows.number)) if move else 0
    return estimate_step_work(settings, key, given, rows) * (runs + again)


class Watched(NamedTuple):
    population: Population
    recent: Generations | None


class Watching(Sweep):
    """Over `rows`. A stream also gives the rows that are `known`: some earlier ones, and these."""

    label = "filter"

    def __init__(
        self, settings: Settings, key: Array, given: Given, rows: Row, known: Row | None = None
    ) -> None:
        plan, size, scheme, levels, _, predict, spread = self.settings = settings
        self.counter, self.items, self.numbers = Counter.from_key(key), rows, rows.number
        self.known = known or rows
        self.program = Program(settings.code(given, rows), size, given, spread)
        self.loop = Loop(self.program, self.counter, self.known, scheme, endless=known is not None)
        self.predictor = Predictor(plan, size, levels, given, rows) if predict else None
        self.light = self.loop.is_light and not (levels or settings.lag or predict)

    def begin(self) -> Watched:
        first, lag = self.loop.start(), self.settings.lag
        return Watched(
            first, Generations.begin(self.program, first, lag + 2, False) if lag else None
        )

    def advance(self, now: Watched, row: Row, counter: Counter) -> tuple[Watched, dict[str, Any]]:
        before = now.population
        step = self.loop.advance(before, counter, row)
        recent = now.recent and now.recent.extended(step, row.number)
        summary = self._summary(step, counter.fork("summary")) | self._lagged(step, recent, row)
        summary["increments"] += jnp.where(row.number == 0, before.log_evidence.rounded, 0.0)
        summary["predicted"] = self.predictor and self.predictor(
            before, row, counter.fork("predict")
        )
        population, summary["acceptance"] = self.loop.refresh(
            step.population, counter.fork("move"), row
        )
        return Watched(population, recent), summary

    def halts(self, now: Watched) -> Array:
        return verdict.failed(now.population.failure.verdict)

    def finish(self, last: Watched, outputs: dict[str, Any]) -> FilterResult:
        final = self.final(last.population)
        sound = (final["status"] == Status.OK) | (self.numbers < final["failed_row"])
        outputs = jax.tree.map(lambda x: jnp.where(sound, x.T, jnp.nan).T, outputs)
        return FilterResult(**self.settings.spread.whole(outputs), **final)

    def final(self, last: Population) -> dict[str, Any]:
        """The fields of the result that are not for each row."""
        plan, size, *_ = self.settings
        outcome, weights = outcome_fields(plan.stages, last.failure), last.weights.spread(size)
        log_weights = verdict.log_weight(weights.centred()) - np.log(size).item()
        carried = summarised(plan, last.particles, self.counter.fork("final"), size, True)
        drawn = stacked([each.draw for each in carried], size)
        unknowns = plan.stages.unknowns_of(drawn)
        if unknowns and self.program.weights_vary:
            chosen = self.loop.ancestors(weights, self.counter.fork("draws"))
            unknowns = self.settings.spread.inherit(unknowns, chosen)
        return outcome | {
            "log_evidence": log_evidence(outcome["status"], last.log_evidence.rounded),
            "particles": plan.stages.state_of(drawn),
            "log_weights": log_evidence(outcome["status"], log_weights),
            "draws": unknowns,
            "lineages": self.loop.lineages(last, last.failure.row + 1),
            "ending": Ending.of(plan, last),
        }

    def _summary(self, step: Step, counter: Counter) -> dict[str, Any]:
        (plan, size, _, levels, *_), weights = self.settings, step.population.weights
        carried = summarised(plan, step.population.particles, counter, size, bool(levels))
        of_state, of_sites = (
            summarise(weights.spread(size), tree, levels)
            for tree in (plan.stages.state_of(carried), step.sites)
        )
        return {
            "ess": weights.ess() * (size / weights.log.size),
            "increments": weights.log_mean(),
            **dict(zip(("mean", "var", "quantiles"), of_state, strict=True)),
            **dict(zip(("site_mean", "site_var", "site_quantiles"), of_sites, strict=True)),
        }

    def _lagged(self, step: Step, recent: Generations | None, row: Row) -> dict[str, Any]:
        (plan, size, *_), lag, moments = self.settings, self.settings.lag, (None, None)
        if recent is not None:
            carried = lagged(self.program, recent, self.known, row.number, lag, self.counter)
            weights = step.population.weights.spread(size)
            moments = summarise(weights, plan.stages.state_of(carried), ())[:2]
        mean, var = jax.tree.map(lambda x: jnp.where(row.number < lag, jnp.nan, x), moments)
        return {"lagged_mean": mean, "lagged_var": var}
