"""Audit a stream's precision, on few enough rows that the usual update does not pay for it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.errors import NO_ROW
from smcgpu.inference.audit import find_precision_loss
from smcgpu.inference.audited_states import (
    MAX_ROW_COUNT,
    RunRecord,
    describe_population,
    find_largest_count,
    list_moments,
)
from smcgpu.inference.population import Population
from smcgpu.results.outcome import Outcome
from smcgpu.results.types import Summaries

# A single row is audited once the row count or any value has grown by this factor.
_GROWTH = 1.25
_SMALL_INTEGER = 1000  # a product of three such inputs fits int32


class AuditSchedule(NamedTuple):
    """When the next single row is audited. Every block of rows is."""

    next_row: float = 0.0
    limits: np.ndarray = np.zeros(0)  # on the magnitudes of the inputs, data and state means

    def advance(self, row: Row, mean: Any) -> "AuditSchedule":
        """Return self if no audit is due for `row`, and otherwise the schedule after it."""
        inputs, data = row.inputs.values(), (each.value for each in row.data.values())
        magnitudes = abs(np.concatenate([[0.0], *inputs, *data, *jax.tree.leaves(mean)], axis=None))
        number, limits = int(row.number[0]), self.limits
        if limits.shape != magnitudes.shape:
            limits = np.zeros(magnitudes.shape)
        elif number < self.next_row and not (magnitudes > limits).any():
            integers = (x for x in inputs if x.dtype.kind == "i")
            if all(abs(x).max(initial=0) <= _SMALL_INTEGER for x in integers):
                return self
        return AuditSchedule(_GROWTH * number, np.fmax(limits, _GROWTH * magnitudes))


def audit_rows(
    plan: Plan, given: Given, rows: Row, populations: tuple[Population, ...], summaries: Summaries
) -> None:
    """Raise `InferenceError` if 32 bits were not enough for `rows`.

    Args:
        populations: Those before and after the rows.
        summaries: Of the rows, with rows first if there are several.
    """
    moments = None
    if (row_count := len(rows.number)) > 1:
        # A fixed number of rows, so that blocks of any length share one compiled audit.
        evenly_spaced = np.linspace(1, row_count - 1, MAX_ROW_COUNT // 2).round()
        extremes = [
            max(abs(series).reshape(row_count, -1).max(1, initial=0).argmax(), 1)
            for series in rows.inputs.values()
        ]
        indices = np.sort([0, *evenly_spaced, *extremes]).astype(int)
        rows = jax.tree.map(lambda x: x[indices], rows)
        previous = np.append(indices[1:] - 1, row_count - 1)
        moments = jax.tree.map(lambda x: x[previous], (summaries.mean, summaries.var))
    finding = find_precision_loss(_collect_record, plan, given, rows, populations, moments)
    if finding is not None and (status := np.asarray(finding.status)):
        Outcome(
            status=status,  # type: ignore[arg-type]
            failed_row=np.int32(NO_ROW),  # type: ignore[arg-type]
            failed_site=finding.index,
            site_labels=finding.labels,
        ).raise_on_failure()


def _collect_record(
    plan: Plan, given: Given, rows: Row, populations: tuple[Population, ...], moments: Any
) -> tuple[Plan, RunRecord]:
    before, after = (
        describe_population(plan, each.particles, each.weights.log) for each in populations
    )
    unknowns = plan.stages.unknowns_of(after)
    draws = {name: each.mean for name, each in unknowns.items() if each is not None}
    trajectory = moments and list_moments(plan, *moments)
    count = find_largest_count(plan, populations[-1].particles)
    return plan, RunRecord(given, rows, draws, None, trajectory, before, count)
