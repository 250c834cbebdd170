"""Forward simulation: the population loop with nothing weighed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Blueprint, Program, blueprint, summarised
from smcgpu.compiler.site import Role, all_sites
from smcgpu.compiler.vectorised import batches_of, inherited, stacked
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import add_audit
from smcgpu.inference.audited_states import (
    RunRecord,
    describe_draws,
    describe_population,
    select_first_draw,
)
from smcgpu.inference.ending import Ending
from smcgpu.inference.jobs import job, only
from smcgpu.inference.population import Loop, Population, Scheme, draw_ancestors
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.inference.problem import Problem, prepare
from smcgpu.inference.reporting import outcome_fields
from smcgpu.inference.sweeps import Sweep
from smcgpu.kernels.random import Counter
from smcgpu.kernels.weights import Weights
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.types import Simulation


@options.checked
@select_precision
def simulate(
    key: Array,
    model: Model,
    params: Mapping[str, Any] | None = None,
    *,
    steps: int,
    inputs: Any = None,
    draws: int = 1,
    delay: bool = True,
) -> Simulation:
    """Run the model forward. Factors are ignored, and a site with `obs=` keeps that value.

    Args:
        key: A JAX random key.
        model: The model.
        params: Anything fixed for the run. Unknown parameters are drawn once for each draw.
        steps: The number of rows.
        inputs: Covariates with `steps` rows: a dict of arrays, or a pandas frame.
        draws: The number of independent runs. Asking for more changes none of the earlier ones.
        delay: Makes no difference, since a simulation draws every site.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> smcgpu.simulate(jax.random.key(0), nile.plain, steps=50, draws=3).sites["flow"].shape
        (3, 50)
    """
    options.check_key(key)
    problem = prepare(model, params, inputs=inputs, rows=steps, delay=False)
    return labelled(run_simulation(key, problem, draws), inputs)


class _Settings(NamedTuple):
    plan: Plan
    draws: int
    fitted: Plan | None  # that of the ending to go on from


def run_simulation(
    key: Array,
    problem: Problem,
    draws: int,
    fitted: Plan | None = None,
    ending: Ending | None = None,
) -> Simulation:
    run = job(
        add_audit(only(_Simulating), _collect_record), _Settings(problem.plan, draws, fitted), _work
    )
    result = run(len(problem.rows.number), key, problem.given, problem.rows, ending)
    return result if is_traced(result.status) else result.check()


def _collect_record(
    settings: _Settings, result: Simulation, key: Array, given: Given, rows: Row, ending: Any
) -> tuple[Plan, RunRecord]:
    trajectory = list(map(describe_draws, jax.tree.leaves(result.states)))
    final, initial = jax.tree.map(lambda x: x[-1], trajectory), None
    if settings.fitted is not None:
        rows = rows._replace(number=rows.number + ending.failure.row + 1)
        initial = describe_population(settings.fitted, ending.particles, ending.verdicts)
    draws = select_first_draw(result.draws)
    return settings.plan, RunRecord(given, rows, draws, final, trajectory, initial)


class _Simulating(Sweep):
    label = "simulate"

    def __init__(
        self, settings: _Settings, key: Array, given: Given, rows: Row, ending: Ending | None
    ) -> None:
        self.plan, self.draws, self.fitted = settings
        self.counter, self.ending = Counter.from_key(key), ending
        if ending is not None:
            rows = rows._replace(number=rows.number + ending.failure.row + 1)
        self.items, self.numbers = rows, rows.number
        code = simulating(self.plan, _shown(self.plan), given, rows, self.fitted is not None)
        self.loop = Loop(Program(code, self.draws, given), self.counter, rows, Scheme())

    def begin(self) -> Population:
        first = self.loop.start()
        if self.ending is None or self.fitted is None:
            return first
        weights, own = Weights.from_log(self.ending.verdicts), self.counter.fork("origin")
        size = len(jax.tree.leaves(batches_of(self.ending.particles) or weights.log)[0])
        ancestors = draw_ancestors(weights.spread(size), own, self.draws)
        particles = inherited(self.ending.particles, ancestors)
        particles = released(self.loop.program, self.fitted, particles, own.fork("state"))
        return first._replace(particles=particles, failure=self.ending.failure)

    def advance(self, now: Population, row: Row, counter: Counter) -> tuple[Population, Any]:
        now, sites, *_ = self.loop.advance(now, counter, row)
        state = self.plan.stages.state_of(now.particles.arrays)
        return now, stacked((state, {name: site.mean for name, site in sites.items()}), self.draws)

    def halts(self, now: Population) -> Array:
        return verdict.failed(now.failure.verdict)

    def finish(self, last: Population, outputs: Any) -> Simulation:
        stages = self.plan.stages
        states, sites = jax.tree.map(lambda x: x.swapaxes(0, 1), outputs)
        unknowns = stacked(stages.unknowns_of(last.particles.arrays), self.draws)
        outcome = outcome_fields(stages, last.failure)
        return Simulation(sites=sites, states=states, draws=unknowns, **outcome)


def simulating(
    plan: Plan, names: frozenset[str], given: Given, rows: Row, onward: bool
) -> Blueprint:
    """Code that draws the named sites. If it goes `onward` from a run, any state may be random."""
    stages = plan.stages
    own = {*range(len(jax.tree.leaves(stages.state))), *stages.unknowns.values()}
    seeded = tuple(number in own for number in range(len(plan.layout))) if onward else ()
    return blueprint(
        ParticleModel(plan, names, weighted=False), given, rows._replace(data={}), seeded
    )


def released(program: Program, fitted: Plan, particles: Carry, counter: Counter) -> Carry:
    """A filter's particles as those of a simulation, with whatever was marginalised drawn."""
    draws = [each.draw for each in summarised(fitted, particles, counter, program.size, True)]
    shapes = program.code.shapes.arrays
    typed = [
        jax.tree.map(lambda x, to=shape.dtype: x if x.dtype == to else x.astype(to), draw)
        for draw, shape in zip(draws, shapes, strict=True)
    ]
    return Carry(program.arranged(typed, program.code.varies.arrays), [], [])


def _shown(plan: Plan) -> frozenset[str]:
    roles = (Role.SAMPLE, Role.DETERMINISTIC)
    return frozenset(site.name for site in all_sites(plan.stages.step) if site.role in roles)


def _work(settings: _Settings, key: Array, given: Given, rows: Row, _: Any) -> float:
    plan, draws, fitted = settings
    return simulating(plan, _shown(plan), given, rows, fitted is not None).work(draws)
