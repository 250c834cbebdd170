"""Checks that the parameter methods share."""

from typing import Any, TypeVar

import numpy as np

from smcgpu.compiler.plan import Plan
from smcgpu.compiler.planning import simulation_plan
from smcgpu.compiler.stages import Stages
from smcgpu.errors import ModelError
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import audit_result
from smcgpu.inference.audited_states import (
    RunRecord,
    describe_population,
)
from smcgpu.inference.population import Scheme
from smcgpu.inference.precision import (
    request_float64,
)
from smcgpu.learning.likelihood import Likelihood, Study
from smcgpu.results.parameters import ChainResult, FitResult, SMC2Result

_Result = TypeVar("_Result", ChainResult, SMC2Result)


def needs_unknowns(stages: Stages) -> None:
    if not stages.unknowns:
        raise ModelError(
            "There is nothing to infer: the model has no prior, or params fixes all of its sites."
        )


def check_posterior(result: _Result, stages: Stages, plan: Plan, study: Study) -> _Result:
    """Audit the precision at the first draw of the unknowns, then raise or warn in a plain call."""
    result = audit_result(result, _collect_record, (stages, plan), study)
    if is_traced(result.status):
        return result
    if np.any(result.raise_on_failure().faults):
        request_float64("the filter failed at some proposals in float32")
    return result.check()


def _collect_record(
    settings: tuple[Stages, Plan], result: Any, study: Study
) -> tuple[Plan, RunRecord]:
    (stages, plan), ending = settings, result.ending
    first_index = (0, 0) if isinstance(result, ChainResult) else 0
    values = {name: draws[first_index] for name, draws in result.draws.items()}
    given = Likelihood(plan, 1, Scheme()).given(study, values)
    final = describe_population(simulation_plan(stages), ending.particles, ending.verdicts)
    return plan, RunRecord(given, study.rows, {}, final)


def audit_fit(result: FitResult, plan: Plan, study: Study) -> FitResult:
    """Audit the precision at the estimates."""
    return audit_result(result, _collect_fit_record, plan, study)


def _collect_fit_record(plan: Plan, result: FitResult, study: Study) -> tuple[Plan, RunRecord]:
    final = describe_population(plan, result.ending.particles, result.ending.verdicts)
    return plan, RunRecord(study.given._replace(params=result.ending.params), study.rows, {}, final)
