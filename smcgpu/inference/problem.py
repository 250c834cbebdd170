"""A call's model, parameters, data and inputs, checked against one another."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from smcgpu.compiler.accounting import check_demands, draws_unknowns
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.graph import Graph, Variable
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.planning import plan, replanned
from smcgpu.compiler.site import all_sites, site_of
from smcgpu.compiler.skeleton import Skeleton, split
from smcgpu.compiler.stages import Stages, guided, trace_stages
from smcgpu.errors import ModelError, describe_row, suggest
from smcgpu.inference import arrays, options
from smcgpu.inference.observations import read_data
from smcgpu.inference.precision import trace_user_code
from smcgpu.inference.time_index import check_time_index
from smcgpu.kernels.moves import Move, RandomWalk
from smcgpu.kernels.numerics import real_type
from smcgpu.model import Model
from smcgpu.results.labels import indexes_in

Guide = Callable[[dict[str, Any], Any, dict[str, Any], dict[str, Any]], Any]


class Problem(NamedTuple):
    plan: Plan
    given: Given
    rows: Row


def prepare(
    model: Model,
    params: Mapping[str, Any] | None,
    *,
    delay: bool,
    data: Any = None,
    inputs: Any = None,
    rows: int | None = None,
    missing: Collection[str] = (),
    purpose: Purpose = Purpose.PLAIN,
    **guides: Guide | None,
) -> Problem:
    is_whole_series = rows is None  # a block of a stream's rows may lack a site
    observed, covariates, rows = read_tables(data, inputs, rows)
    for index in indexes_in(data, inputs)[:1]:
        check_time_index(index, covariates)
    covariates, given, stages = _traced(model, params, covariates)
    for name in missing:
        if name not in observed:
            raise ModelError(
                f"missing names {name!r}, which is not in data. {suggest(name, observed)}"
            )
    if any(guides.values()):
        row = {n: jax.ShapeDtypeStruct(x.shape[1:], real_type()) for n, x in observed.items()}
        stages = trace_user_code(guided, stages, split(row)[1], **guides)
    problem = _planned(stages, given, covariates, rows, observed, {}, missing, delay, purpose)
    if is_whole_series:
        _check_columns_observed(problem.rows, missing)
    return problem


def prepare_filter(
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None,
    inputs: Any,
    missing: Collection[str],
    delay: bool,
    move: Any,
    taped: bool = False,
    rows: int | None = None,
    **guides: Guide | None,
) -> tuple[Problem, Move | None]:
    """With the move to make, which for "auto" depends on the plan. `taped` allows replays."""
    purpose = Purpose.MOVES if taped or isinstance(move, Move) else Purpose.PLAIN
    problem = prepare(
        model,
        params,
        data=data,
        inputs=inputs,
        rows=rows,
        missing=missing,
        delay=delay,
        purpose=purpose,
        **guides,
    )
    if move == "auto":
        move = RandomWalk(rows=0) if draws_unknowns(problem.plan) else None
        if move:
            problem = problem._replace(plan=replanned(problem.plan, Purpose.MOVES))
    return problem, move


def _check_columns_observed(rows: Row, missing: Collection[str]) -> None:
    """Refuse a column of data that holds no value, which is usually a failed parse or join."""
    for name, (values, present) in rows.data.items():
        is_empty = isinstance(present, np.ndarray) and values.size and not present.any()
        if is_empty and name not in missing:
            raise ModelError(
                f"data[{name!r}] is NaN in all of its {len(values)} rows. Expected at least one "
                "observed value: check how the column was read, or leave it out of data."
            )


def step_graph(model: Model, params: Any, inputs: Any) -> Graph:
    return _traced(model, params, columns("inputs", inputs))[2].step


def prepare_density(
    model: Model, values: Any, params: Mapping[str, Any] | None, inputs: Any, delay: bool
) -> Problem:
    """`values` may also name sites of `prior` and `init`. Traced values have no gaps."""
    _check_labels(values, inputs)
    named, covariates = columns("values", values), columns("inputs", inputs)
    if covariates:
        _common_length(None, inputs=covariates)
    covariates, given, stages = _traced(model, params, covariates)
    early = {s.name for s in all_sites(stages.start)} - {s.name for s in all_sites(stages.step)}
    first = {name: named.pop(name)[None] for name in list(named) if name in early}
    rows = _common_length(None, values=named, inputs=covariates)
    for index in indexes_in({name: values[name] for name in named}, inputs)[:1]:
        check_time_index(index, covariates)
    return _planned(stages, given, covariates, rows, named, first, None, delay)


def read_tables(data: Any, inputs: Any, rows: int | None = None) -> tuple[Any, Any, int]:
    """As dicts of arrays, and how many rows they have."""
    _check_labels(data, inputs)
    observed, covariates = columns("data", data), columns("inputs", inputs)
    return observed, covariates, _common_length(rows, data=observed, inputs=covariates)


def narrow_inputs(covariates: dict[str, Any]) -> dict[str, Any]:
    if "t" in covariates:
        raise ModelError('inputs["t"] is reserved for the row\'s index. Rename that column.')
    return {name: arrays.narrow_series(f"inputs[{name!r}]", x) for name, x in covariates.items()}


def _traced(
    model: Model, params: Any, covariates: dict[str, Any]
) -> tuple[dict[str, Any], list[Any], Stages]:
    options.check_model(model)
    covariates = narrow_inputs(covariates)
    return covariates, *_trace(model, params, _row_skeleton(covariates))


def _planned(
    stages: Stages,
    params: list[Any],
    covariates: dict[str, Any],
    rows: int,
    data: dict[str, Any],
    first: dict[str, Any],
    missing: Collection[str] | None,
    delay: bool,
    purpose: Purpose = Purpose.PLAIN,
) -> Problem:
    early, early_facts = read_data(stages.start, first, None)
    late, late_facts = read_data(stages.step, data, missing)
    found = plan(stages, (*early_facts, *late_facts), delay, purpose)
    check_demands(found)
    numbers: Any = np.arange(rows, dtype=np.int32)
    given = Given(params, jax.tree.map(lambda x: x[0], early))
    return Problem(found, given, Row(numbers, covariates, late))


def _trace(model: Model, params: Any, inputs: Skeleton) -> tuple[list[Any], Stages]:
    if not hasattr(params := {} if params is None else params, "items"):
        raise ModelError(f"params must be a dict, not {type(params).__name__}.")
    x64 = real_type() == np.float64
    # Whole numbers are traced, so that changing one compiles nothing, unless the model needs them
    # as plain Python values: for a shape, a loop's length, an `if` or an exponent.
    for traced in ((float, int), (float,)):
        given, skeleton = split({n: _parameter(n, x, traced) for n, x in params.items()})
        try:
            stages = trace_user_code(trace_stages, model, skeleton, inputs, x64)
        except TypeError:  # as for `n ** -1`, which only a Python integer allows
            if int not in traced:
                raise
            continue
        if not isinstance(stages, Stages):
            refusal = stages
        elif int in traced and _shifts_integer_parameter(stages):
            continue
        elif stages.read_as_real:  # so that 38 and 38.5 share a program
            reals = [
                x.astype(real_type()) if i in stages.read_as_real else x
                for i, x in enumerate(given)
            ]
            return _trace(model, skeleton.fill(reals), inputs)
        else:
            return given, stages
    raise refusal


@cache_per_program
def _shifts_integer_parameter(stages: Stages) -> bool:
    """Whether an integer of `params` reaches a bit shift, as an integer exponent does in JAX.

    The result then differs from Python's for a negative or a large value.
    """
    for graph in (stages.start, stages.step):
        reached = set(filter(_is_signed_integer, graph.inputs[: len(stages.start.inputs)]))
        for operation in graph.operations:
            if reached.isdisjoint(operation.inputs):
                continue
            site = site_of(operation)
            nested = site.loop.body.everything() if site and site.loop else operation.nested()
            if any(each.name.startswith("shift_") for each in (operation, *nested)):
                return True
            if site is None:
                reached.update(filter(_is_signed_integer, operation.outputs))
    return False


def _is_signed_integer(variable: Variable) -> bool:
    return variable.is_numeric and variable.dtype.kind == "i"


def _parameter(name: str, value: Any, traced: tuple[type, ...]) -> Any:
    label = f"params[{name!r}]"

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):  # a weak type would compile apart from a strong one
            return arrays.widen(
                np.asarray(leaf) if not arrays.is_traced(leaf) and leaf.weak_type else leaf
            )
        if isinstance(leaf, np.generic):
            leaf = leaf.item()
        if isinstance(leaf, traced) or hasattr(leaf, "__array__"):
            return arrays.narrow_parameter(label, leaf)
        if leaf.__hash__ is None:
            raise ModelError(
                f"{label} holds a {type(leaf).__name__}: use arrays or hashable values."
            )
        return leaf

    return jax.tree.map(convert, value)


def _row_skeleton(covariates: dict[str, Any]) -> Skeleton:
    return split(
        {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in covariates.items()}
    )[1]


def columns(kind: str, table: Any) -> dict[str, Any]:
    if table is None:
        return {}
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        raise ModelError(
            f"{kind} must be a dict of arrays or a pandas DataFrame, not {type(table).__name__}."
        )
    names = list(table)
    if len(set(names)) < len(names):
        raise ModelError(f"{kind} has a repeated column name among {names}.")
    return {name: arrays.to_array(f"{kind}[{name!r}]", table[name]) for name in names}


def _check_labels(*tables: Any) -> None:
    """Rows are matched by position, so pandas labels that disagree are a mistake."""
    first, *others = indexes_in(*tables) or [None]
    for other in others:
        if len(other) == len(first) and not other.equals(first):
            row = int(np.argmax(np.asarray(other, object) != np.asarray(first, object)))
            raise ModelError(
                f"The pandas indexes of data and inputs differ {describe_row(row)}: "
                f"{first[row]} and {other[row]}. Align them, or pass arrays."
            )


def _common_length(steps: int | None, **tables: dict[str, Any]) -> int:
    lengths = {} if steps is None else {"steps": steps}
    for kind, columns in tables.items():
        for name, column in columns.items():
            if not column.ndim:
                raise ModelError(
                    f"{kind}[{name!r}] is a scalar. Expected an array with time first."
                )
            lengths[f"{kind}[{name!r}]"] = len(column)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{label} has {length}" for label, length in lengths.items())
        raise ModelError(f"Expected the same number of rows throughout, but {found}.")
    if not any(lengths.values()):
        raise ModelError("The data has no rows. Expected at least one, in data or in inputs.")
    return max(lengths.values())
