"""The evidence as a function of some parameters: a filter that has them fixed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.planning import simulation_plan
from smcgpu.compiler.program import Blueprint, blueprint, summarised
from smcgpu.compiler.skeleton import split
from smcgpu.compiler.stages import Stages
from smcgpu.compiler.vectorised import inherited, stacked
from smcgpu.inference.ending import Ending, Recipe
from smcgpu.inference.population import Failure, Population, Scheme, draw_ancestors
from smcgpu.inference.problem import prepare
from smcgpu.inference.weighing import Weighing
from smcgpu.kernels.random import Counter
from smcgpu.learning.prior import Prior
from smcgpu.model import Model


class Study(NamedTuple):
    """The arrays of a call."""

    given: Given  # with placeholders for the free parameters
    rows: Row
    params: Any = None  # the arrays of the user's own `params`


class Likelihood(NamedTuple):
    plan: Plan
    size: int
    scheme: Scheme

    def code(self, study: Study) -> Blueprint:
        return blueprint(ParticleModel(self.plan), study.given, study.rows)

    def is_exact(self, study: Study) -> bool:
        return not self.code(study).weights_vary

    def estimate_step_work(self, study: Study) -> float:
        """Return the scalar operations in one row of one filter."""
        return self.code(study).work(self.size)

    def work(self, study: Study) -> float:
        """Roughly how many operations on one number a run takes."""
        return self.estimate_step_work(study) * len(study.rows.number)

    def given(self, study: Study, values: Mapping[str, Any]) -> Given:
        old = study.given.params
        new = split(self.plan.stages.signature.params.fill(old) | dict(values))[0]
        typed = [
            x if x.dtype == to.dtype else x.astype(to.dtype) for x, to in zip(new, old, strict=True)
        ]
        return study.given._replace(params=typed)

    def filter(self, study: Study, values: Mapping[str, Any], counter: Counter) -> Weighing:
        return Weighing(self, counter, self.given(study, values), study.rows)

    def last_state(self, last: Population, counter: Counter) -> list[Array]:
        """One draw of the state's arrays."""
        chosen = draw_ancestors(last.weights.spread(self.size), counter, 1)
        return self.state_of(inherited(last.particles, chosen), counter.fork("state"))

    def state_of(self, particle: Carry, counter: Counter) -> list[Array]:
        """The arrays of a population of one, with whatever is marginalised drawn."""
        carried = summarised(self.plan, particle, counter, 1, True)
        state = self.plan.stages.state_of([each.draw for each in carried])
        return [array[0] for array in jax.tree.leaves(stacked(state, 1))]


def log_likelihood(last: Population) -> Array:
    """Minus infinity after any failure."""
    return jnp.where(verdict.failed(last.failure.verdict), -jnp.inf, last.log_evidence.rounded)


def is_fault(failure: Failure) -> Array:
    """Whether the run failed for another reason than that the data is impossible."""
    return verdict.failed(failure.verdict) & (failure.verdict > 0)


def with_unknowns_free(
    model: Model, data: Any, params: Any, inputs: Any, **options: Any
) -> tuple[Stages, Plan, Study]:
    """The model with its unknowns as they are, and a plan that has them fixed."""
    free = prepare(model, params, data=data, inputs=inputs, delay=False)
    stages = free.plan.stages
    Prior(stages, free.given.params)  # to refuse what cannot be inferred
    shapes = stages.unknowns_of(stages.start.outputs)
    placeholders = {name: np.zeros(each.shape, each.dtype) for name, each in shapes.items()}
    plan, given, rows = prepare(
        model, {**(params or {}), **placeholders}, data=data, inputs=inputs, **options
    )
    return stages, plan, Study(given, rows, free.given.params)


def ending_of(stages: Stages, carried: list[Array], count: int, failure: Failure) -> Ending:
    """From `count` equally weighted draws of all that the model carries, draws first."""
    particles = Carry([Batch([x], x.shape[1:], False) for x in carried], [], [])
    return Ending(particles, jnp.zeros(count), failure, None, Recipe.of(simulation_plan(stages)))
