"""Choose the rows that the precision audit analyses, and the state before each of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.beliefs.knowledge import MAX_COMPENSATED_COUNTS, Carry
from smcgpu.compiler.families.continuous import BETA, DIRICHLET
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import summarised
from smcgpu.compiler.rounding import Channel, Estimate
from smcgpu.compiler.vectorised import batches_of, stacked, with_batches
from smcgpu.kernels.random import Counter

MAX_ROW_COUNT = 16
_MAX_ELEMENT_COUNT = 2**16  # of the graph's largest array, over all analysed rows
_SAMPLE_SIZE = 16  # particles from which a population's spread is estimated


class StateMoments(NamedTuple):
    """One leaf of the state. A leaf that has no moments, such as a key, is None instead."""

    mean: Array
    sd: Array


State = list[StateMoments | None]


class RunRecord(NamedTuple):
    """What the audit needs of a run.

    Attributes:
        given: The run's parameters.
        rows: Its rows.
        draws: One posterior draw of some latent sites, by name.
        final: The state after the last row.
        trajectory: The state after each row, rows first. Only a plain call reads it, because
            under `jit` that would force the loop to compute summaries that nobody asked for.
        initial: The state before the first row, if it is not that of `init`.
        largest_count: The largest parameter of a marginalised Beta or Dirichlet prior, at the end.
    """

    given: Given
    rows: Row
    draws: Mapping[str, Array]
    final: State | None = None
    trajectory: State | None = None
    initial: State | None = None
    largest_count: Array | None = None


def build_record(plan: Plan, result: Any, given: Given, rows: Row) -> RunRecord:
    """From the result of `filter` or `smooth`."""
    final = describe_population(plan, result.ending.particles, result.ending.verdicts)
    trajectory = list_moments(plan, result.mean, result.var)
    count = find_largest_count(plan, result.ending.particles)
    return RunRecord(given, rows, select_first_draw(result.draws), final, trajectory, None, count)


def find_largest_count(plan: Plan, particles: Carry) -> Array | None:
    """Search the first few particles' priors for counts that are summed without compensation."""
    pairs = zip(plan.nodes, _take_first_particles(particles).priors, strict=True)
    priors = [
        prior
        for node, prior in pairs
        if node.family in (BETA, DIRICHLET) and math.prod(node.shape) > MAX_COMPENSATED_COUNTS
    ]
    maxima = [jnp.nanmax(leaf) for leaf in jax.tree.leaves(priors)]
    return jnp.stack(maxima).max() if maxima else None


def select_first_draw(draws: Mapping[str, Array]) -> dict[str, Array]:
    return {name: values[0] for name, values in draws.items()}


def list_moments(plan: Plan, mean: Any, var: Any) -> State:
    """Convert a result's summaries of the state, which are pytrees like it."""
    structure: Any = jax.tree.structure(plan.stages.state)
    pairs = zip(structure.flatten_up_to(mean), structure.flatten_up_to(var), strict=True)
    return [None if m is None else StateMoments(m, jnp.sqrt(v)) for m, v in pairs]


def describe_draws(draws: Array) -> StateMoments | None:
    """Take the first of some equally weighted draws, and the spread of the next few about it."""
    if not _is_real_or_integer(draws):
        return None
    sample = draws[:_SAMPLE_SIZE].astype(np.float32)
    return StateMoments(sample[0], jnp.sqrt(jnp.square(sample - sample[0]).mean(0)))


def describe_population(plan: Plan, particles: Carry, log_weights: Array) -> State:
    """Take the best of the first few particles, and the spread of the live ones about it.

    The result has the state's leaves, and then the other carried arrays.
    """
    particles = _take_first_particles(particles)
    batches = batches_of(particles)
    size = len(jax.tree.leaves(batches)[0]) if batches else 1
    log_weights = jnp.broadcast_to(log_weights[:size], size)
    is_alive, best = ~verdict.failed(log_weights), log_weights.argmax()
    counter = Counter.from_key(jnp.zeros(2, np.uint32))
    summaries = summarised(plan, particles, counter, size, False)

    def describe(means: Array, variances: Array | None) -> StateMoments | None:
        if not _is_real_or_integer(means):
            return None
        means = means.astype(np.float32)
        squares = jnp.square(means - means[best]) + (0.0 if variances is None else variances)
        variance = jnp.where(is_alive, squares.T, 0.0).T.sum(0) / is_alive.sum()
        return StateMoments(jnp.where(is_alive[best], means[best], jnp.nan), jnp.sqrt(variance))

    return [describe(*stacked((each.mean, each.variance), size)) for each in summaries]


def select_rows(
    plan: Plan, record: RunRecord, start: Sequence[Estimate | None], uses_trajectory: bool
) -> tuple[Row, State, Array]:
    """Return some rows, the state before each, and whether that state is valid.

    The first is the run's first row. The last is extrapolated, to follow the final state.
    """
    leaves, row_count = jax.tree.leaves(plan.stages.state), len(record.rows.number)
    trajectory = record.trajectory if uses_trajectory or record.final is None else None
    indices = np.zeros(1, np.int32)
    if trajectory is not None:
        largest = max([1, *(v.size for op in plan.stages.step.operations for v in op.outputs)])
        count = min(row_count, MAX_ROW_COUNT, max(_MAX_ELEMENT_COUNT // largest, 2))
        indices = np.linspace(0, row_count - 1, count).round().astype(np.int32)
    rows = jax.tree.map(lambda x: x[indices], record.rows)
    later: State | None = jax.tree.map(lambda x: x[indices[1:] - 1], trajectory)
    if trajectory is None and record.final is not None:
        rows = jax.tree.map(lambda *x: jnp.concatenate(x), rows, _extrapolate_row(record.rows))
        later = jax.tree.map(lambda x: x[None], record.final)

    initial = record.initial or [each and _describe_estimate(each) for each in start]
    states, has_values = State(), []
    for index, leaf in enumerate(leaves):
        first, rest = initial[index], later[index] if later else None
        if not _is_real_or_integer(leaf) or (rest or first) is None:
            states.append(None)
            continue
        first = first or StateMoments(*[jnp.full(leaf.shape, jnp.nan, np.float32)] * 2)
        mean, sd = (x[None] for x in first)
        if rest is not None:
            mean, sd = jnp.concatenate([mean, rest.mean]), jnp.concatenate([sd, rest.sd])
        has_values.append(~jnp.isnan(mean).all(range(1, mean.ndim)))  # NaN follows a failure
        mean = mean if leaf.dtype.kind == "f" else jnp.round(mean)
        states.append(StateMoments(mean.astype(leaf.dtype), jnp.where(sd < jnp.inf, sd, 0.0)))
    return rows, states, jnp.stack(has_values or [jnp.ones(len(rows.number), bool)]).any(0)


def _take_first_particles(particles: Carry) -> Carry:
    return with_batches(particles, jax.tree.map(lambda x: x[:_SAMPLE_SIZE], batches_of(particles)))


def _is_real_or_integer(array: Any) -> bool:
    return isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuf"


def _describe_estimate(estimate: Estimate) -> StateMoments | None:
    if not _is_real_or_integer(estimate.value):
        return None
    mean = jnp.asarray(estimate.value, np.float32)
    return StateMoments(mean, estimate.compute_deviations()[Channel.NOISE])


def _extrapolate_row(rows: Row) -> Row:
    """Repeat the last row, but advance its number and any input that could be a time."""

    def advance(series: Array) -> Array:
        if series.ndim > 1 or series.dtype == bool or len(series) < 2:
            return series[-1:]
        mean_step = ((series[-1] - series[0]) / (len(series) - 1)).astype(series.dtype)
        return series[-1:] + jnp.where((series[1:] >= series[:-1]).all(), mean_step, 0)

    data = jax.tree.map(lambda x: x[-1:], rows.data)
    return Row(rows.number[-1:] + 1, jax.tree.map(advance, rows.inputs), data)
