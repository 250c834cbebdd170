"""Where a run stopped, kept in its result so that a forecast can go on from there."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from smcgpu.compiler.beliefs.knowledge import Carry
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.planning import Observed, plan
from smcgpu.compiler.skeleton import Skeleton, split
from smcgpu.compiler.stages import Stages, guided, trace_stages
from smcgpu.errors import ModelError
from smcgpu.inference.population import Failure, Population
from smcgpu.inference.precision import trace_user_code
from smcgpu.kernels.numerics import real_type
from smcgpu.model import Model


class Recipe(NamedTuple):
    """How to make a plan again from its model. Unlike the plan, it can be pickled."""

    params: Skeleton
    inputs: Skeleton
    facts: tuple[tuple[str, bool, int | None], ...]  # as `Observed`, with each site's label
    delay: bool
    purpose: Purpose
    proposal: tuple[Skeleton, Callable[..., Any] | None] | None  # with its data's shapes
    outline: tuple[str, ...]

    @staticmethod
    @cache_per_program
    def of(made: Plan) -> "Recipe":
        stages, (params, timed, *_) = made.stages, made.stages.signature
        inputs = {name: x for name, x in timed.fill(timed.shapes()).items() if name != "t"}
        facts = [(stages.labels[s], gaps, made.bounds.get(s)) for s, gaps in made.observed.items()]
        guidance = stages.guidance if made.proposed else None
        proposal = guidance and (guidance.data, guidance.guides["proposal"])
        delay = made.step.schedule.settings.delay
        return Recipe(
            params, split(inputs)[1], (*facts,), delay, made.purpose, proposal, made.outline
        )

    def plan_for(self, model: Model) -> Plan:
        stages = trace_user_code(
            trace_stages, model, self.params, self.inputs, real_type().itemsize == 8
        )
        if not isinstance(stages, Stages):
            raise stages
        if self.proposal:
            stages = trace_user_code(guided, stages, self.proposal[0], proposal=self.proposal[1])
        sites = {label: site for site, label in stages.labels.items()}
        facts = [Observed(sites[label], *rest) for label, *rest in self.facts if label in sites]  # type: ignore[arg-type]
        made = plan(stages, tuple(facts), self.delay, self.purpose)
        if made.outline != self.outline:
            raise ModelError(
                f"The result comes from another model: its state is {list(self.outline)}, where "
                f"this model's is {list(made.outline)}."
            )
        return made


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Ending:
    particles: Carry
    verdicts: Array
    failure: Failure  # with no failure, it has the last row's number
    params: Any  # the arrays of `recipe.params`
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(made: Plan, last: Population) -> "Ending":
        """It has no `params` until `with_params`, so that a compiled call need not copy them."""
        return Ending(last.particles, last.weights.log, last.failure, None, Recipe.of(made))


def with_params(result: Any, params: Any) -> Any:
    return dataclasses.replace(result, ending=dataclasses.replace(result.ending, params=params))
