"""The joint density of some sites, with the others integrated out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from smcgpu.compiler.accounting import fates
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import blueprint
from smcgpu.errors import ModelError, Status
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import add_audit
from smcgpu.inference.audited_states import (
    RunRecord,
    State,
    describe_population,
    find_largest_count,
)
from smcgpu.inference.jobs import Run, job
from smcgpu.inference.population import Scheme
from smcgpu.inference.precision import (
    request_float64,
    select_precision,
)
from smcgpu.inference.problem import prepare_density
from smcgpu.inference.reporting import log_evidence, outcome_fields
from smcgpu.inference.weighing import Weighing
from smcgpu.kernels.random import Counter
from smcgpu.model import Model
from smcgpu.results.outcome import Outcome


@options.checked
@select_precision
def log_density(
    model: Model,
    values: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    delay: bool = True,
) -> Array:
    """The differentiable joint log density of the given sites, with the others integrated out.

    Args:
        model: The model.
        values: Sites of `step` with time first, where NaN is missing, and of `prior` or `init`.
        params: Anything fixed for the run. Unlike one in `values`, a site here adds no density.
        inputs: Covariates, as for `filter`.
        delay: False integrates nothing out, so that every site needs a value.

    Returns:
        Minus infinity for impossible values. Under `jit` or `vmap`, NaN after any other fault.

    Raises:
        ModelError: If some site has no value and cannot be integrated out in closed form.

    Example:
        >>> import smcgpu
        >>> from smcgpu.models import nile
        >>> values = {"flow": [1120.0, 1160.0], "sd_level": 38.0}
        >>> round(float(smcgpu.log_density(nile.plain, values, {"sd_flow": 123.0})), 2)
        -17.46
    """
    plan, given, rows = prepare_density(model, values, params, inputs, delay)
    _check_closed(plan)
    run = job(add_audit(_compute_density, _collect_record), plan, _work)
    result = run(len(rows.number), given, rows)
    if not is_traced(result.status):
        if int(result.status) == Status.NO_SURVIVORS:
            request_float64("the values are impossible in float32")
        else:
            result.check()
    return result.log_evidence


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class _Density(Outcome):
    log_evidence: Array
    final_state: State
    largest_count: Array | None


def _check_closed(plan: Plan) -> None:
    for site, fate in fates(plan).items():
        if fate.random:
            raise ModelError(f"There is no closed form without a value for {site}: {fate.reason}.")


def _compute_density(run: Run, plan: Plan, given: Given, rows: Row) -> _Density:
    last = run(Weighing, (plan, 1, Scheme()), Counter.from_key(jax.random.key(0)), given, rows)
    outcome = outcome_fields(plan.stages, last.failure)
    return _Density(
        log_evidence=log_evidence(outcome["status"], last.log_evidence.rounded),
        final_state=describe_population(plan, last.particles, last.weights.log),
        largest_count=find_largest_count(plan, last.particles),
        **outcome,
    )


def _collect_record(
    plan: Plan, result: _Density, given: Given, rows: Row
) -> tuple[Plan, RunRecord]:
    return plan, RunRecord(given, rows, {}, result.final_state, largest_count=result.largest_count)


def _work(plan: Plan, given: Given, rows: Row) -> float:
    return blueprint(ParticleModel(plan), given, rows).work(1)
