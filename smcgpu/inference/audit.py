"""Decide after a 32-bit run whether 32 bits were enough, and set its status if they were not.

The model's graph is analysed at some of the run's states, for one typical particle, so the loop
over rows does no extra work. docs/numerics.md states the criteria.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.rounding import UNIT_ERROR, Analysis, Channel, Estimate
from smcgpu.compiler.site import Role
from smcgpu.errors import NO_ROW, Status
from smcgpu.inference.audited_states import RunRecord, StateMoments, select_rows
from smcgpu.inference.compiling import compiled
from smcgpu.inference.precision import get_attempt, is_float64_enabled
from smcgpu.results.outcome import SiteLabel

# Bounds on the accumulated error, in standard deviations. A call that can be repeated in float64
# loses only time by a false alarm, and any other loses its result.
_PROMOTION_TOLERANCE, _FAILURE_TOLERANCE = 0.01, 0.3
_MAX_TERM_COUNT = 1000  # beyond it, the error allowed grows with the run's own Monte Carlo error
_MIN_ROW_SHARE = 0.2  # of rows over the tolerance; a few rows may have an unusually small spread
# The share of a state element's increment that counts as noise when its error is measured.
_MARGINALISED_WEIGHT, _DRAWN_WEIGHT, _DETERMINISTIC_WEIGHT = 0.003, 0.03, 1.0
_MAX_DITHER_GAIN = 10
_MAX_COUNT = 2**23  # half of the count at which float32 stops adding ones
# Outputs that a failed audit replaces with NaN.
_ESTIMATE_FIELDS = (
    *("log_evidence", "increments", "mean", "var", "quantiles", "site_mean", "site_var"),
    *("site_quantiles", "lagged_mean", "lagged_var", "states", "sites", "draws", "params"),
)


class AuditMode(NamedTuple):
    can_promote: bool
    precision_loss: str | None  # as in `Attempt`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Finding:
    """The first failed check: its `Status`, or 0 for none, and its index in `labels`."""

    status: Array
    index: Array
    labels: tuple[SiteLabel, ...] = dataclasses.field(metadata={"static": True})


class _Check(NamedTuple):
    label: SiteLabel
    kind: str  # "integer", "observation", "factor", "parameter" or "state"
    term_count: int = 1  # how many such errors a row adds to the log evidence


_Ratios = OrderedDict[_Check, Array]  # `vmap` would sort a plain dict

# `collect(settings, result, *arguments)` returns the plan, and what the audit needs of the run.
Collect = Callable[..., tuple[Plan, RunRecord]]


def add_audit(algorithm: Callable[..., Any], collect: Collect) -> Callable[..., Any]:
    """Return a job's algorithm followed by the audit of its result."""
    mode = _get_audit_mode()
    return algorithm if mode is None else _append_audit(algorithm, collect, mode)


def audit_result(result: Any, collect: Collect, settings: Any, *arguments: Any) -> Any:
    """Audit a result in a compiled call of its own."""
    mode = _get_audit_mode()
    return result if mode is None else _run_audit(result, collect, settings, mode, *arguments)


def find_precision_loss(collect: Collect, settings: Any, *arguments: Any) -> Finding | None:
    """Audit the run that `collect(settings, *arguments)` describes; None in 64 bits."""
    mode = _get_audit_mode()
    return mode and _compile_audit(collect, settings, mode)(*arguments)


def _get_audit_mode() -> AuditMode | None:
    attempt = get_attempt()
    return None if is_float64_enabled() else AuditMode(attempt.can_promote, attempt.precision_loss)


@functools.lru_cache(maxsize=64)
def _append_audit(algorithm: Callable[..., Any], collect: Collect, mode: AuditMode) -> Any:
    def run_and_audit(run: Any, settings: Any, *arguments: Any) -> Any:
        result = algorithm(run, settings, *arguments)
        return _run_audit(result, collect, settings, mode, *arguments)

    return run_and_audit


@cache_per_program
def _compile_audit(collect: Collect, settings: Any, mode: AuditMode) -> Callable[..., Finding]:
    return compiled(lambda *arguments: _find_loss(*collect(settings, *arguments), mode))


def _run_audit(
    result: Any, collect: Collect, settings: Any, mode: AuditMode, *arguments: Any
) -> Any:
    finding = _compile_audit(collect, settings, mode)(result, *arguments)
    return apply_finding(result, finding, mode.can_promote)


def apply_finding(result: Any, finding: Finding, can_promote: bool) -> Any:
    """Return `result` with the finding's status. If it is final, the estimates become NaN."""
    # A failure in 32 bits may be a symptom, so a finding replaces it if the call can be repeated.
    is_lost = (finding.status != 0) & ((result.status == Status.OK) | can_promote)
    changes = {
        "status": jnp.where(is_lost, finding.status, result.status),
        "failed_row": jnp.where(is_lost, NO_ROW, result.failed_row),
        "failed_site": jnp.where(
            is_lost, finding.index + len(result.site_labels), result.failed_site
        ),
        "site_labels": result.site_labels + finding.labels,
    }
    if not can_promote and finding.labels:
        factor = jnp.where(is_lost, jnp.nan, 1.0)  # a product, so that gradients are NaN too
        for name in _ESTIMATE_FIELDS:
            if hasattr(result, name):
                changes[name] = jax.tree.map(
                    lambda x: x * factor if jnp.issubdtype(x.dtype, jnp.floating) else x,
                    getattr(result, name),
                )
    return dataclasses.replace(result, **changes)


def _find_loss(plan: Plan, record: RunRecord, mode: AuditMode) -> Finding:
    if mode.precision_loss is not None:
        label = SiteLabel("", "", "", mode.precision_loss)
        return Finding(jnp.int32(Status.PRECISION_LOST), jnp.int32(0), (label,))
    record = lax.stop_gradient(record)
    statuses = list(_run_checks(plan, record, mode.can_promote))
    first_status, first_index = jnp.int32(0), jnp.int32(0)
    for index, (_, status) in reversed(list(enumerate(statuses))):
        first_status = jnp.where(status != 0, status, first_status)
        first_index = jnp.where(status != 0, index, first_index)
    return Finding(first_status, first_index, tuple(label for label, _ in statuses))


def _run_checks(
    plan: Plan, record: RunRecord, can_promote: bool
) -> Iterator[tuple[SiteLabel, Array]]:
    """Yield the label and the `Status` of each check."""
    given, draws, stages = record.given, record.draws, plan.stages
    row_count = (record.rows.number[-1] + 1).astype(np.float32)
    tolerance = _PROMOTION_TOLERANCE if can_promote else _FAILURE_TOLERANCE

    start = Analysis(given.data, draws, row_count)
    carried = start.evaluate(stages.start, list(map(Estimate, given.params)))
    leaf_count = len(jax.tree.leaves(stages.state))
    constants = [each and Estimate(each.value) for each in carried[leaf_count:]]
    rows, states, is_valid = select_rows(plan, record, carried[:leaf_count], can_promote)

    def analyse_row(row: Row, state: Sequence[StateMoments | None]) -> _Ratios:
        analysis = Analysis(row.data, draws, row_count)
        inputs = [each and _estimate_state(analysis, each) for each in state]
        outputs = analysis.evaluate(stages.step, _list_arguments(given, inputs + constants, row))
        return _collect_ratios(analysis) | _check_state(plan, state, inputs, outputs, row_count)

    def analyse_integers(row: Row) -> _Ratios:
        analysis = Analysis({}, {}, row_count, tracks_rounding=False)
        unknown: list[Estimate | None] = [None] * leaf_count
        analysis.evaluate(stages.step, _list_arguments(given, unknown + constants, row))
        return _collect_ratios(analysis)

    def evaluate_checks(ratios: _Ratios, is_valid: Any, integer_limit: float) -> Iterator[Any]:
        outcomes, votes = [], []
        for check, ratio in ratios.items():
            ratio = jnp.where(is_valid, ratio, 0.0)
            if check.kind == "integer":
                outcomes += [
                    (check.label, Status.NEGATIVE_EXPONENT),
                    (check.label, Status.COUNT_OVERFLOW),
                ]
                votes += [1.0 * (ratio == jnp.inf), 1.0 * (ratio > integer_limit)]
            else:
                outcomes.append((check.label, Status.PRECISION_LOST))
                votes.append(_score_rows(check, ratio, is_valid, row_count, tolerance))
        # One reduction for all checks, because each is compiled and launched separately.
        totals = jnp.stack(votes).sum(1) if votes else ()
        for (label, status), total in zip(outcomes, totals, strict=True):
            yield label, jnp.where(total > 0, status, 0)

    all_rows, always = record.rows._replace(data={}), np.ones(1, bool)
    yield from evaluate_checks(_collect_ratios(start), always, 1.0)
    yield from evaluate_checks(jax.vmap(analyse_integers)(all_rows), always, 1.0)
    # Other particles hold larger integers than the typical one.
    yield from evaluate_checks(
        jax.vmap(analyse_row)(rows, states), is_valid, 0.5 if can_promote else 1.0
    )
    if can_promote and record.largest_count is not None:
        is_lost = record.largest_count > _MAX_COUNT
        yield (
            SiteLabel("", "", "", "a prior's counts"),
            jnp.where(is_lost, Status.PRECISION_LOST, 0),
        )


def _list_arguments(given: Given, carried: list[Any], row: Row) -> list[Estimate | None]:
    return [*map(Estimate, given.params), *carried, *map(Estimate, row.arguments())]


def _estimate_state(analysis: Analysis, moments: StateMoments) -> Estimate:
    estimate = Estimate(moments.mean)
    if moments.mean.dtype != np.float32:
        return estimate
    estimate = analysis.perturb(estimate, Channel.SPREAD, moments.sd)
    return analysis.perturb(estimate, Channel.MAGNITUDE, moments.mean)


def _collect_ratios(analysis: Analysis) -> _Ratios:
    ratios: _Ratios = OrderedDict()

    def include(check: _Check, ratio: Array) -> None:
        ratios[check] = jnp.maximum(ratios[check], ratio) if check in ratios else ratio

    for estimate in analysis.ranges_used.values():
        assert estimate.origin is not None
        label = SiteLabel("", "", "", estimate.origin.line)
        include(_Check(label, "integer"), jnp.max(estimate.range_used, initial=0))
    for site, ratio, is_observed in analysis.site_errors:
        kind = "observation" if is_observed else "parameter"
        kind = "factor" if site.role is Role.FACTOR else kind
        include(_Check(SiteLabel(site.name, site.line, ""), kind, int(np.prod(site.shape))), ratio)
    return ratios


def _check_state(
    plan: Plan,
    state: Sequence[StateMoments | None],
    inputs: Sequence[Any],
    outputs: Sequence[Estimate | None],
    row_count: Array,
) -> _Ratios:
    """Compare the rounding error of each float element with the uncertainty of its increment."""
    ratios: _Ratios = OrderedDict()
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(plan.stages.state)):
        moments, before, after = state[index], inputs[index], outputs[index]
        if leaf.dtype != np.float32 or moments is None or after is before:
            continue
        if after is None:  # only the spread of the population is known
            ratio = jnp.where(moments.sd > 0, UNIT_ERROR * abs(moments.mean) / moments.sd, 0.0)
        elif after.tangent is None:
            continue
        else:
            increment = Estimate(after.value - before.value, after.tangent - before.tangent)
            error, noise, spread, contraction = increment.compute_deviations()
            weight = jnp.where(noise > 0, _DRAWN_WEIGHT, _DETERMINISTIC_WEIGHT)
            if isinstance(is_gaussian := plan.layout[index], np.ndarray):
                is_marginalised = is_gaussian.reshape(leaf.shape) & (moments.sd > 0)
                weight = jnp.where(is_marginalised, _MARGINALISED_WEIGHT, weight)
            # An increment that varies by many ulps is rounded up as often as down.
            spread *= jnp.clip(spread / error, 1, _MAX_DITHER_GAIN)
            drift = weight * (abs(increment.value) + contraction)
            variance = noise**2 + spread**2 + moments.sd**2 / row_count + drift**2
            ratio = error * lax.rsqrt(variance)
        label = SiteLabel("", "", "", f"state{jax.tree_util.keystr(path)}")
        ratios[_Check(label, "state")] = jnp.max(jnp.where(ratio > 0, ratio, 0.0), initial=0)
    return ratios


def _score_rows(
    check: _Check, ratio: Array, is_valid: Any, row_count: Array, tolerance: float
) -> Array:
    """Return a score for each row. The check fails if their sum is positive."""
    if check.kind == "state" and len(ratio) > 1:  # the initial state may have no spread yet
        is_valid = is_valid & (np.arange(len(ratio)) > 0)
    term_count = jnp.minimum(row_count * check.term_count, _MAX_TERM_COUNT)
    # A factor may cancel only in a tail, where a particle's weight is negligible. So before it
    # costs a run its result, it must be too coarse in most of the analysed rows.
    min_share = (
        0.5 if check.kind == "factor" and tolerance == _FAILURE_TOLERANCE else _MIN_ROW_SHARE
    )
    scores = jnp.where(is_valid, (ratio * jnp.sqrt(term_count) > tolerance) - min_share, 0.0)
    if check.kind == "observation":  # one row alone can spoil the log evidence
        return jnp.where(ratio > tolerance, len(ratio), scores)
    return scores
